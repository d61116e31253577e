// How the block products are cut into jobs.
//
// Both multiply a tile of lines by one block row. For `linear` the lines are tokens, and the depth
// is the row's blocks. For `sampled` they are the columns of a few of the row's blocks, and the
// depth is the tokens.
#pragma once

#include "formats/sparse_layout.h"

namespace thinly::cuda::block {

/// A persistent kernel's jobs. They go through the block rows, the longest first, for one band of
/// tokens after another, so that a band stays in L2.
struct LinearSchedule {
  /// Smaller bands lose more in balance than they gain in L2.
  static constexpr int64_t kBandBytes = 32 << 20;

  int rows;
  int tiles;
  int band;

  struct Job {
    int rank;  ///< Of the block row, by length.
    int tile;
  };

  static constexpr LinearSchedule of(int64_t rows, int64_t tiles, int64_t tile_bytes) {
    const int64_t bands = smaller(ceil_div(tiles * tile_bytes, kBandBytes), tiles);
    return {static_cast<int>(rows), static_cast<int>(tiles),
            static_cast<int>(ceil_div(tiles, bands))};
  }

  THINLY_INLINE constexpr int jobs() const { return rows * tiles; }

  /// Jobs are dealt back and forth, so that a block with a long one gets a short one next.
  THINLY_INLINE static constexpr int dealt(int round, int block, int blocks) {
    return round * blocks + (round % 2 == 0 ? block : blocks - 1 - block);
  }

  THINLY_INLINE constexpr Job job(int index) const {
    const int first = index / (band * rows) * band;
    const int width = smaller(band, tiles - first);
    const int within = index - first * rows;
    return {within / width, first + within % width};
  }
};

/// The sampled product's jobs each take up to `group` blocks of one row. They are numbered from the
/// offsets alone, which leaves some numbers without blocks.
struct SampledSchedule {
  int shift;  ///< The logarithm of `group`.

  static constexpr SampledSchedule of(const sparse::Pattern& pattern, int lines) {
    return {__builtin_ctzll(lines / pattern.block_cols)};
  }

  THINLY_INLINE constexpr int group() const { return 1 << shift; }

  THINLY_INLINE constexpr int64_t first_job(int64_t row, int64_t offset) const {
    return shift == 0 ? offset : (offset >> shift) + row;
  }

  constexpr int64_t jobs(const sparse::Pattern& pattern) const {
    return first_job(index_rows(pattern), pattern.kept);
  }
};

}  // namespace thinly::cuda::block
