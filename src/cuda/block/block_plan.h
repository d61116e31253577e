// The tiles of the block kernels. Plain host code.
#pragma once

#include "cuda/sparse/variants.h"

namespace thinly::cuda::block {

using namespace thinly::sparse;
using sparse::Task;

struct PortableTile {
  static constexpr int kLines = 128;
  static constexpr int kMostRows = 64;  ///< Taller blocks take several tiles.
};

struct HopperTile {
  static constexpr int kLinearLines = 256;
  static constexpr int kSampledLines = 128;
  static constexpr int kDepth = 64;
};

/// The TMA cannot skip a ragged edge's spare slots, so it then reads a copy with zeros in them.
constexpr bool has_ragged_depth(const Pattern& pattern) {
  return pattern.cols % pattern.block_cols != 0;
}

extern const sparse::Variants kFewTokensVariants;
extern const sparse::Variants kPortableVariants;
extern const sparse::Variants kHopperVariants;

}  // namespace thinly::cuda::block
