// The innermost part of the 2:4 products.
#pragma once

#include "cpu/kernels/panel.h"
#include "formats/two_four_layout.h"

namespace thinly::cpu::THINLY_ISA {

/// Adds one record's product to `sums`. Eight independent sums hide the latency of the
/// multiply-adds, so with short lines rows r and r + 8 go together. They share metadata words.
template <class W, int kVectors>
void add_record(const W* values, const uint8_t* metadata, const Line<W, kVectors>* x,
                Line<W, kVectors>* sums) {
  using namespace two_four;
  constexpr int kWordCols = 16;
  constexpr int kRows = kVectors < 8 ? 2 : 1;
  for (int turn = 0; turn < kRecordSide / kRows; ++turn) {
    const int row = turn / 8 * 8 * kRows + turn % 8;
    Vector<W> held[kRows][kVectors];
    THINLY_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      held[i / kVectors][i % kVectors] = sums[row + i / kVectors * 8].vectors[i % kVectors];
    }
    for (int col = 0; col < kRecordSide; col += kWordCols) {
      uint32_t positions = 0;
      __builtin_memcpy(&positions, metadata + metadata_index(row, col), kRows * sizeof(uint16_t));
      const W* kept = values + value_index(row, col);
      THINLY_UNROLL
      for (int i = 0; i < kWordCols / 2 * kRows; ++i) {
        const int slot = i / kRows;
        const int r = i % kRows;
        const Line<W, kVectors>* group = &line_at(x + col, positions >> (2 * slot + 16 * r) & 3U);
        const W value = kept[value_index(8 * r, 0) + slot];
        THINLY_UNROLL
        for (int v = 0; v < kVectors; ++v) held[r][v] += group[slot / 2 * 4].vectors[v] * value;
      }
    }
    THINLY_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[row + i / kVectors * 8].vectors[i % kVectors] = held[i / kVectors][i % kVectors];
    }
  }
}

}  // namespace thinly::cpu::THINLY_ISA
