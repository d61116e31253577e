// The products that read a fixed 2:4 weight where it lies: Hopper's, in 16 bits and FP8, and the
// portable one in FP8.
#pragma once

#include <array>

#include "cuda/pipeline/jobs.h"
#include "formats/two_four_layout.h"
#include "plan/variants.h"

namespace thinly::cuda::two_four::in_place {

/// Jobs divide the depth at multiples of this.
inline constexpr int kChunkCols = 256;

/// The depth that a block can round for itself.
inline constexpr int kMostRoundedCols = 3584;

/// What one block computes at a time.
struct Tile {
  int tokens;
  int row_bytes;        ///< The values of one row in a step.
  bool rounds = false;  ///< FP8: the block rounds x itself, which spares a launch.
  int slabs = 2;        ///< Of 64 rows, one for each consumer.

  constexpr int rows() const { return thinly::two_four::kRecordSide * slabs; }

  /// Two blocks of a narrow tile share a multiprocessor.
  constexpr bool is_narrow() const { return tokens <= 32; }

  /// A third consumer leaves each fewer registers.
  constexpr bool is_tall() const { return slabs > 2; }

  /// Whether a block may take several jobs, and send each out behind the next one's MMAs.
  constexpr bool may_persist() const { return tokens >= 64 && !is_tall(); }
};

/// That of 144 tokens serves counts just past a multiple of 128. The last fills the card where
/// tiles of 128 rows would leave a quarter of it idle.
inline constexpr std::array kTiles = {
    Tile{8, 128, true}, Tile{8, 128},  Tile{16, 128}, Tile{32, 128}, Tile{64, 128},
    Tile{128, 128},     Tile{144, 64}, Tile{192, 64}, Tile{256, 64}, Tile{128, 64, false, 3}};

struct Setting {
  int tile;
  Sharing sharing;
  int parts;
  bool last_wave = false;  ///< Only the rows that full waves leave over are split.

  static constexpr int kShapes = static_cast<int>(kTiles.size()) * kSharings * kMostCluster;
  static constexpr int kCount = 2 * kShapes;

  static constexpr Setting of(int number) {
    return {number % kShapes / (kSharings * kMostCluster),
            static_cast<Sharing>(number / kMostCluster % kSharings), number % kMostCluster + 1,
            number >= kShapes};
  }

  Schedule schedule(const Task& task) const;
};

/// One launch: a product of the weight's rows from `first_row` on, as many as its task has.
struct Piece {
  Task task;
  Setting setting;
  int64_t first_row;
};

/// A piece with no rows is not launched.
std::array<Piece, 2> pieces_of(const Task& task, const Setting& setting);

/// The bytes of a row as a kernel reads it. Rows of another length go through a padded copy.
struct RowBytes {
  int64_t values;
  int64_t bits;

  static RowBytes stored(const Task& task);
  static RowBytes read(const Task& task);
};

extern const Variants kHopperVariants;
extern const Variants kPortableVariants;

}  // namespace thinly::cuda::two_four::in_place
