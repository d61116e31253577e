// Vectors of the instruction set that this file is being compiled for.
//
// Everything in this folder lives in the namespace THINLY_ISA. A function outside it that is not
// inlined would be shared between instruction sets by the linker; tests/cpp checks for those.
#pragma once

#include <utility>

#include "cpu/panel_plan.h"

namespace thinly::cpu::THINLY_ISA {

inline constexpr int kVectorBytes = vector_bytes(Backend::THINLY_ISA_BACKEND);

template <class T>
struct VectorOf {
  // GCC ignores the attribute on an alias of a dependent type.
  typedef T Type __attribute__((vector_size(kVectorBytes), may_alias));  // NOLINT(*-use-using)
};

template <class T>
using Vector = typename VectorOf<T>::Type;

template <class T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);

/// a[kFirst], b[kFirst], a[kFirst + 1], b[kFirst + 1], ...
template <int kFirst, class V, int... kLane>
THINLY_INLINE V interleave(V a, V b, std::integer_sequence<int, kLane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * sizeof...(kLane))...);
}

template <class T>
THINLY_INLINE void transpose(Vector<T> (&square)[kLanes<T>]) {
  constexpr int kHalf = kLanes<T> / 2;
  constexpr auto kAll = std::make_integer_sequence<int, kLanes<T>>{};
  THINLY_UNROLL
  for (int round = 1; round < kLanes<T>; round *= 2) {
    Vector<T> next[kLanes<T>];
    THINLY_UNROLL
    for (int i = 0; i < kLanes<T>; i += 2) {
      next[i] = interleave<0>(square[i / 2], square[i / 2 + kHalf], kAll);
      next[i + 1] = interleave<kHalf>(square[i / 2], square[i / 2 + kHalf], kAll);
    }
    THINLY_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) square[i] = next[i];
  }
}

/// The sums of neighbouring lanes: those of a, and then those of b.
template <class V, int... kLane>
THINLY_INLINE V add_pairs(V a, V b, std::integer_sequence<int, kLane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (2 * kLane)...) +
         __builtin_shufflevector(a, b, (2 * kLane + 1)...);
}

/// Lane i is the sum of the lanes of `vectors[i]`, each added in the same order.
template <class T, int kCount = kLanes<T>>
THINLY_INLINE Vector<T> lane_sums(const Vector<T>* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    return add_pairs(lane_sums<T, kCount / 2>(vectors),
                     lane_sums<T, kCount / 2>(vectors + kCount / 2),
                     std::make_integer_sequence<int, kLanes<T>>{});
  }
}

/// How many vectors of sums a kernel can keep in registers, beside its operands.
inline constexpr int kSumVectors = kVectorBytes == 64 ? 16 : 8;

}  // namespace thinly::cpu::THINLY_ISA
