#pragma once

#include <cuda.h>

#include "thinly/view.h"

namespace thinly::cuda {

/// Describes a row-major 16-bit matrix to the TMA, in boxes of `box_rows` rows of 128 bytes with
/// the 128-byte swizzle. Loads past its edges give zeros, and stores there are dropped.
CUtensorMap tensor_map(const MatrixView& matrix, int box_rows);

}  // namespace thinly::cuda
