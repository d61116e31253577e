// Argument checks that the 2:4 families of operations share.
#pragma once

#include "core/check.h"
#include "thinly/fp8.h"

namespace thinly::two_four {

/// For both `two_four::Packed` and `fp8::Packed`.
template <class AnyPacked>
void check_packed(const char* name, const AnyPacked& packed, int64_t rows, int64_t cols) {
  require(packed.rows == rows && packed.cols == cols, name, " is ", packed.rows, " x ", packed.cols,
          ", but must be ", rows, " x ", cols);
  require(rows == 0 || cols == 0 || (packed.values != nullptr && packed.metadata != nullptr), name,
          " lacks its values or its metadata");
  require(
      is_aligned(packed.values, kBufferAlignment) && is_aligned(packed.metadata, kBufferAlignment),
      name, " must be aligned to ", kBufferAlignment, " bytes");
}

/// x, w and the bias of a product whose result is `y`.
void check_operands(const Context& context, const MatrixView& x, const Packed& w,
                    const VectorView& bias, const MatrixView& y);
void check_operands(const Context& context, const fp8::Matrix& x, const fp8::Packed& w,
                    const VectorView& bias, const MatrixView& y);

void check_fp8(const Context& context, DType dtype);
void check_fp8_matrix(const char* name, const fp8::Matrix& matrix, int64_t rows, int64_t cols);
void check_fp8_packed(const char* name, const fp8::Packed& packed, int64_t rows, int64_t cols);

}  // namespace thinly::two_four
