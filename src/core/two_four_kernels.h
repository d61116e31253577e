// What a back end provides for 2:4 sparsity.
#pragma once

#include "thinly/fused.h"

namespace thinly::fp8 {

struct Kernels {
  void (*find_maxima)(const Context&, const VectorView&, float*);
  void (*quantise)(const Context&, const MatrixView&, const float*, const Outputs&, Workspace);
  void (*quantise_packed)(const Context&, const two_four::Packed&, const float*, const Packed&);
  void (*linear)(const Context&, const two_four::Plan&, const Matrix&, const Packed&,
                 const VectorView&, const MutableMatrixView&, Workspace);
  void (*fused_linear)(const Context&, const Matrix&, const Packed&, const VectorView&,
                       const fused::Epilogue&, Workspace);
};

}  // namespace thinly::fp8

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

struct SampleCall {
  MatrixView grad;
  mvue::Draw draw;
  MutablePacked packed_t;
  MutableVectorView sums;
  Workspace workspace;
};

/// Calls that give column sums may have no tokens, since the sums must still be written.
struct Kernels {
  void (*tile)(const Context&, const TileCall&);
  void (*unpack)(const Context&, const Packed&, const MutableMatrixView&);
  void (*linear)(const Context&, const LinearCall&);
  void (*sample)(const Context&, const SampleCall&);
  void (*fused_linear)(const Context&, const LinearCall&, const fused::Epilogue&);
  const fp8::Kernels* fp8 = nullptr;
};

}  // namespace thinly::two_four
