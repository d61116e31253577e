// Layers whose weights are 2:4 or dense: one alone, or an MLP fused around its activation.
#include "core/check.h"
#include "core/small_gradients.h"
#include "torch/dense.h"
#include "torch/semi_sparse.h"

namespace thinly::adapter {
namespace {

/// The mask ends what forward saves of a weight.
uint8_t* mask_in(const Tensor& bytes, const MatrixView& weight) {
  const int64_t offset = bytes.numel() - two_four::tile_mask_bytes(weight.rows, weight.cols);
  require(offset >= 0 && bytes.is_contiguous(), "the saved mask does not fit the weight");
  return static_cast<uint8_t*>(bytes.data_ptr()) + offset;
}

}  // namespace

/// Chooses the layer's mask. The same pass leaves what backward will need.
Sparse Pass::pack(int layer, const Dense& x, bool fused) {
  const MatrixView w = weight(layer);
  const DType dtype = products_.operand_dtype();
  Masking masking = {settings_.algorithm};
  std::optional<Sparse> kept;
  if (passes_gradient(layer)) {
    const int64_t packed = settings_.keeps_weights ? Sparse::bytes(w.cols, w.rows, dtype) : 0;
    const Tensor bytes =
        products_.empty_bytes({packed + two_four::tile_mask_bytes(w.rows, w.cols)});
    if (settings_.keeps_weights) kept = Sparse::in(bytes, w.cols, w.rows, dtype);
    masking.mask = mask_in(bytes, w);
    saved.weights[layer] = bytes;
  }
  Sparse plain = fused ? products_.room(w.rows, w.cols, dtype) : products_.room_to_multiply(x, w);
  products_.pack(*weights_[layer], masking, &plain, kept ? &*kept : nullptr);
  return plain;
}

/// The transpose of what `pack` gave.
Sparse Pass::transpose(int layer, const Dense& grad, bool fused) {
  const MatrixView w = weight(layer);
  const DType dtype = products_.operand_dtype();
  const Tensor& bytes = saved.weights[layer].value();
  products_.check_device("the saved mask", bytes);
  if (settings_.keeps_weights && (fused || !products_.expands(grad, w.cols))) {
    return Sparse::in(bytes, w.cols, w.rows, dtype);
  }
  Sparse again =
      fused ? products_.room(w.cols, w.rows, dtype) : products_.room_to_multiply(grad, w.t());
  products_.pack(*weights_[layer], {std::nullopt, mask_in(bytes, w)}, nullptr, &again);
  return again;
}

/// The layer's output, in `shape` but for the last size.
Matrix Pass::apply(int layer, const Dense& x, const Shape& shape) {
  const auto times = [&](const auto& w) {
    Matrix y = result(shape, weight(layer).rows);
    products_.multiply(x, w, biases_[layer], y);
    return y;
  };
  return settings_.operand == Operand::kWeights ? times(pack(layer, x, false))
                                                : times(dense_weight(layer));
}

/// The gradient of the layer's input.
Tensor Pass::pass_back(int layer, const Dense& grad, const Shape& shape) {
  const auto times = [&](const auto& w_t) {
    const Matrix found = result(shape, weight(layer).cols);
    products_.multiply(grad, w_t, {}, found);
    return found.owner;
  };
  Tensor found = settings_.operand == Operand::kWeights ? times(transpose(layer, grad, false))
                                                        : times(dense_transpose(layer));
  release(saved.weights[layer]);
  return found;
}

/// The hidden activation. In FP8 its maxima are left in the second place.
Matrix Pass::activate(const Dense& x) {
  const int layer = last_ - 1;
  const Shape shape = {x.matrix.view.rows, weight(layer).rows};
  const bool keeps = passes_gradient(last_);
  fused::Epilogue epilogue = {settings_.activation};
  std::optional<Matrix> gate;
  if (last_ == 2) {
    gate = apply(0, x, shape);
    epilogue.pre = gate->view;
    if (keeps) saved.pre = gate->owner;
  }
  const Sparse w = pack(layer, x, true);
  if (keeps) {
    const Matrix product = result(shape, shape[1]);
    epilogue.outputs[0] = product.view;
    (gate ? saved.up : saved.pre) = product.owner;
  }
  Matrix hidden = result(shape, shape[1]);
  epilogue.outputs[1] = hidden.view;
  epilogue.maxima[1] = products_.maxima(1);
  products_.multiply(x, w, biases_[layer], epilogue);
  return hidden;
}

/// The gradients of the first layers' outputs. In FP8 their maxima are left in the later places.
std::array<Part, 2> Pass::deactivate(const Dense& grad) {
  const Sparse w_t = transpose(last_, grad, true);
  const Matrix pre = Matrix::of(for_vectors(saved.pre.value()));
  const Matrix up = last_ == 2 ? Matrix::of(for_vectors(saved.up.value())) : Matrix{pre.owner, {}};
  fused::Epilogue epilogue = {settings_.activation, true, pre.view, up.view};
  std::array<Part, 2> found;
  for (int layer = 0; layer < last_; ++layer) {
    const MatrixView w = weight(layer);
    found[layer] = products_.empty({pre.view.rows, w.rows}, products_.dtype());
    if (needs(2 + 2 * layer)) gradients_.biases[layer] = products_.empty({w.rows}, w.dtype);
    epilogue.outputs[layer] = matrix_of(*found[layer]);
    epilogue.sums[layer] = vector_of(gradients_.biases[layer]);
    epilogue.maxima[layer] = products_.maxima(1 + layer);
  }
  products_.multiply(grad, w_t, {}, epilogue);
  for (Part* part : {&saved.weights[last_], &saved.pre, &saved.up}) release(*part);
  return found;
}

Tensor Pass::weights_forward(const Tensor& x) {
  const Shape shape = shape_with_last(x, 0);
  if (last_ == 0) {
    return apply(0, take(Matrix::of(x), nullptr, trains(0), saved.input), shape).owner;
  }
  std::optional hidden =
      activate(take(Matrix::of(for_vectors(x)), nullptr, trains_firsts(), saved.input));
  if (trains(last_) && !keeps_transposes()) saved.hidden = hidden->owner;
  const Dense operand = take(*hidden, products_.maxima(1), trains(last_), saved.hidden);
  hidden.reset();
  return apply(last_, operand, shape).owner;
}

/// A small layer's backward under the plain recipe, in one launch. Returns whether it applies.
bool Pass::small_backward(const Matrix& grad, const Part& x) {
  const MatrixView w = weight(0);
  const DType dtype = products_.dtype();
  const bool plain = last_ == 0 && settings_.operand == Operand::kWeights && !settings_.mvue &&
                     !products_.fp8() && (needs(0) || needs(2));
  if (!plain || w.col_stride != 1 || (w.dtype != dtype && w.dtype != DType::kFloat32) ||
      !two_four::is_small(products_.target(), dtype, grad.view.rows, w.rows, w.cols) ||
      (needs(0) && products_.expands({grad}, w.cols))) {
    return false;
  }
  check_shape("the gradient", grad.view, grad.view.rows, w.rows);
  SmallLayer layer = {w.cols, false, nullptr, w.dtype, {}, {}, {}};
  if (needs(0)) {
    products_.check_device("the saved mask", saved.weights[0].value());
    layer.mask = mask_in(*saved.weights[0], w);
    layer.weight = weights_[0]->owner;
  }
  if (trains(0)) layer.x = x.value();
  if (needs(2)) layer.bias = w.dtype;
  const auto [of_x, of_weight, of_bias] = small_gradients(products_, grad.owner, layer);
  gradients_ = {{of_x}, {of_weight}, {of_bias}};
  return true;
}

void Pass::weights_backward(const Tensor& any_grad, const Part& x) {
  const Shape shape = shape_with_last(any_grad, 0);
  const Matrix grad = Matrix::of(any_grad);
  if (small_backward(grad, x)) return;
  // The sums go first, while the gradient may still be in the cache.
  Forms forms = products_.forms(grad, nullptr, wanted_of_gradient(last_));
  gradients_.biases[last_] = forms.sums;
  if (last_ == 0 && !forms.sampled_t) {
    if (needs(0)) gradients_.input[0] = pass_back(0, *forms.plain, shape);
    return find_weight_gradient(0, grad, forms, saved.input ? saved.input : x);
  }
  Part& kept = last_ == 0 ? saved.input : saved.hidden;
  find_weight_gradient(last_, grad, forms, kept ? kept : x);
  forms.sampled_t.reset();
  release(kept);
  if (!passes_gradient(last_)) return;
  if (last_ == 0) {
    gradients_.input[0] = pass_back(0, *forms.plain, shape);
    return;
  }

  std::array<Part, 2> outputs = deactivate(*forms.plain);
  for (int layer = 0; layer < last_; ++layer) {
    forms = {};
    {
      const Matrix output = Matrix::of(*std::exchange(outputs[layer], {}));
      forms = products_.forms(output, products_.maxima(1 + layer), wanted_of_gradient(layer));
      find_weight_gradient(layer, output, forms, saved.input ? saved.input : x);
      forms.sampled_t.reset();
    }
    if (needs(0)) gradients_.input[layer] = pass_back(layer, *forms.plain, shape);
  }
}

}  // namespace thinly::adapter
