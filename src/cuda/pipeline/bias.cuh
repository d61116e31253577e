// The bias on its way to a consumer's epilogue.
#pragma once

#include "cuda/pipeline/ring.cuh"

namespace thinly::cuda {

/// A bias stays as raw bits from load to use, so that no MMA waits for it.
__device__ __forceinline__ uint32_t raw_bias(const VectorView& bias, int feature) {
  return bias.dtype == DType::kFloat32 ? static_cast<const uint32_t*>(bias.data)[feature]
                                       : static_cast<const uint16_t*>(bias.data)[feature];
}

__device__ __forceinline__ float widen_bias(DType dtype, uint32_t bits) {
  return dtype == DType::kFloat16 ? widen(Half{static_cast<uint16_t>(bits)})
                                  : bit_cast<float>(dtype == DType::kFloat32 ? bits : bits << 16);
}

/// The features whose sums a thread of a 2:4 product holds: two in each slab of 64.
template <int kSlabs>
struct ThreadBias {
  uint32_t bits[kSlabs][2];

  __device__ __forceinline__ void load(const VectorView& bias, int first_feature) {
    const int thread = threadIdx.x % kGroupThreads;
    const int first = first_feature + thread / kWarpThreads * 16 + thread % kWarpThreads / 4;
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      const int feature = smaller(first + i / 2 * 64 + i % 2 * 8, static_cast<int>(bias.size) - 1);
      bits[i / 2][i % 2] = raw_bias(bias, feature);
    }
  }

  __device__ __forceinline__ void widen_into(DType dtype, float (&bias)[kSlabs][2]) const {
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      bias[i / 2][i % 2] = widen_bias(dtype, bits[i / 2][i % 2]);
    }
  }
};

}  // namespace thinly::cuda
