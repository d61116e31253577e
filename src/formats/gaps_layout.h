// The gaps of a kBitmask pattern: a byte for each entry, which leads to its column.
//
// A record of 16 bytes serves one row's part of an aligned run of sixteen values. It has the column
// of the first entry, and for each later value the step to its column. Values of other rows have
// steps of zero. One step of a record may be long. A record that needs more is marked, and its
// columns are found in the bitmask.
#pragma once

#include "formats/sparse_layout.h"

namespace thinly::sparse {

inline constexpr int kRunValues = 16;
inline constexpr int64_t kMostGapsCols = 1 << 16;

struct alignas(16) Gaps {
  static constexpr int kStepBits = 7;
  static constexpr int kLongestStep = (1 << kStepBits) - 1;
  static constexpr uint32_t kMark = kRunValues;

  /// Each word has four steps in its high bits, and four bits of the column in its low ones. The
  /// first value needs no step, so its place holds the long step: which value has it in the low
  /// four bits, and its further three bits above them.
  uint32_t words[4];

  /// A row's records follow each other from here, with one to spare for a run that rows share.
  THINLY_INLINE static constexpr int64_t first_of(int64_t row, int64_t offset) {
    return offset / kRunValues + row;
  }

  THINLY_INLINE constexpr uint32_t first_column() const {
    return (words[0] & 15U) | (words[1] & 15U) << 4 | (words[2] & 15U) << 8 |
           (words[3] & 15U) << 12;
  }
  THINLY_INLINE constexpr uint32_t step(int value) const {
    return words[value / 4] >> shift_of(value) & kLongestStep;
  }
  THINLY_INLINE constexpr bool is_plain() const { return step(0) == 0; }
  THINLY_INLINE constexpr bool is_marked() const { return step(0) == kMark; }
  THINLY_INLINE constexpr uint32_t long_value() const { return step(0) % kRunValues; }
  THINLY_INLINE constexpr uint32_t long_part() const { return step(0) / kRunValues << kStepBits; }

  constexpr void start_at(uint32_t column) {
    for (int i = 0; i < 4; ++i) words[i] = column >> 4 * i & 15U;
  }
  constexpr void set_step(int value, uint32_t step) {
    words[value / 4] |= (step & kLongestStep) << shift_of(value);
    if (step <= kLongestStep) return;
    const uint32_t note = (step >> kStepBits) * kRunValues + value;
    const bool fits = is_plain() && note <= kLongestStep;
    words[0] = (words[0] & ~(kLongestStep << shift_of(0))) | (fits ? note : kMark) << shift_of(0);
  }

 private:
  THINLY_INLINE static constexpr int shift_of(int value) { return 4 + value % 4 * kStepBits; }
};

}  // namespace thinly::sparse
