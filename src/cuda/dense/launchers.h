// The CUDA kernels for dense matrices.
#pragma once

#include "core/kernels.h"
#include "cuda/dense/byte_rows.h"
#include "plan/column_sums.h"

namespace thinly::cuda {

void column_sums(const Context& context, const MatrixView& matrix, const MutableVectorView& sums,
                 Workspace workspace);

/// Does nothing if `sums` is absent.
void finish_sums(const Context& context, const PartialSums& partial, const MutableVectorView& sums,
                 Workspace workspace);

/// Copies a matrix between any two layouts.
void copy(const Context& context, const MatrixView& from, const MutableMatrixView& to);

/// The rows that a grouped product reads: whole tiles from the start of each group that has tokens.
struct BusyRows {
  sparse::Groups groups;
  int tokens = 0;
  int tile_rows = 1;
};

/// Copies each row into the start of `bytes`, a multiple of 16, and fills the rest with zeros.
/// With groups, it may leave out the rows that are not `busy`.
void pad_rows(const Context& context, const ByteRows& from, std::byte* to, int64_t bytes,
              const BusyRows& busy = {});

/// Sets every row of a matrix to `row`, or to zero if that is absent.
void fill_rows(const Context& context, const VectorView& row, const MutableMatrixView& matrix);

/// Sets every element to zero.
void clear(const Context& context, const MutableVectorView& values);

}  // namespace thinly::cuda
