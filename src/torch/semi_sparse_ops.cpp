// SemiSparseLinear's two directions, one operator each: training steps are often bound by the host.
#include <torch/csrc/stable/library.h>

#include <tuple>

#include "core/check.h"
#include "torch/dense.h"
#include "torch/semi_sparse.h"

namespace thinly::adapter {
namespace {

/// Returns y and the SavedMask. The product runs in x's dtype.
std::tuple<Tensor, Tensor> forward(const Tensor& x, const Tensor& weight,
                                   const std::optional<Tensor>& bias, int64_t algorithm,
                                   bool keep_transpose) {
  Call call(x);
  call.check_device("the weight", weight);
  if (bias) call.check_device("the bias", *bias);
  const MatrixView w = matrix_of(weight);
  const Matrix input = Matrix::of(x);

  const auto [masked, saved] =
      MaskedWeight::choose(call, w, input.view.dtype, algorithm_from(algorithm), keep_transpose,
                           tuned_way(input, w.rows));
  const Matrix y = Matrix::of(call.empty(shape_with_last(x, w.rows), input.view.dtype));
  masked.multiply(call, input, as_contiguous(bias), y);
  return {y.owner, saved.bytes};
}

using Gradient = std::optional<Tensor>;

/// The gradients of the input, the weight and the bias. The weight's is computed if `x` is given.
std::tuple<Gradient, Gradient, Gradient> backward(const Tensor& any_grad,
                                                  const std::optional<Tensor>& x,
                                                  const Tensor& weight, const Tensor& saved,
                                                  bool for_input, bool for_bias) {
  Call call(any_grad);
  call.check_device("the weight", weight);
  const MatrixView w = matrix_of(weight);
  const Matrix grad = Matrix::of(as_contiguous(any_grad));

  Gradient of_input;
  Gradient of_weight;
  Gradient of_bias;
  // The sums go first, while the gradient may still be in the cache.
  if (for_bias) of_bias = bias_gradient(call, grad.view, w.dtype);
  if (for_input) {
    of_input = call.empty(shape_with_last(any_grad, w.cols), grad.view.dtype);
    MaskedWeight::transpose(call, w, grad.view.dtype, saved, tuned_way(grad, w.cols))
        .multiply(call, grad, std::nullopt, Matrix::of(*of_input));
  }
  if (x) of_weight = weight_gradient(call, grad, Matrix::of(*x), w);
  return {of_input, of_weight, of_bias};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(thinly, m) {
  m.def(
      "semi_sparse_forward(Tensor x, Tensor weight, Tensor? bias, int algorithm, "
      "bool keep_transpose) -> (Tensor, Tensor)");
  m.def(
      "semi_sparse_backward(Tensor grad, Tensor? x, Tensor weight, Tensor saved, bool for_input, "
      "bool for_bias) -> (Tensor?, Tensor?, Tensor?)");
}

STABLE_TORCH_LIBRARY_IMPL(thinly, CompositeExplicitAutograd, m) {
  m.impl("semi_sparse_forward", TORCH_BOX(&forward));
  m.impl("semi_sparse_backward", TORCH_BOX(&backward));
}

}  // namespace thinly::adapter
