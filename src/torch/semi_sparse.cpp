#include "torch/semi_sparse.h"

#include "torch/dense.h"

namespace thinly::adapter {
namespace {

bool expands(const Call& call, DType dtype) {
  return two_four::expansion_reason(call.target(), dtype) != nullptr;
}

int64_t saved_bytes(const MatrixView& weight, DType dtype, bool with_transpose) {
  return two_four::bitmask_bytes(weight.rows, weight.cols) +
         (with_transpose ? packed_bytes(weight.cols, weight.rows, dtype) : 0);
}

/// Room for the masked matrix in the form that its product reads.
std::pair<Tensor, two_four::Outputs> allocate_masked(const Call& call, const MatrixView& matrix,
                                                     DType dtype) {
  if (expands(call, dtype)) {
    const Tensor memory = call.empty_like(matrix, dtype);
    return {memory, {.dense = matrix_of(memory)}};
  }
  const Tensor memory = call.empty_bytes({packed_bytes(matrix.rows, matrix.cols, dtype)});
  return {memory, {.packed = packed_in(memory.data_ptr(), matrix.rows, matrix.cols, dtype)}};
}

}  // namespace

SavedMask SavedMask::allocate(const Call& call, const MatrixView& weight, DType dtype,
                              bool with_transpose) {
  return of(call, call.empty_bytes({saved_bytes(weight, dtype, with_transpose)}), weight, dtype);
}

SavedMask SavedMask::of(const Call& call, const Tensor& bytes, const MatrixView& weight,
                        DType dtype) {
  call.check_device("the saved mask", bytes);
  const int64_t offset = bytes.numel() - saved_bytes(weight, dtype, false);
  const bool with_transpose = offset > 0;
  auto* start = static_cast<uint8_t*>(
      buffer_of("the saved mask", bytes, saved_bytes(weight, dtype, with_transpose)));
  if (!with_transpose) return {bytes, start, {}};
  return {bytes, start + offset, packed_in(start, weight.cols, weight.rows, dtype)};
}

std::pair<MaskedWeight, SavedMask> MaskedWeight::choose(const Call& call, const MatrixView& weight,
                                                        DType dtype, two_four::Algorithm algorithm,
                                                        bool keep_transpose) {
  SavedMask saved =
      SavedMask::allocate(call, weight, dtype, keep_transpose && !expands(call, dtype));
  auto [memory, outputs] = allocate_masked(call, weight, dtype);
  outputs.bitmask = saved.bitmask;
  outputs.packed_t = saved.packed_t;
  two_four::tile(call.context(), weight, algorithm, outputs);
  return {{std::move(memory), outputs}, saved};
}

MaskedWeight MaskedWeight::transpose(const Call& call, const MatrixView& weight, DType dtype,
                                     const Tensor& saved_bytes) {
  const SavedMask saved = SavedMask::of(call, saved_bytes, weight, dtype);
  if (saved.packed_t.values != nullptr) return {saved.bytes, {.packed = saved.packed_t}};
  const auto [memory, outputs] = allocate_masked(call, weight.t(), dtype);
  two_four::apply(call.context(), weight, saved.bitmask,
                  {.packed_t = outputs.packed, .dense = outputs.dense.t()});
  return {memory, outputs};
}

void MaskedWeight::multiply(Call& call, const Matrix& x, const std::optional<Tensor>& bias,
                            const Matrix& y) const {
  const two_four::Plan plan = two_four::plan(call.target(), two_four::Problem::of(x.view, y.view));
  if (plan.kernel == two_four::Kernel::kExpand) {
    linear_dense(call, x, {memory_, expanded_}, bias, y);
  } else {
    two_four::linear(call.context(), plan, x.view, packed_, vector_of(bias), y.view,
                     call.workspace(plan.workspace_bytes));
  }
}

}  // namespace thinly::adapter
