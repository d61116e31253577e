// Masks without spare slots, on which the product that reads a pattern in place is fastest.
#pragma once

#include "formats/two_four_mask.h"

namespace thinly::two_four {

/// The entries that `metadata_of` covers: each group's kept ones, made up to two from its end.
THINLY_INLINE constexpr BlockMask covered(BlockMask mask) {
  constexpr BlockMask kLow = 0x1111111111111111U;
  const BlockMask either = mask | mask >> 1;
  const BlockMask two_early = (mask & mask >> 1) | (either & mask >> 2);
  return mask | (~either & kLow) << 2 | (~two_early & kLow) << 3;
}

}  // namespace thinly::two_four
