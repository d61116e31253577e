// Rounding a token to e4m3 with a scale of its own, eight columns at a time.
#pragma once

#include "cuda/ptx/vectors.cuh"
#include "cuda/two_four/maxima.cuh"
#include "formats/fp8_number.h"

namespace thinly::cuda::two_four {

template <class T>
using Eight = Run<T, 8>;

/// A running maximum of sizes.
template <class T>
class Largest {
 public:
  __device__ __forceinline__ void see(const Eight<T>& run) {
#pragma unroll
    for (const uint32_t word : run.words) {
      bits_ = sizeof(T) == 2 ? larger_pairs(bits_, word) : max(bits_, word & 0x7FFFFFFFU);
    }
  }

  /// As the bits of a float.
  __device__ __forceinline__ uint32_t of_warp() const {
    if constexpr (sizeof(T) == 2) {
      return warp_maximum<T>(bits_);
    } else {
      return __reduce_max_sync(~0U, bits_);
    }
  }

 private:
  uint32_t bits_ = 0;
};

/// A token that is not finite gets a NaN scale, which reaches all of its results.
__device__ __forceinline__ Scaling token_scaling(uint32_t largest_bits) {
  const auto [multiplier, scale] = fp8::Scaling::of_row(largest_bits);
  return {multiplier, scale};
}

template <class T>
__device__ __forceinline__ uint2 rounded(const Eight<T>& run, const Scaling& scaling) {
  return {scaling.round(run[0], run[1], run[2], run[3]),
          scaling.round(run[4], run[5], run[6], run[7])};
}

}  // namespace thinly::cuda::two_four
