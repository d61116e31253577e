// Choosing and moving a vector's lanes by the bits of a mask.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "cpu/kernels/vector.h"
#include "formats/number.h"
#include "formats/sparse_layout.h"

namespace thinly::cpu::THINLY_ISA {

/// `vector` in the lanes whose bit, kSpacing * lane, is set, and zero in the others.
template <class W, int kSpacing = 1>
THINLY_INLINE Vector<W> keep_lanes(Vector<W> vector, uint64_t bits) {
#ifdef __AVX512F__
  if constexpr (sizeof(W) == 4 && kSpacing == 1) {
    return _mm512_maskz_mov_ps(static_cast<__mmask16>(bits), vector);
  }
#endif
  using Bits = BitsOf<W>;
  Vector<Bits> lane_bits = {};
  THINLY_UNROLL
  for (int lane = 0; lane < kLanes<W>; ++lane) lane_bits[lane] = Bits{1} << (kSpacing * lane);
  return (lane_bits & static_cast<Bits>(bits)) == lane_bits ? vector : Vector<W>{};
}

/// Whether this instruction set has `spread` and `squeeze`, which it then has for fp32.
inline constexpr bool kCanSpread = kVectorBytes > 16;

/// How far before a word's first value `spread_start` may lie.
inline constexpr int kSpreadBehind = kVectorBytes == 32 ? 4 : 0;

/// Where to load the values for the vector of a word's bits from `bit`. `first` is the word's first
/// value. AVX2 shuffles only within halves, so there the vector is centred on its middle bit.
template <class T>
THINLY_INLINE const T* spread_start(const T* first, uint64_t word, int bit) {
  const int below = bit + kSpreadBehind;
  return first - kSpreadBehind + (below == 0 ? 0 : __builtin_popcountll(word << (64 - below)));
}

/// Moves the values from `spread_start` to the lanes whose bit is set, and clears the others.
template <class W>
THINLY_INLINE Vector<W> spread(Vector<W> packed, uint64_t bits);

/// Moves the lanes whose bit is set to the front. The others then hold anything.
template <class W>
THINLY_INLINE Vector<W> squeeze(Vector<W> vector, uint64_t bits);

#if defined(__AVX512F__)
// Zen is several times slower if these instructions touch memory or do the zeroing themselves.
template <>
THINLY_INLINE Vector<float> spread<float>(Vector<float> packed, uint64_t bits) {
  Vector<float> zeros = {};
  asm("" : "+v"(packed), "+v"(zeros));
  return _mm512_mask_expand_ps(zeros, static_cast<__mmask16>(bits), packed);
}

template <>
THINLY_INLINE Vector<float> squeeze<float>(Vector<float> vector, uint64_t bits) {
  vector = _mm512_mask_compress_ps(vector, static_cast<__mmask16>(bits), vector);
  asm("" : "+v"(vector));
  return vector;
}
#elif defined(__AVX2__)
/// For each byte of a bitmask, the controls of the shuffles.
struct Shuffles {
  alignas(32) uint32_t spreading[256][8] = {};
  alignas(32) uint32_t slots[256][8] = {};
  alignas(32) uint32_t squeezing[256][8] = {};

  constexpr Shuffles() {
    for (unsigned bits = 0; bits < 256; ++bits) {
      const int in_lower_half = __builtin_popcount(bits & 15U);
      for (int lane = 0, rank = 0; lane < 8; ++lane) {
        const bool set = (bits >> lane & 1U) != 0;
        const auto take = [&](int from) {
          return set ? 0x03020100U + 0x04040404U * from : 0x80808080U;
        };
        spreading[bits][lane] = take((rank - in_lower_half + 4) % 4);
        slots[bits][lane] =
            take(lane / 4 * 2 + static_cast<int>(sparse::in_second_slot(bits) >> lane & 1U));
        if (set) squeezing[bits][rank++] = lane;
      }
    }
  }
};
inline constexpr Shuffles kShuffles;

template <>
THINLY_INLINE Vector<float> spread<float>(Vector<float> packed, uint64_t bits) {
  const auto* control = reinterpret_cast<const __m256i*>(kShuffles.spreading[bits & 0xFFU]);
  return bit_cast<__m256>(_mm256_shuffle_epi8(bit_cast<__m256i>(packed), *control));
}

template <>
THINLY_INLINE Vector<float> squeeze<float>(Vector<float> vector, uint64_t bits) {
  const auto* control = reinterpret_cast<const __m256i*>(kShuffles.squeezing[bits & 0xFFU]);
  return _mm256_permutevar8x32_ps(vector, *control);
}
#endif

/// As `spread`, for the slots of a word's 2:4 groups from `bit`.
template <class W, int... kLane>
THINLY_INLINE Vector<W> spread_slots(Vector<W> slots, uint64_t word, int bit,
                                     std::integer_sequence<int, kLane...> /*lanes*/) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (sizeof(W) == 4) {
    const auto* control = reinterpret_cast<const __m256i*>(kShuffles.slots[word >> bit & 0xFFU]);
    const Vector<W> twice = __builtin_shufflevector(slots, slots, (kLane % 4)...);
    return bit_cast<__m256>(_mm256_shuffle_epi8(bit_cast<__m256i>(twice), *control));
  }
#endif
  const uint64_t second = sparse::in_second_slot(word);
  return keep_lanes<W>(__builtin_shufflevector(slots, slots, (kLane / 4 * 2)...),
                       (word & ~second) >> bit) +
         keep_lanes<W>(__builtin_shufflevector(slots, slots, (kLane / 4 * 2 + 1)...),
                       second >> bit);
}

}  // namespace thinly::cpu::THINLY_ISA
