// Where a packed 2:4 matrix keeps each value and each group's metadata. See docs/cpp.md.
//
// The matrix is padded to whole records of 64 rows (a slab) by 64 columns (a step). Records are
// ordered by step and then by slab, so that a kernel's tile of any height is contiguous.
#pragma once

#include "formats/portability.h"

namespace thinly::two_four {

inline constexpr int kRecordSide = 64;
inline constexpr int kRecordValues = kRecordSide * kRecordSide / 2;
inline constexpr int kRecordMetadataBytes = kRecordSide * kRecordSide / 8;

struct Layout {
  int64_t slabs;
  int64_t steps;

  THINLY_INLINE static constexpr Layout of(int64_t rows, int64_t cols) {
    return {ceil_div(rows, kRecordSide), ceil_div(cols, kRecordSide)};
  }
  THINLY_INLINE constexpr int64_t records() const { return slabs * steps; }
  THINLY_INLINE constexpr int64_t record(int64_t slab, int64_t step) const {
    return step * slabs + slab;
  }
};

/// Within a record, the first of the two values of the group at `col`, a multiple of four.
/// Values lie in blocks of 8 rows by 8 values, which is how wgmma reads shared memory.
THINLY_INLINE constexpr int value_index(int row, int col) {
  return row / 8 * 256 + col / 16 * 64 + row % 8 * 8 + col % 16 / 2;
}

/// Within a record, the byte that holds the metadata of the two groups from `col`, a multiple of
/// eight. Each 32-bit word is what one thread of a warpgroup hands to the sparse MMA.
THINLY_INLINE constexpr int metadata_index(int row, int col) {
  return row / 16 * 128 + row % 8 * 16 + col / 16 * 4 + row / 8 % 2 * 2 + col / 8 % 2;
}

}  // namespace thinly::two_four
