// The 2:4 steps that the operators are made of.
#pragma once

#include "thinly/two_four.h"
#include "torch/tensors.h"

namespace thinly::adapter {

two_four::Algorithm algorithm_from(int64_t number);

Tensor empty_bitmask(const Call& call, const MatrixView& matrix);

/// The bytes of a bitmask that has been checked to fit `matrix`.
uint8_t* bitmask_of(const Call& call, const Tensor& bitmask, const MatrixView& matrix);

/// A packed matrix in one buffer: its values, then its metadata.
int64_t packed_bytes(int64_t rows, int64_t cols, DType dtype);
two_four::MutablePacked packed_in(void* buffer, int64_t rows, int64_t cols, DType dtype);

}  // namespace thinly::adapter
