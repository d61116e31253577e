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
/// For each byte of a bitmask and each of its set bits: how many below it are set, and the sign.
struct Ranks {
  alignas(32) int32_t of[256][8] = {};
  constexpr Ranks() {
    for (unsigned i = 0; i < 256 * 8; ++i) {
      const int below = __builtin_popcount(i / 8 & ((1U << i % 8) - 1));
      of[i / 8][i % 8] = (i / 8 >> i % 8 & 1U) != 0 ? below - 8 : 0;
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
  const __m256i from = _mm256_load_si256(reinterpret_cast<const __m256i*>(kRanks.of[bits & 0xFFU]));
  return _mm256_and_ps(_mm256_permutevar8x32_ps(packed, from),
                       bit_cast<__m256>(_mm256_srai_epi32(from, 31)));
}
#endif

}  // namespace thinly::cpu::THINLY_ISA
