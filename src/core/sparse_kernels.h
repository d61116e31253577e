// What a back end provides for fixed patterns.
#pragma once

#include "thinly/sparse.h"

namespace thinly::sparse {

// A kBitmask pattern reaches a kernel with `row_offsets` filled in.

struct LinearCall {
  Plan plan;
  MatrixView x;
  Pattern pattern;
  VectorView values;
  VectorView bias;
  MutableMatrixView y;
  Workspace workspace;
};

struct SampledCall {
  Plan plan;
  Pattern pattern;
  MatrixView lhs;
  MatrixView rhs;
  MutableVectorView values;
  Workspace workspace;
};

/// A back end for which `plan` always expands leaves these null.
struct Kernels {
  /// Writes where each row of a bitmask starts among the kept entries, and then their number.
  void (*count_rows)(const Context&, const Pattern&, int64_t* row_offsets);
  void (*linear)(const Context&, const LinearCall&);
  void (*sampled)(const Context&, const SampledCall&);
  void (*expand)(const Context&, const Pattern&, const VectorView&, const MutableMatrixView&);
  void (*gather)(const Context&, const Pattern&, const MatrixView&, const MutableVectorView&);
};

inline constexpr Kernels kNoKernels = {};

}  // namespace thinly::sparse
