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

  // The lower and the higher of the two positions. The draws coincide only at either end, when
  // nothing was left to draw or a value is not finite, and the neighbour then fills the other slot.
  const auto lower = [&](auto a, auto b, auto c) {
    return first.past[1] && second.past[1] ? c : first.past[0] && second.past[0] ? b : a;
  };
  const auto higher = [&](auto b, auto c, auto d) {
    return first.past[2] || second.past[2] ? d : first.past[1] || second.past[1] ? c : b;
  };
  const W low = lower(x[0], x[1], x[2]);
  const W high = higher(x[1], x[2], x[3]);
  const bool nothing_dropped = magnitude(low) + magnitude(high) == first.total;
  const auto rescaled = [&](W value, W bracket) {
    return nothing_dropped ? value : with_sign_of(first.total * reciprocal(bracket), value);
  };
  return {{rescaled(low, lower(brackets[0], brackets[1], brackets[2])),
           rescaled(high, higher(brackets[1], brackets[2], brackets[3]))},
          lower(0U, 1U, 2U) + higher(4U, 8U, 12U)};
}

}  // namespace thinly::mvue
