// Choosing and moving a vector's lanes by the bits of a mask.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "cpu/kernels/vector.h"
#include "formats/number.h"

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

#if defined(__AVX2__) && !defined(__AVX512F__)
/// For each byte of a bitmask: in nibble i, how many of its bits below bit i are set.
struct Ranks {
  uint32_t of[256] = {};
  constexpr Ranks() {
    for (unsigned i = 0; i < 256 * 8; ++i) {
      of[i / 8] |= static_cast<uint32_t>(__builtin_popcount(i / 8 & ((1U << i % 8) - 1)))
                   << i % 8 * 4;
    }
  }
};
inline constexpr Ranks kRanks;
#endif

/// Whether this instruction set has `spread`, which it then has for fp32.
inline constexpr bool kCanSpread = kVectorBytes > 16;

/// Moves the first lanes of `packed` to those whose bit is set, and clears the others.
template <class W>
THINLY_INLINE Vector<W> spread(Vector<W> packed, uint64_t bits);

#if defined(__AVX512F__)
template <>
THINLY_INLINE Vector<float> spread<float>(Vector<float> packed, uint64_t bits) {
  // Zen is several times slower if this instruction reads memory or does the zeroing itself.
  Vector<float> zeros = {};
  asm("" : "+v"(packed), "+v"(zeros));
  return _mm512_mask_expand_ps(zeros, static_cast<__mmask16>(bits), packed);
}
#elif defined(__AVX2__)
template <>
THINLY_INLINE Vector<float> spread<float>(Vector<float> packed, uint64_t bits) {
  constexpr Vector<uint32_t> kShifts = {0, 4, 8, 12, 16, 20, 24, 28};
  const auto from = bit_cast<__m256i>(kRanks.of[bits & 0xFFU] >> kShifts);
  return keep_lanes<float>(_mm256_permutevar8x32_ps(packed, from), bits);
}
#endif

}  // namespace thinly::cpu::THINLY_ISA
