#pragma once

#include <cuda.h>

#include "cuda/dense/byte_rows.h"
#include "thinly/view.h"

namespace thinly::cuda {

/// Describes a row-major 16-bit matrix to the TMA, in boxes of 16, 32 or 64 columns that are
/// swizzled over their width. Loads past its edges give zeros, and stores there are dropped.
CUtensorMap tensor_map(const MatrixView& matrix, int box_rows, int box_cols = 64);

/// The same for stores of only the first rows of a box of 64 columns. The TMA cuts a box only at an
/// edge, so this map is of windows: window i holds the `box_rows` rows before row i. A box that
/// starts n rows from a window's end stores n rows.
CUtensorMap cut_tensor_map(const MatrixView& matrix, int box_rows);

/// Describes a row-major matrix of 16 or 32 bits, in boxes that are not swizzled.
CUtensorMap plain_tensor_map(const MatrixView& matrix, int box_rows, int box_cols);

/// Describes rows that lie `pitch` bytes apart, a multiple of 16. Boxes of 64 or 128 bytes are
/// swizzled.
CUtensorMap byte_tensor_map(const ByteRows& rows, int64_t pitch, int box_rows, int box_bytes);

}  // namespace thinly::cuda
