// Reading elements of any type for their largest size.
#pragma once

#include "cuda/two_four/maxima.cuh"

namespace thinly::cuda::two_four {

template <class T>
__device__ __forceinline__ uint32_t larger(uint32_t running, uint4 four) {
  const auto see = [](uint32_t so_far, uint32_t word) {
    return sizeof(T) == 2 ? larger_pairs(so_far, word) : max(so_far, word & 0x7FFFFFFFU);
  };
  return see(see(see(see(running, four.x), four.y), four.z), four.w);
}

/// The warp's largest, as the bits of a float.
template <class T>
__device__ __forceinline__ uint32_t of_warp(uint32_t running) {
  if constexpr (sizeof(T) == 2) {
    return warp_maximum<T>(running);
  } else {
    return __reduce_max_sync(~0U, running);
  }
}

/// Called by whole blocks. Where `fp8::finds_own_maxima`, each block reads all of the matrix.
template <class T, int kThreads>
__device__ __forceinline__ const float* given_or_own(const float* given, const MatrixView& matrix) {
  static_assert(kThreads == fp8::kMaximaCount);
  constexpr int kLoadsInFlight = 8;
  __shared__ alignas(16) float own[kThreads];
  if (given != nullptr) return given;
  const auto* vectors = static_cast<const uint4*>(matrix.data);
  const auto count = static_cast<int>(matrix.rows * matrix.cols * sizeof(T) / sizeof(uint4));
  uint32_t running = 0;
#pragma unroll 1
  for (int at = threadIdx.x; at < count; at += kLoadsInFlight * kThreads) {
    uint4 loaded[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (at + i * kThreads < count) loaded[i] = vectors[at + i * kThreads];
    }
#pragma unroll
    for (const uint4& four : loaded) running = larger<T>(running, four);
  }
  own[threadIdx.x] = bit_cast<float>(of_warp<T>(running));
  __syncthreads();
  return own;
}

}  // namespace thinly::cuda::two_four
