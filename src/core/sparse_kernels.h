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

struct Kernels {
  /// The CPU's, which counts a bitmask's rows on each call. A GPU is given them.
  void (*count_rows)(const Context&, const Pattern&, int64_t* row_offsets);
  void (*linear)(const Context&, const LinearCall&);
  void (*sampled)(const Context&, const SampledCall&);
  void (*expand)(const Context&, const Pattern&, const VectorView&, const MutableMatrixView&);
  void (*gather)(const Context&, const Pattern&, const MatrixView&, const MutableVectorView&);
};

}  // namespace thinly::sparse
