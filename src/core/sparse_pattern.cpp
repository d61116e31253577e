// Validating patterns and deriving one from another, on the host.
#include "core/sparse_pattern.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <numeric>

#include "core/check.h"
#include "formats/gaps_layout.h"

namespace thinly::sparse {
namespace {

bool is_block_side(int64_t side) {
  return side >= kSmallestBlockSide && side <= kLargestBlockSide &&
         std::has_single_bit(static_cast<uint64_t>(side));
}

/// `total = add(total, word)` over a row. The ragged word comes apart, so the loop is vectorised.
template <class Add>
uint64_t fold_words(const Pattern& pattern, int64_t row, Add add) {
  const int64_t whole = pattern.cols / kWordCols;
  uint64_t total = 0;
  for (int64_t i = 0; i < whole; ++i)
    total = add(total, whole_word_at(pattern, row, i * kWordCols));
  const int64_t col = whole * kWordCols;
  return col < pattern.cols ? add(total, word_at(pattern, row, col)) : total;
}

/// Baseline x86-64 has no instruction for this, so std::popcount would be a call for each word.
constexpr uint64_t count_bits(uint64_t word) {
  word -= word >> 1 & 0x5555555555555555U;
  word = (word & 0x3333333333333333U) + (word >> 2 & 0x3333333333333333U);
  word = (word + (word >> 4)) & 0x0f0f0f0f0f0f0f0fU;
  word += word >> 8;
  word += word >> 16;
  return (word + (word >> 32)) & 0x7fU;
}

int64_t kept_in_row(const Pattern& pattern, int64_t row) {
  return static_cast<int64_t>(fold_words(
      pattern, row, [](uint64_t kept, uint64_t word) { return kept + count_bits(word); }));
}

/// A bit in each group that has three entries, of which two would share its second slot.
constexpr uint64_t crowded_groups(uint64_t word) {
  const uint64_t second = in_second_slot(word);
  return second & ((second >> 1 & 0x6666666666666666U) | (second >> 2 & 0x2222222222222222U));
}

/// Rows without columns take no bytes, so a tiny file could claim billions of them.
int64_t rows_with_bits(const Pattern& pattern) { return pattern.cols == 0 ? 0 : pattern.rows; }

void validate_bitmask(const Pattern& pattern) {
  const int64_t row_bytes = ceil_div(pattern.cols, 8);
  for (int64_t row = 0; row < rows_with_bits(pattern); ++row) {
    const uint8_t* bytes = pattern.bitmask + row * row_bytes;
    require(pattern.cols % 8 == 0 || bytes[row_bytes - 1] >> pattern.cols % 8 == 0, "row ", row,
            " of the bitmask has a bit set past its ", pattern.cols, " columns");
    if (pattern.format != Format::kTwoFour) continue;
    const uint64_t crowded = fold_words(
        pattern, row, [](uint64_t found, uint64_t word) { return found | crowded_groups(word); });
    for (int64_t col = 0; crowded != 0 && col < pattern.cols; col += kWordCols) {
      const uint64_t shared = crowded_groups(word_at(pattern, row, col));
      require(shared == 0, "row ", row, " keeps more than two of the four columns from ",
              col + std::countr_zero(shared) / 4 * 4, ", so it is not 2:4");
    }
  }
  if (pattern.format == Format::kBitmask) {
    const int64_t kept = count_kept(pattern);
    require(kept == pattern.kept, "the bitmask keeps ", kept, " entries, but there are ",
            pattern.kept, " values");
  }
}

void validate_offsets(const Pattern& pattern, const char* row_name) {
  const int64_t rows = index_rows(pattern);
  const int64_t* offsets = pattern.row_offsets;
  require(offsets[0] == 0, row_name, " 0 starts at offset ", offsets[0], ", but must start at 0");
  for (int64_t row = 0; row < rows; ++row) {
    require(offsets[row + 1] >= offsets[row], "the offsets go down at ", row_name, " ", row,
            ", from ", offsets[row], " to ", offsets[row + 1]);
    require(offsets[row + 1] <= pattern.kept, row_name, " ", row, " ends at offset ",
            offsets[row + 1], ", but there are only ", pattern.kept, " column indices");
  }
  require(offsets[rows] == pattern.kept, "the last ", row_name, " ends at offset ", offsets[rows],
          ", but there are ", pattern.kept, " column indices");
}

bool validate_indices(const Pattern& pattern, Order order) {
  const char* row_name = pattern.format == Format::kBlock ? "block row" : "row";
  validate_offsets(pattern, row_name);
  const int64_t cols = index_cols(pattern);
  const int64_t places = pattern.slots / (pattern.block_rows * pattern.block_cols);
  bool ascending = true;
  for (int64_t row = 0; row < index_rows(pattern); ++row) {
    int64_t before = -1;
    for (int64_t i = pattern.row_offsets[row]; i < pattern.row_offsets[row + 1]; ++i) {
      const int64_t col = pattern.column_indices[i];
      if (col <= before || col >= cols) [[unlikely]] {
        require(col >= 0 && col < cols, row_name, " ", row, " has the column index ", col,
                ", but there are ", cols, " columns");
        require(col != before, row_name, " ", row, " repeats column ", col);
        require(order == Order::kAny, "the columns of ", row_name, " ", row, " do not ascend");
        ascending = false;
      }
      before = col;
      const int64_t source = source_of(pattern, i);
      require(source >= 0 && source < places, row_name, " ", row, " has a source out of range");
    }
  }
  return ascending;
}

void check_room(const Pattern& pattern, const Indices& room, int64_t kept, bool with_sources) {
  const int64_t places = pattern.slots / (pattern.block_rows * pattern.block_cols);
  require(!with_sources || places <= std::numeric_limits<int32_t>::max(), "the pattern has ",
          places, " entries, but a derived one holds under 2^31: split the matrix");
  require(room.row_offsets != nullptr &&
              (kept == 0 ||
               (room.column_indices != nullptr && (!with_sources || room.sources != nullptr))),
          "the room for the derived pattern lacks an array");
}

/// An empty array may have no address, but only a pattern with sources may have spare slots.
const int32_t* sources_in(const Indices& room) {
  static constexpr int32_t kUnread = 0;
  return room.sources != nullptr ? room.sources : &kUnread;
}

/// The product wraps where it is too large, which `check_sizes` then reports.
Pattern counted(Pattern pattern) {
  pattern.slots = static_cast<int64_t>(static_cast<uint64_t>(pattern.kept) * pattern.block_rows *
                                       pattern.block_cols);
  check_sizes(pattern);
  return pattern;
}

}  // namespace

Pattern csr_pattern(int64_t rows, int64_t cols, int64_t kept, const int64_t* row_offsets,
                    const int32_t* column_indices) {
  return counted({Format::kCsr, rows, cols, kept, 0, 1, 1, nullptr, row_offsets, column_indices});
}

Pattern bitmask_pattern(int64_t rows, int64_t cols, int64_t kept, const uint8_t* bitmask) {
  return counted({Format::kBitmask, rows, cols, kept, 0, 1, 1, bitmask});
}

Pattern two_four_pattern(int64_t rows, int64_t cols, const uint8_t* bitmask) {
  check_sides("the pattern", rows, cols);
  return counted({Format::kTwoFour, rows, cols, rows * two_four_row_slots(cols), 0, 1, 1, bitmask});
}

Pattern block_pattern(int64_t rows, int64_t cols, int64_t block_rows, int64_t block_cols,
                      int64_t blocks, const int64_t* row_offsets, const int32_t* column_indices) {
  return counted({Format::kBlock, rows, cols, blocks, 0, block_rows, block_cols, nullptr,
                  row_offsets, column_indices});
}

Pattern packed_pattern(int64_t rows, int64_t cols, const void* metadata) {
  Pattern pattern = two_four_pattern(rows, cols);
  pattern.format = Format::kPacked;
  pattern.metadata = metadata;
  return pattern;
}

void check_sizes(const Pattern& pattern) {
  require(pattern.format >= Format::kCsr && pattern.format <= Format::kPacked, "unknown format ",
          static_cast<int>(pattern.format));
  check_sides("the pattern", pattern.rows, pattern.cols);
  require(pattern.format == Format::kBlock
              ? is_block_side(pattern.block_rows) && is_block_side(pattern.block_cols)
              : pattern.block_rows == 1 && pattern.block_cols == 1,
          "the blocks are ", pattern.block_rows, " x ", pattern.block_cols,
          ", but each side must be 16, 32, 64 or 128 in the block format, and 1 in the others");
  require(pattern.kept >= 0 && pattern.slots >= 0, "the pattern has a negative count");
  require(pattern.kept <=
              std::numeric_limits<int64_t>::max() / (pattern.block_rows * pattern.block_cols),
          "the pattern has ", pattern.kept, " blocks, which is too many");
  require(!pattern.flipped || pattern.format == Format::kTwoFour, "only 2:4 can be flipped");
  const int64_t slots = pattern.format == Format::kTwoFour || pattern.format == Format::kPacked
                            ? stored(pattern).rows * two_four_row_slots(stored(pattern).cols)
                            : pattern.kept * pattern.block_rows * pattern.block_cols;
  const bool may_have_spare = pattern.format == Format::kCsr && pattern.sources != nullptr;
  require(may_have_spare ? pattern.slots >= slots : pattern.slots == slots, "there are ",
          pattern.slots, " values, but the pattern has room for ", slots);
}

void check_groups(const Pattern& pattern, int64_t count) {
  if (count == 0) return;
  require(count > 0 && count <= kMaxExtent && pattern.rows % count == 0, "the weight's ",
          pattern.rows, " rows do not divide among ", count, " groups");
  require(pattern.format == Format::kTwoFour && !pattern.flipped,
          "groups take an unflipped 2:4 pattern");
}

void check_pattern(const Pattern& pattern) {
  check_sizes(pattern);
  require(pattern.format != Format::kPacked, "a packed matrix serves only `linear`: use unpack");
  if (pattern.has_bitmask()) {
    require(pattern.rows == 0 || pattern.cols == 0 || pattern.bitmask != nullptr,
            "the pattern lacks its bitmask");
  } else {
    require(
        pattern.row_offsets != nullptr && (pattern.kept == 0 || pattern.column_indices != nullptr),
        "the pattern lacks its offsets or its columns");
  }
}

bool validate(const Pattern& pattern, Order order) {
  check_pattern(pattern);
  if (!pattern.has_bitmask()) return validate_indices(pattern, order);
  validate_bitmask(stored(pattern));
  require(!pattern.flipped || is_two_four_both_ways(pattern),
          "the pattern is flipped, but it is not 2:4 both ways");
  return true;
}

int64_t count_kept(const Pattern& pattern) {
  check_pattern(pattern);
  if (!pattern.has_bitmask()) return pattern.kept;
  const Pattern bits = stored(pattern);
  int64_t kept = 0;
  for (int64_t row = 0; row < rows_with_bits(bits); ++row) kept += kept_in_row(bits, row);
  return kept;
}

void count_rows(const Pattern& pattern, int64_t* row_offsets) {
  check_pattern(pattern);
  require(pattern.format == Format::kBitmask && row_offsets != nullptr,
          "count_rows takes a kBitmask pattern and room for its offsets");
  row_offsets[0] = 0;
  for (int64_t row = 0; row < pattern.rows; ++row) {
    row_offsets[row + 1] = row_offsets[row] + kept_in_row(pattern, row);
  }
}

int64_t gaps_bytes(const Pattern& pattern) {
  check_sizes(pattern);
  return Gaps::first_of(pattern.rows, pattern.kept) * int64_t{sizeof(Gaps)};
}

void find_gaps(const Pattern& pattern, void* gaps) {
  require(pattern.format == Format::kBitmask && pattern.cols <= kMostGapsCols,
          "find_gaps takes a kBitmask pattern of at most ", kMostGapsCols, " columns");
  validate(pattern);
  require((gaps != nullptr || gaps_bytes(pattern) == 0) && is_aligned(gaps, sizeof(Gaps)),
          "the gaps need room on a 16-byte boundary");
  auto* records = static_cast<Gaps*>(gaps);
  std::fill_n(records, gaps_bytes(pattern) / sizeof(Gaps), Gaps{});
  int64_t kept = 0;
  for (int64_t row = 0; row < pattern.rows; ++row) {
    int64_t before = -1;
    for_each_bit(pattern, row, kept, [&](int64_t col, int64_t slot) {
      Gaps& record = records[Gaps::first_of(row, slot)];
      if (before < 0 || slot % kRunValues == 0) {
        record.start_at(static_cast<uint32_t>(col));
      } else {
        record.set_step(static_cast<int>(slot % kRunValues), static_cast<uint32_t>(col - before));
      }
      before = col;
      ++kept;
    });
  }
}

bool is_two_four_both_ways(const Pattern& pattern) {
  check_pattern(pattern);
  require(pattern.format == Format::kTwoFour, "only a 2:4 pattern can be 2:4 both ways");
  const Pattern bits = stored(pattern);
  for (int64_t row = 0; row < rows_with_bits(bits); row += 4) {
    for (int64_t col = 0; col < bits.cols; col += kWordCols) {
      const auto word = [&](int i) {
        return row + i < bits.rows ? word_at(bits, row + i, col) : 0;
      };
      if (in_three_of_four(word(0), word(1), word(2), word(3)) != 0) return false;
    }
  }
  return true;
}

Pattern flip(const Pattern& pattern) {
  require(pattern.format == Format::kTwoFour, "only 2:4 can be flipped: use transpose");
  return flipped(pattern);
}

Pattern to_csr(const Pattern& pattern, const Indices& room) {
  require(pattern.has_bitmask() && !pattern.flipped, "to_csr takes an unflipped bitmask");
  validate(pattern);
  const bool with_sources = pattern.format == Format::kTwoFour;
  check_room(pattern, room, count_kept(pattern), with_sources);
  int64_t kept = 0;
  room.row_offsets[0] = 0;
  for (int64_t row = 0; row < pattern.rows; ++row) {
    for_each_bit(pattern, row, kept, [&](int64_t col, int64_t slot) {
      if (with_sources) room.sources[kept] = static_cast<int32_t>(slot);
      room.column_indices[kept++] = static_cast<int32_t>(col);
    });
    room.row_offsets[row + 1] = kept;
  }
  return {.rows = pattern.rows,
          .cols = pattern.cols,
          .kept = kept,
          .slots = pattern.slots,
          .row_offsets = room.row_offsets,
          .column_indices = room.column_indices,
          .sources = with_sources ? sources_in(room) : nullptr};
}

Pattern transpose(const Pattern& pattern, const Indices& room) {
  check_pattern(pattern);
  require(!pattern.has_bitmask(), "transpose takes offsets and columns: call to_csr first");
  check_room(pattern, room, pattern.kept, true);

  // A counting sort. While it runs, ends[col] is where the column's next entry goes.
  const int64_t cols = index_cols(pattern);
  int64_t* ends = room.row_offsets + 1;
  std::fill_n(room.row_offsets, cols + 1, 0);
  for (int64_t i = 0; i < pattern.kept; ++i) ++ends[pattern.column_indices[i]];
  std::exclusive_scan(ends, ends + cols, ends, int64_t{0});
  for (int64_t row = 0; row < index_rows(pattern); ++row) {
    for (int64_t i = pattern.row_offsets[row]; i < pattern.row_offsets[row + 1]; ++i) {
      const int64_t place = ends[pattern.column_indices[i]]++;
      room.column_indices[place] = static_cast<int32_t>(row);
      room.sources[place] = static_cast<int32_t>(source_of(pattern, i));
    }
  }

  Pattern result = pattern;
  std::swap(result.rows, result.cols);
  std::swap(result.block_rows, result.block_cols);
  result.row_offsets = room.row_offsets;
  result.column_indices = room.column_indices;
  result.sources = sources_in(room);
  result.column_major_blocks = pattern.format == Format::kBlock && !pattern.column_major_blocks;
  return result;
}

}  // namespace thinly::sparse
