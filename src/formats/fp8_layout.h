// Where a packed FP8 matrix keeps its values and metadata.
//
// A record is 64 rows by 128 columns, so its values take the bytes of a 16-bit record's, in the
// same blocks of 8 rows by 16 bytes. The metadata is twice as large, in the 8-bit MMA's own order.
#pragma once

#include "formats/two_four_layout.h"

namespace thinly::fp8 {

struct E4m3 {
  uint8_t bits;
};

inline constexpr float kLargest = 448;

/// Keeps the scale of an all-zero matrix finite.
inline constexpr float kSmallestMaximum = 1e-30F;

/// A guess at the maxima reads one part in `kGuessParts`, and leaves room for larger sizes.
inline constexpr int kGuessParts = 16;

THINLY_INLINE float guess_from(float largest) { return largest < 1e37F ? 4 * largest : largest; }

/// Up to this depth, the tensor cores' own sums lose at most 4%. A longer one is cut into parts.
inline constexpr int kLongestPlainSum = 8192;

inline constexpr int kRecordCols = 128;
inline constexpr int kRecordValueBytes = 4096;
inline constexpr int kRecordMetadataBytes = 1024;

THINLY_INLINE constexpr two_four::Layout layout_of(int64_t rows, int64_t cols) {
  return {ceil_div(rows, two_four::kRecordSide), ceil_div(cols, kRecordCols)};
}

THINLY_INLINE constexpr int value_index(int row, int col) {
  return row / 8 * 512 + col / 32 * 128 + row % 8 * 16 + col % 32 / 2;
}

THINLY_INLINE constexpr int metadata_index(int row, int col) {
  return col / 64 * 512 + row / 16 * 128 + row % 8 * 16 + col / 32 % 2 * 8 + row / 8 % 2 * 4 +
         col % 32 / 8;
}

}  // namespace thinly::fp8
