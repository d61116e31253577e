#include "torch/pattern.h"

#include "core/sparse_pattern.h"
#include "formats/sparse_layout.h"

namespace thinly::adapter {

using sparse::Format;
using sparse::Pattern;
using torch::headeronly::ScalarType;

Pattern sized(const Shape& sizes) {
  require(sizes.size() == 7 && sizes[3] > 0 && sizes[4] > 0, "malformed sizes of a pattern");
  const auto format = static_cast<Format>(sizes[0]);
  return {.format = format,
          .rows = sizes[1],
          .cols = sizes[2],
          .kept = sizes[5] / (sizes[3] * sizes[4]),
          .slots = sizes[5],
          .block_rows = sizes[3],
          .block_cols = sizes[4],
          .column_major_blocks = sizes[6] != 0 && format == Format::kBlock,
          .flipped = sizes[6] != 0 && format == Format::kTwoFour};
}

Pattern pattern_of(const Tensor& first, const Optional& columns, const Optional& sources,
                   const Shape& sizes) {
  Pattern pattern = sized(sizes);
  if (pattern.has_bitmask()) {
    pattern.bitmask = array_of<uint8_t>("bitmask", first, ScalarType::Byte,
                                        stored(pattern).rows * ceil_div(stored(pattern).cols, 8));
    if (columns) pattern.gaps = buffer_of("the gaps", *columns, sparse::gaps_bytes(pattern));
    if (sources) {
      pattern.row_offsets =
          array_of<int64_t>("row_offsets", *sources, ScalarType::Long, pattern.rows + 1);
    }
    return pattern;
  }
  if (!columns) reject("the pattern lacks its columns");
  pattern.kept = columns->numel();
  pattern.row_offsets =
      array_of<int64_t>("row_offsets", first, ScalarType::Long, index_rows(pattern) + 1);
  pattern.column_indices =
      array_of<int32_t>("column_indices", *columns, ScalarType::Int, pattern.kept);
  if (sources) {
    // An empty tensor has no address, but null would mean that there are no sources.
    static constexpr int32_t kUnread = 0;
    const auto* places = array_of<int32_t>("sources", *sources, ScalarType::Int, pattern.kept);
    pattern.sources = pattern.kept == 0 ? &kUnread : places;
  }
  return pattern;
}

}  // namespace thinly::adapter
