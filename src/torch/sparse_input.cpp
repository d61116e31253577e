// A layer whose input is 2:4. The input is packed, and the weight is the dense operand.
//
// A mask on tiles has a 2:4 transpose, which makes the weight gradient a sparse product. A mask for
// each token has none, so that gradient is found as a dense layer's is, from the masked input.
#include "torch/dense.h"
#include "torch/semi_sparse.h"

namespace thinly::adapter {

Tensor Pass::input_forward(const Tensor& any_x) {
  const Matrix x = Matrix::of(any_x);
  const int64_t tokens = x.view.rows;
  const bool on_tiles = settings_.algorithm != two_four::Algorithm::kRows;
  const bool rounds_later = !on_tiles || products_.each_row();
  const DType dtype = rounds_later ? products_.dtype() : products_.operand_dtype();
  const Sparse plain = products_.lasting_room(tokens, x.view.cols, dtype);
  std::optional<Sparse> transpose;
  if (trains(0) && on_tiles) transpose = products_.lasting_room(x.view.cols, tokens, dtype);
  products_.pack(x, {.algorithm = settings_.algorithm, .is_weight = false}, &plain,
                 transpose ? &*transpose : nullptr);
  if (trains(0)) saved.hidden = transpose.value_or(plain).owner;

  const Sparse operand = rounds_later ? products_.as_operand(plain, nullptr) : plain;
  const Dense w = dense_weight(0);
  const Matrix y = result(shape_with_last(any_x, 0), weight(0).rows);
  products_.multiply(w, operand, {}, y.t());
  return y.owner;
}

void Pass::input_backward(const Tensor& any_grad) {
  const Matrix grad = Matrix::of(any_grad);
  const int64_t tokens = grad.view.rows;
  const MatrixView w = weight(0);
  const bool on_tiles = settings_.algorithm != two_four::Algorithm::kRows;
  Wanted wanted = wanted_of_gradient(0);
  wanted.plain = false;
  wanted.transpose = on_tiles && trains(0);
  const Forms forms = products_.forms(grad, nullptr, wanted);
  gradients_.biases[0] = forms.sums;
  if (wanted.transpose) {
    const Matrix found = result({w.rows, 0}, w.cols);
    const Sparse x_t = Sparse::in(saved.hidden.value(), w.cols, tokens, products_.operand_dtype());
    products_.multiply(*forms.transpose, x_t, {}, found);
    gradients_.weights[0] = found.owner;
  } else if (trains(0)) {
    const Sparse x = Sparse::in(saved.hidden.value(), tokens, w.cols, products_.dtype());
    find_weight_gradient(0, grad, forms, products_.expanded(x).owner);
  }
  release(saved.hidden);
  if (needs(0)) {
    const Matrix found = result(shape_with_last(any_grad, 0), w.cols);
    multiply_dense(products_, grad, products_.converted(*weights_[0]), found);
    gradients_.input[0] = found.owner;
  }
}

}  // namespace thinly::adapter
