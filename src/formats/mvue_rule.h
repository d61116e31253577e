// The MVUE draw for one group of four tokens, shared by every back end. See thinly/mvue.h.
#pragma once

#include "formats/fast_math.h"

namespace thinly::mvue {

struct RandomWords {
  uint32_t words[4];
};

/// The words for eight tokens of four neighbouring features: feature f's group g takes half g of
/// word f % 4. This is Philox 4x32 with seven rounds (Salmon et al., 2011).
THINLY_INLINE RandomWords random_words(int64_t seed, uint32_t stream, int64_t token,
                                       int64_t feature) {
  uint32_t a = static_cast<uint32_t>(token) / 8;
  uint32_t b = static_cast<uint32_t>(feature) / 4;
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

template <class W>
struct Kept {
  W values[2];
  uint32_t metadata;
};

/// The value with a size of at least `unit`, which is not negative.
template <class W>
THINLY_INLINE W at_least(W value, W unit) {
#if __CUDA_ARCH__ >= 900
  if constexpr (sizeof(W) == 4) {
    asm("max.xorsign.abs.f32 %0, %0, %1;" : "+f"(value) : "f"(unit));
    return value;
  }
#endif
  return with_sign_of(greatest(magnitude(value), unit), value);
}

/// With S the sum of the sizes and u = min(S / 2, S - the largest), an entry is kept with chance
/// min(size / u, 1), and then gets the size max(size, u). The chances add up to two. They are laid
/// end to end, and a point from each end picks an entry: the two points are a whole unit apart.
template <class W>
THINLY_INLINE Kept<W> sample_group(const W (&x)[4], uint32_t sixteen_bits) {
  const W sizes[4] = {magnitude(x[0]), magnitude(x[1]), magnitude(x[2]), magnitude(x[3])};
  const W halves[2] = {sizes[0] + sizes[1], sizes[2] + sizes[3]};
  const W total = halves[0] + halves[1];
  // Added up afresh: subtracting from S would cancel where one entry dominates.
  const W rest =
      least(least(sizes[0], sizes[1]) + halves[1], least(sizes[2], sizes[3]) + halves[0]);
  const W unit = least(total / 2, rest);

  // Neither point lies a whole unit from its end, so the chances need no cap here. With at most one
  // non-zero entry both points lie at the ends, and the last entry fills the second slot.
  const W fraction = uniform(sixteen_bits);
  const W from_left = unit * fraction;
  const W from_right = unit * (1 - fraction);
  const bool past[2] = {from_left >= sizes[0], from_left >= halves[0]};
  const bool is_last = past[1] || from_right <= sizes[3];
  const bool is_third = past[0] || from_right <= halves[1];

  // Zero times a total that is not finite is NaN, so that such a group is never lost. Adding a
  // negative zero changes no sign.
  const auto raised = [&](W value) { return at_least(value, unit) + total * W{-0.0F}; };
  return {{raised(past[1]   ? x[2]
                  : past[0] ? x[1]
                            : x[0]),
           raised(is_last    ? x[3]
                  : is_third ? x[2]
                             : x[1])},
          (past[1]   ? 2U
           : past[0] ? 1U
                     : 0U) +
              (is_last    ? 12U
               : is_third ? 8U
                          : 4U)};
}

}  // namespace thinly::mvue
