// Finding a matrix's largest size, and turning it into an FP8 scale.
//
// Sizes are compared as unsigned integers, which puts NaN above Inf, so neither is ever lost.
#pragma once

#include <cuda_fp8.h>

#include "cuda/ptx/warp.cuh"
#include "formats/fp8_layout.h"
#include "thinly/fp8.h"

namespace thinly::cuda::two_four {

/// For each of two 16-bit numbers, the larger of the running size and its own.
__device__ __forceinline__ uint32_t larger_pairs(uint32_t running, uint32_t pair) {
  return __vmaxu2(running, pair & 0x7FFF7FFFU);
}

/// The warp's largest size, as the bits of a float.
template <class T>
__device__ __forceinline__ uint32_t warp_maximum(uint32_t running) {
  const uint32_t bits = __reduce_max_sync(~0U, max(running & 0xFFFFU, running >> 16));
  return bit_cast<uint32_t>(ptx::unpack_pair<T>(bits, 0));
}

struct Scaling {
  float multiplier;  ///< Takes the largest size to FP8's largest.
  float scale;       ///< Takes it back.
  float largest;

  /// Called by whole warps.
  __device__ __forceinline__ static Scaling of(const float* maxima) {
    uint32_t bits = bit_cast<uint32_t>(float{fp8::kSmallestMaximum});
#pragma unroll
    for (int i = 0; i < fp8::kMaximaCount / 4; i += 32) {
      const uint4 four = reinterpret_cast<const uint4*>(maxima)[i + threadIdx.x % 32];
      bits = max(max(bits, max(four.x, four.y)), max(four.z, four.w));
    }
    const float largest = bit_cast<float>(__reduce_max_sync(~0U, bits));
    return {fp8::kLargest / largest, largest * (1 / fp8::kLargest), largest};
  }

  /// For values up to `factor` times the largest, a power of two.
  __device__ __forceinline__ Scaling with_headroom(float factor) const {
    return {multiplier * (1 / factor), scale * factor, largest * factor};
  }

  __device__ __forceinline__ uint32_t round(float a, float b, float c, float d) const {
    const auto pair = [&](float low, float high) {
      return __nv_cvt_float2_to_fp8x2({low * multiplier, high * multiplier}, __NV_SATFINITE,
                                      __NV_E4M3);
    };
    return pair(a, b) | uint32_t{pair(c, d)} << 16;
  }

  /// One thread of the grid leaves the scale for the product.
  __device__ __forceinline__ void publish(float* to) const {
    if (blockIdx.x == 0 && threadIdx.x == 0) *to = scale;
  }
};

}  // namespace thinly::cuda::two_four
