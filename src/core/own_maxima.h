// Which matrices need no pass for their FP8 maxima.
#pragma once

#include "core/check.h"
#include "thinly/context.h"
#include "thinly/view.h"

namespace thinly::fp8 {

/// Whether `quantise` and `tile` take null for this matrix's maxima. A GPU's blocks then each read
/// all of it, which for a small one takes about as long as the host needs to launch another kernel.
inline bool finds_own_maxima(const Target& target, const MatrixView& matrix) {
  // A block reads about 100 kB a microsecond from L2.
  constexpr int64_t kMostBytes = 512 << 10;
  const MatrixView view = matrix.col_stride == 1 ? matrix : matrix.t();
  const int64_t size = size_of(view.dtype);
  const int64_t count = view.rows * view.cols;
  return !target.is_cpu() && count <= kMostBytes / size && count * size % 16 == 0 &&
         view.col_stride == 1 && view.row_stride == view.cols && is_aligned(view.data, 16);
}

}  // namespace thinly::fp8
