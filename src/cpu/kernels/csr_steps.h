// How the CSR products walk a pattern. An entry reads one line of a panel, so their speed is that
// of the cache that holds the lines. A slab of rows therefore takes its columns in steps, which fit
// L1 if rows are long enough to pay for that.
#pragma once

#include "cpu/kernels/operands.h"

namespace thinly::cpu::THINLY_ISA {

inline constexpr int kSlabRows = 256;

/// The columns in a step, at least one. Each step visits every row, which pays only if it finds
/// enough entries there: fewer with long lines, whose entries take longer.
template <class W, int kVectors>
int64_t step_cols(const sparse::Pattern& pattern) {
  constexpr int64_t kL1Cols = (int64_t{32} << 10) / sizeof(Line<W, kVectors>);
  constexpr int64_t kLeastEntries = kVectors > kLineVectors ? 12 : 24;
  const int64_t worthwhile = pattern.kept / larger(pattern.rows, 1) / kLeastEntries;
  const int64_t steps = larger(smaller(ceil_div(pattern.cols, kL1Cols), worthwhile), 1);
  return larger(ceil_div(pattern.cols, steps), 1);
}

/// A part of the pattern's entries, counted from its first, with a number for each.
template <class W>
struct Entries {
  int64_t first;
  const int32_t* columns;
  W* numbers;

  /// Each row is a stream of its own, and they are too many for the hardware to follow.
  THINLY_INLINE void prefetch(int64_t i) const {
    for (const int64_t entry : {i, i + 16}) {
      __builtin_prefetch(columns + entry);
      __builtin_prefetch(numbers + entry);
    }
  }
};

/// `open(row)` gives an object that holds a row in registers until its `close()`. Its `take(i)`
/// gets each whole group of kGroup entries in order, and its `take_last(i, count)` the rest. A step
/// ends between groups, so a few entries come a step early or late, which costs only a cache miss.
template <class W, class Open>
THINLY_INLINE void walk_slab(const int64_t* offsets, int64_t rows, int64_t cols, int64_t step,
                             const Entries<W> entries, const Open& open) {
  constexpr int kGroup = decltype(open(0))::kGroup;
  constexpr int kRowsAhead = 6;
  // An empty pattern may have null arrays, from which not even a prefetch may count.
  if (offsets[rows] == offsets[0]) return;
  const int32_t* columns = entries.columns;
  int64_t cursors[kSlabRows + kRowsAhead];
  for (int64_t row = 0; row < rows + kRowsAhead; ++row) {
    cursors[row] = offsets[smaller(row, rows)] - entries.first;
  }
  for (int64_t limit = step; limit < cols; limit += step) {
    for (int64_t row = 0; row < rows; ++row) {
      entries.prefetch(cursors[row + kRowsAhead]);
      auto held = open(row);
      int64_t i = cursors[row];
      const int64_t end = offsets[row + 1] - entries.first;
      for (; i + kGroup <= end && columns[i + kGroup / 2] < limit; i += kGroup) held.take(i);
      cursors[row] = i;
      held.close();
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    entries.prefetch(cursors[row + kRowsAhead]);
    auto held = open(row);
    int64_t i = cursors[row];
    const int64_t end = offsets[row + 1] - entries.first;
    for (; i + kGroup <= end; i += kGroup) held.take(i);
    if (i < end) held.take_last(i, end - i);
    held.close();
  }
}

}  // namespace thinly::cpu::THINLY_ISA
