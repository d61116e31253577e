// Where a fixed pattern keeps each value. See docs/file-format.md.
#pragma once

#include "formats/portability.h"
#include "thinly/sparse.h"

namespace thinly::sparse {

inline constexpr int kWordCols = 64;
inline constexpr int kSmallestBlockSide = 16;
inline constexpr int kLargestBlockSide = 128;

/// The rows that `row_offsets` counts: of blocks, or of entries.
THINLY_INLINE constexpr int64_t index_rows(const Pattern& pattern) {
  return ceil_div(pattern.rows, pattern.block_rows);
}

THINLY_INLINE constexpr int64_t index_cols(const Pattern& pattern) {
  return ceil_div(pattern.cols, pattern.block_cols);
}

THINLY_INLINE constexpr int64_t two_four_row_slots(int64_t cols) { return 2 * ceil_div(cols, 4); }

THINLY_INLINE constexpr int64_t source_of(const Pattern& pattern, int64_t entry) {
  return pattern.sources == nullptr ? entry : pattern.sources[entry];
}

THINLY_INLINE constexpr Pattern flipped(Pattern pattern) {
  const int64_t rows = pattern.rows;
  pattern.rows = pattern.cols;
  pattern.cols = rows;
  pattern.flipped = !pattern.flipped;
  return pattern;
}

/// The pattern as its arrays describe it.
THINLY_INLINE constexpr Pattern stored(const Pattern& pattern) {
  return pattern.flipped ? flipped(pattern) : pattern;
}

/// The bits that are set in three or more of the words.
template <class Word>
THINLY_INLINE constexpr Word in_three_of_four(Word a, Word b, Word c, Word d) {
  return (a & b & (c | d)) | ((a | b) & c & d);
}

THINLY_INLINE const uint8_t* bits_at(const Pattern& pattern, int64_t row, int64_t col) {
  return pattern.bitmask + row * ceil_div(pattern.cols, 8) + col / 8;
}

/// The bitmask's 64 columns from `col`, a multiple of 64. They must lie within the matrix.
THINLY_INLINE uint64_t whole_word_at(const Pattern& pattern, int64_t row, int64_t col) {
  uint64_t word = 0;
  __builtin_memcpy(&word, bits_at(pattern, row, col), sizeof(word));
  return word;
}

/// The same, where bits past the edge read as clear.
THINLY_INLINE uint64_t word_at(const Pattern& pattern, int64_t row, int64_t col) {
  const int64_t left = pattern.cols - col;
  if (left >= kWordCols) return whole_word_at(pattern, row, col);
  const uint8_t* bytes = bits_at(pattern, row, col);
  uint64_t word = 0;
  for (int64_t i = 0; 8 * i < left; ++i) word |= uint64_t{bytes[i]} << (8 * i);
  return word & ((uint64_t{1} << left) - 1);
}

/// Of a word of 2:4 groups, the entries that take their group's second slot: those that follow
/// another, and those in the last column. The MMA metadata of `metadata_of` agrees.
THINLY_INLINE constexpr uint64_t in_second_slot(uint64_t word) {
  return word & ((word << 1 & 0x6666666666666666U) | (word << 2 & 0x4444444444444444U) |
                 0x8888888888888888U);
}

/// The column within its group of the entry in the group's first or second slot, or -1 if that slot
/// is spare. `group` is the group's four bits.
THINLY_INLINE constexpr int column_of_slot(uint32_t group, bool second) {
  const auto later = static_cast<uint32_t>(in_second_slot(group));
  const uint32_t bit = second ? later : group ^ later;
  return bit == 0 ? -1 : static_cast<int>(smaller(bit >> 1, 3));
}

/// Calls `visit(col, slot)` for each entry of a row with a bitmask. `first` is the number of
/// entries in the rows above, which kTwoFour does not need.
template <class Visit>
THINLY_INLINE void for_each_bit(const Pattern& pattern, int64_t row, int64_t first,
                                const Visit& visit) {
  const int64_t row_start = row * two_four_row_slots(pattern.cols);
  for (int64_t col = 0; col < pattern.cols; col += kWordCols) {
    uint64_t word = word_at(pattern, row, col);
    if (pattern.format == Format::kBitmask) {
      for (; word != 0; word &= word - 1) visit(col + __builtin_ctzll(word), first++);
    } else {
      for (const uint64_t second = in_second_slot(word); word != 0; word &= word - 1) {
        const int bit = __builtin_ctzll(word);
        const auto slot = static_cast<int64_t>(bit / 4 * 2 + (second >> bit & 1U));
        visit(col + bit, row_start + col / 2 + slot);
      }
    }
  }
}

/// Where a block's values lie.
struct BlockPlace {
  int64_t start;
  int64_t row_stride;
  int64_t col_stride;

  THINLY_INLINE static constexpr BlockPlace of(const Pattern& pattern, int64_t block) {
    const int64_t start = source_of(pattern, block) * pattern.block_rows * pattern.block_cols;
    if (pattern.column_major_blocks) return {start, 1, pattern.block_rows};
    return {start, pattern.block_cols, 1};
  }
};

}  // namespace thinly::sparse
