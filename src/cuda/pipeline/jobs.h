// How a product is cut into jobs, and the order in which a kernel's blocks take them.
#pragma once

#include "formats/portability.h"

namespace thinly::cuda {

/// What two blocks of a cluster load once and multicast to each other.
enum class Sharing : int {
  kNothing,
  kX,        ///< The same tokens, neighbouring weight rows.
  kWeights,  ///< The same weight rows, neighbouring tokens.
};
inline constexpr int kSharings = 3;

/// The end of a setting's name.
constexpr const char* suffix_of(Sharing sharing) {
  return sharing == Sharing::kNothing ? "" : sharing == Sharing::kX ? " sharing x" : " sharing w";
}

/// The most blocks that every card can place as one cluster.
inline constexpr int kMostCluster = 8;

/// The weight rows that one wave of blocks spreads over.
inline constexpr int kBandRows = 4096;

/// Divides by multiplying. A GPU's own divisions would hold a short kernel up for half a
/// microsecond.
class Divisor {
 public:
  constexpr explicit Divisor(int64_t value)
      : inverse_((uint64_t{1} << 63) / static_cast<uint64_t>(value < 1 ? 1 : value) + 1) {}

  /// `number` is not negative.
  THINLY_INLINE friend constexpr int operator/(int number, Divisor divisor) {
    const auto factor = uint64_t{static_cast<uint32_t>(number)};
    const uint64_t low = factor * (divisor.inverse_ & 0xFFFFFFFFU);
    return static_cast<int>((factor * (divisor.inverse_ >> 32) + (low >> 32)) >> 31);
  }

 private:
  uint64_t inverse_;
};

/// In units of tiles. The second of two sharers may be given a tile past the edge.
struct TileIndex {
  int row;
  int column;
};

struct Span {
  int first;
  int last;

  THINLY_INLINE constexpr int size() const { return last - first; }
};

/// A job is the work of one cluster: a tile for each sharer, in one or more parts of the depth.
/// Jobs go down a band of weight rows before they move on to the next tokens, so that those that
/// run together share both operands in L2.
struct Schedule {
  Sharing sharing;
  int rows;     ///< Of jobs, along the weight's rows.
  int columns;  ///< Of jobs, along the tokens. With groups, the most that there can be.
  int band;
  int parts;
  Divisor by_parts = Divisor(parts);
  Divisor by_rows = Divisor(rows);
  Divisor by_band = Divisor(band);
  Divisor by_last_band = Divisor(rows % band);
  Divisor by_band_jobs = Divisor(int64_t{band} * columns);

  static constexpr Schedule of(int64_t tile_rows, int64_t tile_columns, int64_t band_tiles,
                               Sharing sharing, int parts = 1) {
    const int64_t down = sharing == Sharing::kX ? 2 : 1;
    const int64_t across = sharing == Sharing::kWeights ? 2 : 1;
    const int64_t rows = ceil_div(tile_rows, down);
    const int64_t bands = ceil_div(rows, ceil_div(band_tiles, down));
    return {sharing, static_cast<int>(rows), static_cast<int>(ceil_div(tile_columns, across)),
            static_cast<int>(bands == 0 ? 1 : ceil_div(rows, bands)), parts};
  }

  THINLY_INLINE constexpr int sharers() const { return sharing == Sharing::kNothing ? 1 : 2; }
  THINLY_INLINE constexpr int cluster() const { return sharers() * parts; }
  THINLY_INLINE constexpr int jobs() const { return rows * columns; }

  /// How many clusters a persistent kernel launches.
  constexpr int clusters(int multiprocessors) const {
    return smaller(jobs(), multiprocessors / cluster());
  }

  THINLY_INLINE constexpr int first_job(int block) const {
    return (block >> (sharers() - 1)) / by_parts;
  }

  /// Sharers are neighbours in their cluster.
  THINLY_INLINE constexpr int part(int rank) const { return rank >> (sharers() - 1); }

  /// A block's share of the depth. There are at least as many units as parts.
  THINLY_INLINE constexpr Span depth(int rank, int units) const {
    return {units * part(rank) / by_parts, units * (part(rank) + 1) / by_parts};
  }

  THINLY_INLINE constexpr TileIndex tile(int job, int rank) const {
    return tile_in_band(job / by_band_jobs * band, job, rank, columns);
  }

  /// The same for a job that is counted from the start of a group with so many columns.
  THINLY_INLINE constexpr TileIndex tile_of_group(int job, int rank, int group_columns) const {
    return tile_in_band(job / by_band / group_columns * band, job, rank, group_columns);
  }

  THINLY_INLINE constexpr TileIndex tile_in_band(int first, int job, int rank, int width) const {
    const int height = smaller(band, rows - first);
    const int within = job - first * width;
    const int column = within / (height == band ? by_band : by_last_band);
    const int row = first + within - column * height;
    return {sharing == Sharing::kX ? 2 * row + (rank & 1) : row,
            sharing == Sharing::kWeights ? 2 * column + (rank & 1) : column};
  }
};

inline constexpr int kMostGroups = 512;

/// A tile within one group of tokens.
struct GroupTile {
  TileIndex tile;
  int group;
  Span tokens;  ///< All of the group's.
};

/// Running totals over the groups, which each block works out from their ends. Groups take the
/// jobs in turn, and one with no tokens gets none. Blocks do not share weights under groups.
struct GroupTable {
  int ends[kMostGroups];
  int columns[kMostGroups];

  THINLY_INLINE constexpr int jobs(const Schedule& schedule, int groups) const {
    return schedule.rows * columns[groups - 1];
  }

  THINLY_INLINE constexpr GroupTile tile(const Schedule& schedule, int groups, int job,
                                         int rank) const {
    const int column = job / schedule.by_rows;
    int group = 0;
    for (int left = groups; left > 1; left -= left / 2) {
      if (columns[group + left / 2 - 1] <= column) group += left / 2;
    }
    const int before = group == 0 ? 0 : columns[group - 1];
    return {schedule.tile_of_group(job - before * schedule.rows, rank, columns[group] - before),
            group,
            {group == 0 ? 0 : ends[group - 1], ends[group]}};
  }
};

/// The most columns of tiles that groups can have, when they hold so many tokens in all.
constexpr int64_t most_columns(int64_t groups, int64_t tokens, int64_t tile_tokens) {
  const int64_t used = smaller(groups, tokens);
  return used + (tokens - used) / tile_tokens;
}

}  // namespace thinly::cuda
