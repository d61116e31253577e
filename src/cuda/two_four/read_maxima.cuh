// Reading elements of any type for their largest size.
#pragma once

#include "cuda/two_four/maxima.cuh"
#include "cuda/two_four/register_block.cuh"

namespace thinly::cuda::two_four {

template <class T>
__device__ __forceinline__ uint32_t larger(uint32_t running, uint32_t word) {
  return sizeof(T) == 2 ? larger_pairs(running, word) : max(running, word & 0x7FFFFFFFU);
}

template <class T>
__device__ __forceinline__ uint32_t larger(uint32_t running, uint4 four) {
  return larger<T>(larger<T>(larger<T>(larger<T>(running, four.x), four.y), four.z), four.w);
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

/// The maxima for one launch of a pass. Under a guess there are two launches: the first notes any
/// size above the guess, and only if it does has the second any work.
struct PassMaxima {
  fp8::Maxima maxima = nullptr;
  bool is_second = false;

  template <class Launch>
  static void for_each(fp8::Maxima maxima, const Launch& launch) {
    launch(PassMaxima{maxima});
    if (maxima.exceeding != nullptr) launch(PassMaxima{maxima.exceeding, true});
  }

  __device__ __forceinline__ bool is_needless() const { return is_second && maxima.values[0] == 0; }

  /// Called by whole warps.
  template <class T>
  __device__ __forceinline__ void check(const RegisterBlock<T>& block,
                                        const Scaling& scaling) const {
    if (maxima.exceeding == nullptr) return;
    uint32_t running = 0;
    block.for_each_word([&](int r, int w) { running = larger<T>(running, block.words[r][w]); });
    const uint32_t bits = of_warp<T>(running);
    if (bits > bit_cast<uint32_t>(scaling.largest) && threadIdx.x % 32 == 0) {
      atomicMax(reinterpret_cast<uint32_t*>(maxima.exceeding), bits);
    }
  }
};

}  // namespace thinly::cuda::two_four
