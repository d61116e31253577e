// All of a small 2:4 layer's gradients in one launch. Apart they take three to five, and launching
// costs more than such products do.
#pragma once

#include "thinly/context.h"
#include "thinly/view.h"

namespace thinly::two_four {

/// Every array is contiguous and on a 16-byte boundary. A result with no data is not computed.
struct SmallGradients {
  /// A block of threads takes a square of one result, and goes through the depth in steps.
  static constexpr int kSide = 64;
  static constexpr int kStep = 128;

  MatrixView grad;  ///< (tokens, rows)
  int64_t cols;

  /// A fixed pattern's bitmask and values, or else a tile mask and the whole weight, which may be
  /// fp32. `of_weight` is laid out as `weight` is.
  bool is_fixed;
  const uint8_t* mask;
  VectorView weight;  ///< Read only for `of_x`.
  VectorView x;       ///< Read only for `of_weight`.

  MutableVectorView of_x;
  MutableVectorView of_weight;
  MutableVectorView of_bias;
};

/// Whether the kernel takes such a layer, and in less time than three launches.
bool is_small(const Target& target, DType dtype, int64_t tokens, int64_t rows, int64_t cols);

void small_gradients(const Context& context, const SmallGradients& call);

}  // namespace thinly::two_four
