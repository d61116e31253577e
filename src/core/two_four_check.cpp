#include "core/two_four_check.h"

namespace thinly::two_four {

void check_operands(const Context& context, const MatrixView& x, const Packed& w,
                    const VectorView& bias, const MatrixView& y) {
  check_matrix(context, "x", x);
  check_matrix(context, "y", y);
  check_shape("x", x, y.rows, w.cols);
  check_packed("w", w, y.cols, x.cols);
  check_dtype("x", x.dtype, w.dtype);
  check_dtype("y", y.dtype, w.dtype);
  check_per_feature(context, "the bias", bias, w.rows);
}

void check_operands(const Context& context, const fp8::Matrix& x, const fp8::Packed& w,
                    const VectorView& bias, const MatrixView& y) {
  check_fp8(context, y.dtype);
  check_matrix(context, "y", y);
  check_fp8_matrix("x", x, y.rows, w.cols);
  check_fp8_packed("w", w, y.cols, x.cols);
  check_per_feature(context, "the bias", bias, w.rows);
}

void check_fp8(const Context& context, DType dtype) {
  if (const char* reason = fp8::unsupported_reason(target_of(context.device), dtype)) {
    reject(reason);
  }
}

void check_fp8_matrix(const char* name, const fp8::Matrix& matrix, int64_t rows, int64_t cols) {
  check_shape(name, {.rows = matrix.rows, .cols = matrix.cols}, rows, cols);
  require(cols >= 0 && cols <= kMaxExtent, name, " has ", cols, " columns");
  require(rows == 0 || cols == 0 || (matrix.data != nullptr && matrix.scale != nullptr), name,
          " lacks its data or its scale");
  require(is_aligned(matrix.data, kBufferAlignment), name, " must be aligned to ", kBufferAlignment,
          " bytes");
}

void check_fp8_packed(const char* name, const fp8::Packed& packed, int64_t rows, int64_t cols) {
  check_packed(name, packed, rows, cols);
  require(rows == 0 || cols == 0 || packed.scale != nullptr, name, " lacks its scale");
}

}  // namespace thinly::two_four
