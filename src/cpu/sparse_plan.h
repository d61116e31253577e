// How the CPU's products on fixed patterns divide their tokens and their workspace.
#pragma once

#include "cpu/panel_plan.h"
#include "formats/sparse_layout.h"

namespace thinly::cpu {

inline constexpr int kFewTokens = 8;

/// The sampled product on blocks holds its operands in strips of this many features.
inline constexpr int kStripFeatures = sparse::kSmallestBlockSide;

/// The fixed 2:4 product applies each record that it lays out to this many panels.
inline constexpr int kRecordPanels = 4;

/// Tokens are packed and multiplied in rounds, so that the workspace stays in the caches.
struct Rounds {
  int line_vectors;       ///< 1 or kLineVectors.
  int64_t tokens;         ///< In a round: whole panels.
  int64_t feature_bytes;  ///< Of one feature's tokens in a round.

  /// As many tokens as fit in half of a usual L2, but at least `least_panels`.
  THINLY_INLINE static constexpr Rounds of(Backend backend, DType dtype, int64_t tokens,
                                           int64_t features, int64_t least_panels = 2) {
    constexpr int64_t kBytes = int64_t{512} << 10;
    const int64_t wide = wide_bytes(dtype);
    const int64_t lanes = vector_bytes(backend) / wide;
    const int vectors = tokens <= 2 * lanes ? 1 : kLineVectors;
    const int64_t least = least_panels * vectors * lanes;
    const int64_t fitting = kBytes / (wide * (features + 1)) / least * least;
    const int64_t each = round_up(smaller(tokens, fitting > 0 ? fitting : least), vectors * lanes);
    return {vectors, each, each * wide};
  }

  /// Room for one round of an operand.
  THINLY_INLINE constexpr int64_t bytes(int64_t features) const {
    return round_up(round_up(features, kStripFeatures) * feature_bytes, kBufferAlignment);
  }
};

/// How many columns a CSR product takes at a time, so that their lines stay in a cache. Each step
/// visits every row, which pays only if it finds several entries there.
THINLY_INLINE constexpr int64_t step_cols(const sparse::Pattern& pattern, int64_t line_bytes) {
  constexpr int64_t kL1Bytes = int64_t{32} << 10;
  constexpr int64_t kL2Bytes = int64_t{384} << 10;
  constexpr int64_t kLeastEntries = 10;
  const int64_t row_entries = pattern.kept / (pattern.rows + 1);
  if (row_entries * (kL1Bytes / line_bytes) >= kLeastEntries * pattern.cols) {
    return kL1Bytes / line_bytes;
  }
  const int64_t steps = smaller(pattern.cols * line_bytes / kL2Bytes, row_entries / kLeastEntries);
  return steps > 1 ? ceil_div(pattern.cols, steps) : pattern.cols;
}

/// Room for values in the type of their sums and in the order of a pattern's entries. `reordered`
/// says that the pattern has sources. Blocks are never reordered.
THINLY_INLINE constexpr int64_t wide_values_bytes(const sparse::Pattern& pattern, DType dtype,
                                                  bool reordered) {
  const bool blocks = pattern.format == sparse::Format::kBlock;
  if (size_of(dtype) > 2 && (blocks || !reordered)) return 0;
  return round_up((blocks ? pattern.slots : pattern.kept) * wide_bytes(dtype), kBufferAlignment);
}

/// Room for a few tokens, widened and padded to whole words of a bitmask.
THINLY_INLINE constexpr int64_t few_tokens_bytes(DType dtype, int64_t tokens, int64_t features) {
  return tokens * round_up(features, sparse::kWordCols) * wide_bytes(dtype);
}

}  // namespace thinly::cpu
