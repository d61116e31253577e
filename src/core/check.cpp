#include "core/check.h"

namespace thinly {

bool is_aligned(const void* pointer, int64_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % static_cast<uintptr_t>(bytes) == 0;
}

void check_sides(const char* name, int64_t rows, int64_t cols) {
  require(rows >= 0 && cols >= 0 && rows <= kMaxExtent && cols <= kMaxExtent, name, " is ", rows,
          " x ", cols, ", but each side must be between 0 and ", kMaxExtent);
}

void check_arithmetic(const char* name, DType dtype) {
  require(dtype >= DType::kFloat16 && dtype <= DType::kFloat64, name,
          " must be float16, bfloat16, float32 or float64");
}

void check_matrix(const Context& context, const char* name, const MatrixView& matrix) {
  check_sides(name, matrix.rows, matrix.cols);
  check_arithmetic(name, matrix.dtype);
  require(matrix.row_stride >= 0 && matrix.col_stride >= 0, name, " has a negative stride");
  require(matrix.empty() || matrix.data != nullptr, name, " has no data");
  require(is_aligned(matrix.data, size_of(matrix.dtype)), name, " is not aligned to its elements");
  require(context.device == Device::kCpu || matrix.dtype != DType::kFloat64, name,
          " is float64, which runs only on the CPU: use float32, bfloat16 or float16");
}

void check_per_feature(const Context& context, const char* name, const VectorView& vector,
                       int64_t features) {
  if (vector.data == nullptr) return;
  require(vector.size == features, name, " has ", vector.size, " elements, but there are ",
          features, " features");
  check_matrix(context, name, MatrixView::row_major(vector.data, vector.dtype, 1, vector.size));
}

void check_shape(const char* name, const MatrixView& matrix, int64_t rows, int64_t cols) {
  require(matrix.rows == rows && matrix.cols == cols, name, " is ", matrix.rows, " x ", matrix.cols,
          ", but must be ", rows, " x ", cols);
}

void check_dtype(const char* name, DType actual, DType expected) {
  require(actual == expected, name, " is ", name_of(actual), ", but must be ", name_of(expected));
}

void check_workspace(Workspace workspace, int64_t needed) {
  require(std::ssize(workspace) >= needed, "the workspace has ", workspace.size(),
          " bytes, but this call needs ", needed);
  require(is_aligned(workspace.data(), kBufferAlignment), "the workspace must be aligned to ",
          kBufferAlignment, " bytes");
}

void check_packed(const char* name, const sparse::Weight& packed, int64_t rows, int64_t cols) {
  const sparse::Pattern& pattern = packed.pattern;
  const VectorView& values = packed.values;
  check_shape(name, {.rows = pattern.rows, .cols = pattern.cols}, rows, cols);
  if (rows == 0 || cols == 0) return;
  require(values.data != nullptr && pattern.metadata != nullptr, name,
          " lacks its values or its metadata");
  require(values.dtype != DType::kFloat8 || packed.scales != nullptr, name, " lacks its scale");
  require(
      is_aligned(values.data, kBufferAlignment) && is_aligned(pattern.metadata, kBufferAlignment),
      name, " must be aligned to ", kBufferAlignment, " bytes");
}

void check_fp8_matrix(const char* name, const sparse::Input& x, int64_t rows, int64_t cols) {
  check_dtype(name, x.matrix.dtype, DType::kFloat8);
  check_shape(name, x.matrix, rows, cols);
  require(x.matrix.empty() || (x.matrix.data != nullptr && x.scale != nullptr), name,
          " lacks its data or its scale");
  require(is_aligned(x.matrix.data, kBufferAlignment), name, " must be aligned to ",
          kBufferAlignment, " bytes");
}

}  // namespace thinly
