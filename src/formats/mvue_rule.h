// The MVUE draw for one group of four tokens, shared by every back end. See thinly/mvue.h.
#pragma once

#include "formats/fast_math.h"

namespace thinly::mvue {

struct RandomWords {
  uint32_t words[4];
};

/// The words for eight tokens of two neighbouring features: feature f's group g takes word
/// 2 (f % 2) + g. This is Philox 4x32 with seven rounds (Salmon et al., 2011).
THINLY_INLINE RandomWords random_words(int64_t seed, uint32_t stream, int64_t token,
                                       int64_t feature) {
  uint32_t a = static_cast<uint32_t>(token) / 8;
  uint32_t b = static_cast<uint32_t>(feature) / 2;
  uint32_t c = stream;
  uint32_t d = 0;
  THINLY_UNROLL
  for (uint32_t round = 0; round < 7; ++round) {
    const uint64_t left = uint64_t{0xD2511F53} * a;
    const uint64_t right = uint64_t{0xCD9E8D57} * c;
    a = static_cast<uint32_t>(right >> 32) ^ b ^ (static_cast<uint32_t>(seed) + round * 0x9E3779B9);
    b = static_cast<uint32_t>(right);
    c = static_cast<uint32_t>(left >> 32) ^ d ^
        (static_cast<uint32_t>(seed >> 32) + round * 0xBB67AE85);
    d = static_cast<uint32_t>(left);
  }
  return {{a, b, c, d}};
}

/// The middle of one of 65536 equal parts of (0, 1).
THINLY_INLINE float uniform(uint32_t sixteen_bits) {
  return bit_cast<float>(0x43000000U | sixteen_bits) - (128 - 0x1p-17F);
}

/// One position, drawn in proportion to `sizes`, as three comparisons with the running totals.
template <class W>
struct Pick {
  bool past[3];
  W total;

  THINLY_INLINE Pick(const W (&sizes)[4], float fraction) {
    const W two = sizes[0] + sizes[1];
    const W three = two + sizes[2];
    total = three + sizes[3];
    const W point = total * fraction;
    past[0] = point >= sizes[0];
    past[1] = point >= two;
    past[2] = point >= three;
  }

  template <class V>
  THINLY_INLINE V of(V a, V b, V c, V d) const {
    return past[1] ? (past[2] ? d : c) : (past[0] ? b : a);
  }
  THINLY_INLINE W of(const W (&four)[4]) const { return of(four[0], four[1], four[2], four[3]); }
};

template <class W>
struct Kept {
  W values[2];
  uint32_t metadata;
};

/// The chance of keeping x_i is (|x_i| / S) (1 + the sum over k != i of |x_k| / (S - |x_k|)), where
/// S is the sum of sizes. So a kept value is S over that bracket, with the sign of x_i. Every sum
/// over the others is added up afresh: subtracting from S would cancel where one entry dominates.
template <class W>
THINLY_INLINE Kept<W> sample_group(const W (&x)[4], uint32_t random) {
  const W sizes[4] = {magnitude(x[0]), magnitude(x[1]), magnitude(x[2]), magnitude(x[3])};
  const Pick<W> first(sizes, uniform(random & 0xFFFF));
  const W rest[4] = {first.past[0] ? sizes[0] : 0, first.past[0] && !first.past[1] ? 0 : sizes[1],
                     first.past[1] && !first.past[2] ? 0 : sizes[2], first.past[2] ? 0 : sizes[3]};
  const Pick<W> second(rest, uniform(random >> 16));

  constexpr W kTiny = sizeof(W) == 4 ? W(0x1p-126) : W(0x1p-1022);
  const W halves[2] = {sizes[0] + sizes[1] + kTiny, sizes[2] + sizes[3] + kTiny};
  W odds[4];
  THINLY_UNROLL
  for (int i = 0; i < 4; ++i) odds[i] = sizes[i] * reciprocal(sizes[i ^ 1] + halves[1 - i / 2]);
  const W far[2] = {1 + odds[2] + odds[3], 1 + odds[0] + odds[1]};
  const W brackets[4] = {far[0] + odds[1], far[0] + odds[0], far[1] + odds[3], far[1] + odds[2]};

  const bool nothing_dropped = second.total == magnitude(second.of(x)) || second.total == 0;
  const auto rescaled = [&](const Pick<W>& pick) {
    const W size = first.total * reciprocal(pick.of(brackets));
    return nothing_dropped ? pick.of(x) : pick.of(x) < 0 ? -size : size;
  };

  // The two draws coincide only if nothing was left to draw, or a value is not finite.
  const uint32_t one = first.of(0U, 1U, 2U, 3U);
  const uint32_t drawn = second.of(0U, 1U, 2U, 3U);
  const uint32_t other = drawn == one ? one ^ 1 : drawn;
  const W one_value = rescaled(first);
  const W other_value = drawn == one ? 0 : rescaled(second);
  if (one < other) return {{one_value, other_value}, one + 4 * other};
  return {{other_value, one_value}, other + 4 * one};
}

}  // namespace thinly::mvue
