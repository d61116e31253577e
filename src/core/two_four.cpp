// Validation and dispatch of the 2:4 operations.
#include "thinly/two_four.h"

#include <optional>

#include "core/check.h"
#include "core/kernels.h"
#include "formats/two_four_layout.h"
#include "formats/two_four_mask.h"

namespace thinly::two_four {
namespace {

void check_conversion(DType from, DType to) {
  require(to == from || (size_of(to) == 2 && from != DType::kFloat64), "a ", name_of(from),
          " matrix cannot be packed as ", name_of(to));
}

/// Returns the dtype that the outputs share.
DType check_outputs(const Context& context, const MatrixView& matrix, const Outputs& outputs) {
  std::optional<DType> shared;
  const auto share = [&](const char* name, DType dtype) {
    check_dtype(name, dtype, shared.value_or(dtype));
    shared = dtype;
  };
  if (outputs.packed.values != nullptr) {
    check_packed("the packed matrix", outputs.packed, matrix.rows, matrix.cols);
    share("the packed matrix", outputs.packed.dtype);
  }
  if (outputs.packed_t.values != nullptr) {
    check_packed("the packed transpose", outputs.packed_t, matrix.cols, matrix.rows);
    share("the packed transpose", outputs.packed_t.dtype);
  }
  if (outputs.dense.data != nullptr) {
    check_matrix(context, "the masked matrix", outputs.dense);
    check_shape("the masked matrix", outputs.dense, matrix.rows, matrix.cols);
    share("the masked matrix", outputs.dense.dtype);
  }
  const DType dtype = shared.value_or(matrix.dtype);
  check_conversion(matrix.dtype, dtype);
  return dtype;
}

void check_algorithm(Algorithm algorithm) {
  require(algorithm >= Algorithm::kMagnitude && algorithm <= Algorithm::kRows, "unknown algorithm ",
          static_cast<int>(algorithm));
}

void pass_over(const Context& context, const MatrixView& matrix, Algorithm algorithm,
               const uint8_t* given, const Outputs& outputs) {
  check_matrix(context, "the matrix", matrix);
  require(is_aligned(given, sizeof(BlockMask)) && is_aligned(outputs.tile_mask, sizeof(BlockMask)),
          "a tile mask must be aligned to 8 bytes");
  const DType dtype = check_outputs(context, matrix, outputs);
  if (matrix.empty()) return;
  kernels_of(context.device).tile(context, {matrix, algorithm, given, dtype, outputs});
}

}  // namespace

int64_t tile_mask_bytes(int64_t rows, int64_t cols) {
  return ceil_div(rows, kBlock) * ceil_div(cols, kBlock) * int64_t{sizeof(BlockMask)};
}

int64_t values_bytes(int64_t rows, int64_t cols, DType dtype) {
  return Layout::of(rows, cols).records() * kRecordValues * size_of(dtype);
}

int64_t metadata_bytes(int64_t rows, int64_t cols) {
  return Layout::of(rows, cols).records() * kRecordMetadataBytes;
}

void tile(const Context& context, const MatrixView& matrix, Algorithm algorithm,
          const Outputs& outputs) {
  check_algorithm(algorithm);
  require(algorithm != Algorithm::kRows || outputs.packed_t.values == nullptr,
          "a mask on rows alone has no packed transpose");
  pass_over(context, matrix, algorithm, nullptr, outputs);
}

void apply(const Context& context, const MatrixView& matrix, const uint8_t* tile_mask,
           const Outputs& outputs) {
  require(matrix.empty() || tile_mask != nullptr, "the tile mask has no data");
  pass_over(context, matrix, Algorithm::kMagnitude, tile_mask, outputs);
}

void tile_stack(const Context& context, const Stack& stack, Algorithm algorithm, DType dtype,
                const Stored& matrices, const Stored& transposes) {
  check_algorithm(algorithm);
  require(algorithm != Algorithm::kRows || transposes.values == nullptr,
          "a mask on rows alone has no 2:4 transpose");
  check_sides("the stack", stack.count, 1);
  require(stack.stride >= 0, "the stack has a negative stride");
  if (stack.count == 0) return;
  check_matrix(context, "the stack's first matrix", stack.first);
  check_arithmetic("the stack's values", dtype);
  check_conversion(stack.first.dtype, dtype);
  if (stack.first.empty()) return;
  const auto check_room = [&](const Stored& room) {
    const bool on_cpu = context.device == Device::kCpu;
    require(room.values != nullptr && room.bitmask != nullptr &&
                is_aligned(room.values, on_cpu ? size_of(dtype) : 16) &&
                (on_cpu || is_aligned(room.bitmask, 16)),
            "the stack's values or bitmask are missing, or not aligned");
  };
  check_room(matrices);
  if (transposes.values != nullptr) check_room(transposes);
  kernels_of(context.device).tile_stack(context, {stack, algorithm, dtype, matrices, transposes});
}

void add_pruned(const Context& context, const MatrixView& matrix, Algorithm algorithm, double rate,
                const float* scale, const MutableMatrixView& grad) {
  check_algorithm(algorithm);
  check_matrix(context, "the matrix", matrix);
  check_matrix(context, "the gradient", grad);
  check_shape("the gradient", grad, matrix.rows, matrix.cols);
  check_dtype("the gradient", grad.dtype, matrix.dtype);
  if (matrix.empty()) return;
  kernels_of(context.device).add_pruned(context, {matrix, algorithm, rate, scale, grad});
}

void unpack(const Context& context, const Packed& packed, const MutableMatrixView& dense) {
  check_matrix(context, "the dense matrix", dense);
  check_packed("the packed matrix", packed, dense.rows, dense.cols);
  check_dtype("the dense matrix", dense.dtype, packed.dtype);
  if (dense.empty()) return;
  kernels_of(context.device).unpack(context, packed, dense);
}

}  // namespace thinly::two_four
