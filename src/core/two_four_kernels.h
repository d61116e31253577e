// What a back end provides for 2:4 sparsity.
#pragma once

#include "thinly/two_four.h"

namespace thinly::two_four {

/// One pass over `matrix`, under `given` if that is set and else under a new mask.
struct TileCall {
  MatrixView matrix;
  Algorithm algorithm;
  const uint8_t* given;
  DType dtype;  ///< Of the outputs.
  Outputs outputs;
};

struct LinearCall {
  Plan plan;
  MatrixView x;
  Packed w;
  VectorView bias;
  MutableMatrixView y;
  Workspace workspace;
};

struct Kernels {
  void (*tile)(const Context&, const TileCall&);
  void (*unpack)(const Context&, const Packed&, const MutableMatrixView&);
  void (*linear)(const Context&, const LinearCall&);
};

}  // namespace thinly::two_four
