// The bias of the features whose sums one consumer thread holds: two in each slab of 64.
#pragma once

#include "cuda/pipeline/ring.cuh"

namespace thinly::cuda {

/// Kept as raw bits from load to use, so that nothing waits for the load while MMAs could issue.
template <int kSlabs>
struct ThreadBias {
  uint32_t bits[kSlabs][2];

  __device__ __forceinline__ void load(const VectorView& bias, int first_feature) {
    const int thread = threadIdx.x % kGroupThreads;
    const int first = first_feature + thread / kWarpThreads * 16 + thread % kWarpThreads / 4;
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      const int feature = smaller(first + i / 2 * 64 + i % 2 * 8, static_cast<int>(bias.size) - 1);
      bits[i / 2][i % 2] = bias.dtype == DType::kFloat32
                               ? static_cast<const uint32_t*>(bias.data)[feature]
                               : static_cast<const uint16_t*>(bias.data)[feature];
    }
  }

  __device__ __forceinline__ void widen_into(DType dtype, float (&bias)[kSlabs][2]) const {
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      const uint32_t word = bits[i / 2][i % 2];
      bias[i / 2][i % 2] = dtype == DType::kFloat16
                               ? widen(Half{static_cast<uint16_t>(word)})
                               : bit_cast<float>(dtype == DType::kFloat32 ? word : word << 16);
    }
  }
};

}  // namespace thinly::cuda
