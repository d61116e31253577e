// What a back end provides. The public functions validate their arguments once and then call
// through this table, never with an empty result unless column sums must still be written.
#pragma once

#include "thinly/hidden.h"
#include "thinly/sparse.h"

namespace thinly {

namespace sparse {

// A kBitmask pattern reaches a kernel with `row_offsets` filled in. An absent bias has no size.

struct LinearCall {
  Plan plan;
  MatrixView x;
  Pattern pattern;
  VectorView values;
  VectorView bias;
  MutableMatrixView y;
  Workspace workspace;
  Encoding encoding;
  const float* x_scale;
  const float* scales;
  const fused::Epilogue* epilogue;
  Groups groups = {};
  bool x_each_row = false;
  bool w_each_row = false;
};

struct SampledCall {
  Plan plan;
  Pattern pattern;
  MatrixView lhs;
  MatrixView rhs;
  MutableVectorView values;
  Workspace workspace;
};

/// `expand` or `gather`. The direction decides which of `values` and `dense` is written.
struct ConvertCall {
  Pattern pattern;
  MutableVectorView values;
  MutableMatrixView dense;
  bool expands;
};

}  // namespace sparse

namespace two_four {

/// One pass over `matrix`, under `given` if that is set and else under a new mask.
struct TileCall {
  MatrixView matrix;
  Algorithm algorithm;
  const uint8_t* given;
  DType dtype;  ///< Of the outputs.
  Outputs outputs;
};

struct StackCall {
  Stack stack;
  Algorithm algorithm;
  DType dtype;
  Stored matrices;
  Stored transposes;
};

struct DecayCall {
  MatrixView matrix;
  Algorithm algorithm;
  double rate;
  const float* scale;
  MutableMatrixView grad;
};

struct SampleCall {
  MatrixView grad;
  mvue::Draw draw;
  MutablePacked packed_t;
  MutableVectorView sums;
  Workspace workspace;
};

}  // namespace two_four

namespace fp8 {

struct TileCall {
  MatrixView matrix;
  two_four::Algorithm algorithm;
  const uint8_t* given;
  Maxima maxima;
  TileOutputs outputs;
  Workspace workspace;
};

}  // namespace fp8

namespace hidden {
struct PassCall;
}

namespace routing {
struct SortCall;
struct PassCall;
}  // namespace routing

struct Kernels {
  void (*linear)(const Context&, const sparse::LinearCall&);
  void (*sampled)(const Context&, const sparse::SampledCall&);
  void (*convert)(const Context&, const sparse::ConvertCall&);
  void (*column_sums)(const Context&, const MatrixView&, const MutableVectorView&, Workspace);

  void (*tile)(const Context&, const two_four::TileCall&);
  void (*tile_stack)(const Context&, const two_four::StackCall&);
  void (*add_pruned)(const Context&, const two_four::DecayCall&);
  void (*unpack)(const Context&, const two_four::Packed&, const MutableMatrixView&);
  void (*sample)(const Context&, const two_four::SampleCall&);

  void (*find_maxima)(const Context&, const VectorView&, float*);
  void (*guess_maxima)(const Context&, const VectorView&, float*);
  void (*quantise)(const Context&, const MatrixView&, fp8::Maxima, const fp8::Outputs&, Workspace);
  void (*tile_in_fp8)(const Context&, const fp8::TileCall&);
  void (*quantise_packed)(const Context&, const two_four::Packed&, const float*,
                          const fp8::Packed&);

  /// It may have no elements, since the maxima must still be written.
  void (*hidden_pass)(const Context&, const hidden::PassCall&);
  void (*sample_packed)(const Context&, const two_four::Packed&, const hidden::Sample&, Workspace);

  /// It may have no pairs, since the ends must still be written.
  void (*sort_pairs)(const Context&, const routing::SortCall&);
  void (*routing_pass)(const Context&, const routing::PassCall&);

  // The CPU's alone. A row that is not finite gets a scale of NaN.
  void (*quantise_rows)(const Context&, const sparse::Pattern&, const VectorView&, void*,
                        float*) = nullptr;
  void (*count_rows)(const Context&, const sparse::Pattern&, int64_t* row_offsets) = nullptr;
};

const Kernels& kernels_of(Device device);

}  // namespace thinly
