// The order in which a persistent kernel's blocks take the tiles of a result.
#pragma once

#include "formats/portability.h"

namespace thinly::cuda {

/// What the two blocks of a cluster load once and multicast to each other.
enum class Sharing : int {
  kNothing,  ///< No clusters.
  kX,        ///< The same tokens, neighbouring weight rows.
  kWeights,  ///< The same weight rows, neighbouring tokens.
};

/// In units of tiles. The second block of a cluster may be given a tile past the edge.
struct TileIndex {
  int row;
  int column;
};

/// A job is one tile for each block of a cluster. Jobs go down a band of weight rows before they
/// move on to the next tokens, so that those that run together share both operands in L2.
struct Schedule {
  Sharing sharing;
  int rows;     ///< Of jobs, along the weight's rows.
  int columns;  ///< Of jobs, along the tokens.
  int band;

  static constexpr Schedule of(int64_t tile_rows, int64_t tile_columns, int64_t band_tiles,
                               Sharing sharing) {
    const int64_t down = sharing == Sharing::kX ? 2 : 1;
    const int64_t across = sharing == Sharing::kWeights ? 2 : 1;
    const int64_t rows = ceil_div(tile_rows, down);
    const int64_t bands = ceil_div(rows, ceil_div(band_tiles, down));
    return {sharing, static_cast<int>(rows), static_cast<int>(ceil_div(tile_columns, across)),
            static_cast<int>(bands == 0 ? 1 : ceil_div(rows, bands))};
  }

  THINLY_INLINE constexpr int cluster() const { return sharing == Sharing::kNothing ? 1 : 2; }
  THINLY_INLINE constexpr int jobs() const { return rows * columns; }

  /// How many clusters to launch.
  constexpr int clusters(int multiprocessors) const {
    return smaller(jobs(), multiprocessors / cluster());
  }

  THINLY_INLINE constexpr TileIndex tile(int job, int rank) const {
    const int first = job / (band * columns) * band;
    const int height = smaller(band, rows - first);
    const int within = job - first * columns;
    const int row = first + within % height;
    const int column = within / height;
    return {sharing == Sharing::kX ? 2 * row + rank : row,
            sharing == Sharing::kWeights ? 2 * column + rank : column};
  }
};

}  // namespace thinly::cuda
