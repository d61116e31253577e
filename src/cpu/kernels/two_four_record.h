// The innermost part of the 2:4 products.
#pragma once

#include "cpu/kernels/panel.h"
#include "formats/two_four_layout.h"

namespace thinly::cpu::THINLY_ISA {

/// Adds one record's product to `sums`. Rows r and r + 8 go together: they share metadata words,
/// and their eight independent sums hide the latency of the multiply-adds.
template <class W, int kVectors>
void add_record(const W* values, const uint8_t* metadata, const Line<W, kVectors>* x,
                Line<W, kVectors>* sums) {
  using namespace two_four;
  constexpr int kWordCols = 16;
  for (int pair = 0; pair < kRecordSide / 2; ++pair) {
    const int row = pair / 8 * 16 + pair % 8;
    Line<W, kVectors> upper = sums[row];
    Line<W, kVectors> lower = sums[row + 8];
    for (int col = 0; col < kRecordSide; col += kWordCols) {
      uint32_t positions = 0;
      __builtin_memcpy(&positions, metadata + metadata_index(row, col), sizeof(positions));
      const W* upper_values = values + value_index(row, col);
      const W* lower_values = values + value_index(row + 8, col);
      THINLY_UNROLL
      for (int slot = 0; slot < kWordCols / 2; ++slot) {
        const Line<W, kVectors>* group = x + col + int64_t{slot / 2} * 4;
        const Line<W, kVectors>& upper_x = group[positions >> (2 * slot) & 3U];
        const Line<W, kVectors>& lower_x = group[positions >> (2 * slot + 16) & 3U];
        THINLY_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          upper.vectors[v] += upper_x.vectors[v] * upper_values[slot];
          lower.vectors[v] += lower_x.vectors[v] * lower_values[slot];
        }
      }
    }
    sums[row] = upper;
    sums[row + 8] = lower;
  }
}

}  // namespace thinly::cpu::THINLY_ISA
