#include "torch/semi_sparse.h"

#include "core/check.h"
#include "torch/dense.h"

namespace thinly::adapter {

Pass::Pass(Products& products, const Settings& settings, const std::array<Part, 3>& weights)
    : products_(products), settings_(settings) {
  if (products.fp8()) products.pool_temporaries();
  for (int layer = 0; layer < 3 && weights[layer]; last_ = layer++) {
    products.check_device("the weight", *weights[layer]);
    weights_[layer] = {*weights[layer], matrix_of(*weights[layer])};
  }
}

Tensor Pass::forward(const Tensor& x, const std::array<Part, 3>& biases) {
  require(x.dim() > 0 && x.size(x.dim() - 1) == weight(0).cols, "the input has the wrong width");
  for (int layer = 0; layer <= last_; ++layer) {
    if (!biases[layer]) continue;
    products_.check_device("the bias", *biases[layer]);
    biases_[layer] = as_contiguous(biases[layer]);
    check_per_feature(products_.context(), "the bias", vector_of(biases_[layer]),
                      weight(layer).rows);
  }
  if (settings_.operand == Operand::kActivations) {
    require(last_ > 0, "only an MLP has a hidden activation");
    return activations_forward(x);
  }
  return settings_.operand == Operand::kInput ? input_forward(x) : weights_forward(x);
}

Gradients Pass::backward(const Tensor& grad, const Part& x, const Part& seed, bool owns_saved) {
  seed_ = seed;
  // Where kernels race in their first call, it runs several times.
  owns_saved_ = owns_saved && products_.target().timed;
  if (settings_.operand == Operand::kInput) {
    input_backward(as_contiguous(grad));
  } else if (settings_.operand == Operand::kActivations) {
    activations_backward(as_contiguous(grad), x);
  } else {
    weights_backward(last_ == 0 ? as_contiguous(grad) : for_vectors(grad), x);
  }
  return std::move(gradients_);
}

/// Whether anything before the layer needs a gradient.
bool Pass::passes_gradient(int layer) const {
  const int earlier = layer == last_ ? 1 + 2 * last_ : 1;
  return settings_.needed % (1 << earlier) != 0;
}

/// Whether weight gradients are FP8 products, which read each input's transpose.
bool Pass::keeps_transposes() const {
  return products_.fp8() && !products_.each_row() &&
         (settings_.mvue || settings_.operand == Operand::kNone);
}

Matrix Pass::result(Shape shape, int64_t features) const {
  shape.back() = features;
  return Matrix::of(products_.empty(shape, products_.dtype()));
}

void Pass::release(Part& part) const {
  // The caller holds its arguments until the call ends, so only emptying one frees its memory.
  if (owns_saved_ && part) dispatch("aten::set_", "", *part);
  part.reset();
}

/// x as an operand. Where backward reads only its FP8 transpose, the same pass makes that.
Dense Pass::take(const Matrix& x, const float* maxima, bool trained, Part& kept) {
  const bool keeps = trained && keeps_transposes();
  const Forms forms = products_.forms(x, maxima, {.transpose = keeps});
  if (keeps) kept = forms.transpose->matrix.owner;
  return *forms.plain;
}

/// FP8 rounds a weight from its own dtype.
Matrix Pass::as_dense_operand(int layer) const {
  return products_.fp8() ? *weights_[layer] : products_.converted(*weights_[layer]);
}

Dense Pass::dense_weight(int layer) {
  const bool keeps = products_.fp8() && settings_.keeps_weights && passes_gradient(layer) &&
                     settings_.operand != Operand::kInput;
  const Forms forms =
      products_.forms(as_dense_operand(layer), nullptr, {.transpose = keeps, .is_weight = true});
  if (keeps) saved.weights[layer] = forms.transpose->matrix.owner;
  return *forms.plain;
}

Dense Pass::dense_transpose(int layer) {
  if (const Part& kept = saved.weights[layer]) {
    return Dense::fp8_in(*kept, weight(layer).cols, weight(layer).rows);
  }
  const Wanted wanted = {.plain = false, .transpose = true, .is_weight = true};
  return *products_.forms(as_dense_operand(layer), nullptr, wanted).transpose;
}

/// The forms of a layer's output gradient. Only the last layer's sums come from this pass.
Wanted Pass::wanted_of_gradient(int layer) const {
  Wanted wanted = {.plain = passes_gradient(layer)};
  if (seed_ && trains(layer)) wanted.draw = draw_of(products_, *seed_, layer);
  wanted.transpose = !seed_ && trains(layer) && keeps_transposes();
  if (layer == last_ && needs(2 + 2 * layer)) wanted.sums = weight(layer).dtype;
  return wanted;
}

/// `kept` is the layer's input, or the bytes that `take` made of it.
Dense Pass::transposed_input(const Part& kept, int layer, int64_t tokens) {
  if (kept->element_size() == 1) return Dense::fp8_in(*kept, weight(layer).cols, tokens);
  const Wanted wanted = {.plain = false, .transpose = true};
  return *products_.forms(Matrix::of(*kept), nullptr, wanted).transpose;
}

/// An FP8 product writes fp32 itself, which spares autograd a pass to widen it.
Matrix Pass::weight_gradient_room(int layer) const {
  const bool wide = products_.fp8() && weight(layer).dtype == DType::kFloat32;
  const Tensor memory =
      products_.empty_like(weight(layer), wide ? DType::kFloat32 : products_.dtype());
  return {memory, matrix_of(memory)};
}

void Pass::find_weight_gradient(int layer, const Matrix& grad, const Forms& forms,
                                const Part& kept) {
  if (!trains(layer)) return;
  require(kept.has_value(), "backward needs the layer's input");
  if (!forms.sampled_t && !keeps_transposes()) {
    gradients_.weights[layer] = weight_gradient(products_, grad, Matrix::of(*kept), weight(layer));
    return;
  }
  const Dense input_t = transposed_input(kept, layer, grad.view.rows);
  const Matrix found = weight_gradient_room(layer);
  if (forms.sampled_t) {
    products_.multiply(input_t, *forms.sampled_t, {}, found.t());
  } else if (found.view.col_stride == 1) {
    products_.multiply(forms.transpose.value(), input_t, {}, found);
  } else {
    products_.multiply(input_t, forms.transpose.value(), {}, found.t());
  }
  gradients_.weights[layer] = found.owner;
}

}  // namespace thinly::adapter
