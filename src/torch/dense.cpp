#include "torch/dense.h"

#include "core/check.h"
#include "core/small_gradients.h"
#include "thinly/dense.h"
#include "torch/blas.h"

namespace thinly::adapter {

void multiply_dense(const Call& call, const Matrix& a, const Matrix& b, const Matrix& result) {
  if (blas_takes(call, a.view, b.view, result.view)) {
    blas_multiply(a, b, result.view, false);
  } else if (result.view.dtype == a.view.dtype) {
    dispatch("aten::mm", "out", a.tensor(), b.tensor(), result.tensor());
  } else {
    const Tensor narrow = call.empty_like(result.view, a.view.dtype);
    dispatch("aten::mm", "out", a.tensor(), b.tensor(), narrow);
    dispatch("aten::copy_", "", result.tensor(), narrow, false);
  }
}

Optional bias_in(const Call& call, const Optional& bias, DType dtype) {
  if (!bias || dtype_of(*bias) == dtype) return bias;
  Tensor rounded = call.empty({bias->numel()}, dtype);
  dispatch("aten::copy_", "", rounded, *bias, false);
  return rounded;
}

void linear_dense(const Call& call, const Matrix& x, const Matrix& w, const Optional& bias,
                  const Matrix& y) {
  check_shape("x", x.view, y.view.rows, w.view.cols);
  // torch adds a bias inside its product, which pays where the result fills the card. No sum is
  // split there, unless an operand is misaligned.
  constexpr int64_t kFillsTheCard = int64_t{1} << 22;
  const bool whole_sums =
      y.view.rows * y.view.cols > kFillsTheCard && storage_of(x.view) != Storage::kOther &&
      storage_of(w.view) != Storage::kOther && storage_of(y.view) != Storage::kOther;
  if (!(bias && whole_sums) && blas_takes(call, x.view, w.view.t(), y.view)) {
    if (bias) {
      check_per_feature(call.context(), "the bias", vector_of(as_contiguous(bias)), y.view.cols);
      dispatch("aten::copy_", "", y.tensor(), *bias, false);
    }
    return blas_multiply(x, w.t(), y.view, bias.has_value());
  }
  dispatch("aten::linear", "out", x.tensor(), w.tensor(), bias_in(call, bias, x.view.dtype),
           y.tensor());
}

Tensor weight_gradient(const Call& call, const Matrix& grad, const Matrix& x,
                       const MatrixView& weight) {
  const Matrix result = Matrix::of(call.empty_like(weight, weight.dtype));
  if (result.view.col_stride == 1) {
    multiply_dense(call, grad.t(), x, result);
  } else {
    multiply_dense(call, x.t(), grad, result.t());
  }
  return result.owner;
}

Tensor bias_gradient(Call& call, const MatrixView& grad, DType dtype) {
  Tensor sums = call.empty({grad.cols}, dtype);
  const int64_t bytes = dense::column_sums_workspace(call.target(), grad.rows, grad.cols);
  dense::column_sums(call.context(), grad, vector_of(sums), call.workspace(bytes));
  return sums;
}

std::array<Optional, 3> small_gradients(const Call& call, const Tensor& grad, SmallLayer layer) {
  const Matrix matrix = Matrix::of(for_vectors(grad));
  const int64_t rows = matrix.view.cols;
  std::array<Optional, 3> found;
  if (layer.weight) {
    layer.weight = for_vectors(*layer.weight);
    found[0] = call.empty(shape_with_last(grad, layer.cols), matrix.view.dtype);
  }
  if (layer.x) {
    layer.x = for_vectors(*layer.x);
    found[1] = call.empty({rows, layer.cols / (layer.is_fixed ? 2 : 1)}, layer.weight_dtype);
  }
  if (layer.bias) found[2] = call.empty({rows}, *layer.bias);
  two_four::small_gradients(
      call.context(), {matrix.view, layer.cols, layer.is_fixed, layer.mask, flat(layer.weight),
                       flat(layer.x), flat(found[0]), flat(found[1]), flat(found[2])});
  return found;
}

}  // namespace thinly::adapter
