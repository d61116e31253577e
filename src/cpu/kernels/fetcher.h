// Bringing a matrix into L2 a little at a time, while a kernel computes on other data. Packing an
// operand or storing a result would otherwise wait for memory, with nothing else to do.
#pragma once

#include "cpu/kernels/vector.h"

namespace thinly::cpu::THINLY_ISA {

class Fetcher {
 public:
  /// Fetches nothing.
  Fetcher() = default;

  /// Fetches all of the matrix over this many calls of `step`, unless it has gaps within its runs.
  Fetcher(const MatrixView& any, int64_t steps) {
    const MatrixView matrix = any.col_stride == 1 ? any : any.t();
    if (matrix.rows <= 0 || matrix.cols <= 0 || matrix.col_stride != 1) return;
    run_ = static_cast<const char*>(matrix.data);
    run_bytes_ = matrix.cols * size_of(matrix.dtype);
    stride_ = matrix.row_stride * size_of(matrix.dtype);
    runs_ = matrix.rows;
    each_ = ceil_div(runs_ * ceil_div(run_bytes_, kLineBytes), larger(steps, 1));
  }

  THINLY_INLINE void step() {
    if (runs_ == 0) return;
    for (int64_t i = 0; i < each_; ++i) {
      __builtin_prefetch(run_ + offset_, 0, 2);
      offset_ += kLineBytes;
      if (offset_ < run_bytes_) continue;
      if (--runs_ == 0) return;
      offset_ = 0;
      run_ += stride_;
    }
  }

 private:
  static constexpr int64_t kLineBytes = 64;

  const char* run_ = nullptr;
  int64_t run_bytes_ = 0;
  int64_t stride_ = 0;
  int64_t runs_ = 0;
  int64_t each_ = 0;
  int64_t offset_ = 0;
};

}  // namespace thinly::cpu::THINLY_ISA
