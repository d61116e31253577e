// Moving 16 bytes at a time, with the ragged end of a row.
#pragma once

#include "cuda/ptx/warp.cuh"

namespace thinly::cuda {

template <class T>
inline constexpr int kVectorElements = kVectorBytes / sizeof(T);

/// Neighbouring elements, which move with as few instructions as their size allows.
template <class T, int kCount = kVectorElements<T>>
struct alignas(smaller(sizeof(T) * kCount, kVectorBytes)) Run {
  /// Whole words stay packed. Halves would be taken apart as soon as they are loaded, which would
  /// make each load wait for the one before it.
  uint32_t words[sizeof(T) * kCount / 4];

  /// Element `i`, widened.
  __device__ __forceinline__ float operator[](int i) const {
    if constexpr (sizeof(T) == 4) {
      return bit_cast<float>(uint32_t{words[i]});
    } else if constexpr (std::is_same_v<T, Half>) {
      return ptx::unpack_pair<T>(words[i / 2], i % 2);
    } else {
      return bit_cast<float>(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xFFFF0000U);
    }
  }

  /// The bits of element `i`.
  __device__ __forceinline__ uint32_t bits(int i) const {
    return sizeof(T) == 4 ? words[i] : words[i / 2] >> i % 2 * 16 & 0xFFFFU;
  }

  /// Sets an element that is zero.
  __device__ __forceinline__ void fill(int i, uint32_t element) {
    words[i * sizeof(T) / 4] |= element << i * sizeof(T) % 4 * 8;
  }

  /// From aligned memory.
  __device__ __forceinline__ static Run at(const void* address) {
    if constexpr (sizeof(Run) < kVectorBytes) {
      using Word = std::conditional_t<sizeof(Run) == 8, uint2, BitsOf<Run>>;
      // A cast straight from memory would load it byte by byte.
      const Word word = *static_cast<const Word*>(address);
      return bit_cast<Run>(word);
    } else {
      uint4 vectors[sizeof(Run) / kVectorBytes];
#pragma unroll
      for (int i = 0; i < sizeof(Run) / kVectorBytes; ++i) {
        vectors[i] = static_cast<const uint4*>(address)[i];
      }
      return bit_cast<Run>(vectors);
    }
  }

  /// Of any matrix, with zeros past the end of the row. `aligned` says that it is row-major.
  __device__ __forceinline__ static Run of(const MatrixView& matrix, bool aligned, int row,
                                           int col) {
    const int left = static_cast<int>(matrix.cols) - col;
    const auto* start = &thinly::at<BitsOf<T>>(matrix, row, col);
    if (aligned && left >= kCount) return at(start);
    Run run = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) run.fill(i, i < left ? start[i * matrix.col_stride] : 0);
    return run;
  }

  __device__ __forceinline__ void store(const MutableMatrixView& matrix, bool aligned, int row,
                                        int col) const {
    const int left = static_cast<int>(matrix.cols) - col;
    auto* start = &thinly::at<BitsOf<T>>(matrix, row, col);
    if (aligned && left >= kCount) {
#pragma unroll
      for (int i = 0; i < sizeof(Run) / kVectorBytes; ++i) {
        reinterpret_cast<uint4*>(start)[i] = {words[4 * i], words[4 * i + 1], words[4 * i + 2],
                                              words[4 * i + 3]};
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < left) start[i * matrix.col_stride] = bits(i);
    }
  }
};

namespace ptx {

template <bool kInL1>
struct Level {
  static constexpr char kText[] = ".L1::no_allocate";
};
template <>
struct Level<true> {
  static constexpr char kText[] = ".L1::evict_normal";
};

/// Loads weights that are read once, and so should be the first to leave L2. kInL1 keeps them in
/// L1, for a neighbouring load's sake.
class Streaming {
 public:
  __device__ __forceinline__ Streaming() {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy_));
  }

  template <bool kInL1 = false>
  __device__ __forceinline__ uint4 vector(const void* address) const {
    uint4 words;
    asm volatile("ld.global%6.L2::cache_hint.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(address), "l"(policy_), "C"(Level<kInL1>::kText));
    return words;
  }

  __device__ __forceinline__ uint2 half_vector(const void* address) const {
    uint2 words;
    asm volatile("ld.global.L2::cache_hint.v2.b32 {%0, %1}, [%2], %3;"
                 : "=r"(words.x), "=r"(words.y)
                 : "l"(address), "l"(policy_));
    return words;
  }

 private:
  uint64_t policy_;
};

/// Starts a copy of 16 bytes into shared memory, of which all past `present` elements are zeros.
template <class T>
__device__ __forceinline__ void copy_vector(void* to, const T* from,
                                            int present = kVectorElements<T>) {
  if (present >= kVectorElements<T>) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;"
                 :
                 : "r"(shared_address(to)), "l"(from)
                 : "memory");
  } else {
    // The instruction can fill with zeros too, but then still reads the whole vector.
    *static_cast<uint4*>(to) = {};
#pragma unroll 1
    for (int i = 0; i < present; ++i) static_cast<T*>(to)[i] = from[i];
  }
}

__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits until at most kPending of this thread's committed groups are still in flight.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace ptx
}  // namespace thinly::cuda
