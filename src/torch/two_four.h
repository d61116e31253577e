// The 2:4 steps that the operators are made of.
#pragma once

#include "thinly/two_four.h"
#include "torch/tensors.h"

namespace thinly::adapter {

two_four::Algorithm algorithm_from(int64_t number);

Tensor empty_bitmask(const Call& call, const MatrixView& matrix);

/// The bytes of a bitmask that has been checked to fit `matrix`.
uint8_t* bitmask_of(const Call& call, const Tensor& bitmask, const MatrixView& matrix);

/// A product's result of (tokens, out_features). With `transpose`, its owner is the other way
/// round.
Matrix empty_result(const Call& call, int64_t tokens, int64_t out_features, DType dtype,
                    bool transpose);

/// One of `sparse_plans`, for tests and tuners.
two_four::Plan chosen_plan(const Call& call, const two_four::Problem& problem, int64_t choice);

/// A packed matrix as two tensors.
struct PackedTensors {
  Tensor values;
  Tensor metadata;

  /// Room for a matrix of the shape of `like`.
  static PackedTensors empty(const Call& call, const MatrixView& like, DType dtype);

  two_four::MutablePacked view(const Call& call, int64_t rows, int64_t cols) const;
};

/// A packed matrix in one buffer: its values, then its metadata.
int64_t packed_bytes(int64_t rows, int64_t cols, DType dtype);
two_four::MutablePacked packed_in(void* buffer, int64_t rows, int64_t cols, DType dtype);

}  // namespace thinly::adapter
