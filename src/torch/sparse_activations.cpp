// An MLP with dense weights, whose hidden activation and its gradient are 2:4 for each token.
//
// They are the sparse operands of the last layer's output and of the first layers' input gradients,
// and once they are sampled along the tokens, of the weight gradients too.
#include "thinly/hidden.h"
#include "torch/dense.h"
#include "torch/semi_sparse.h"

namespace thinly::adapter {
namespace {

constexpr int64_t kMaximaBytes = fp8::kMaximaCount * sizeof(float);

/// The hidden activation's maxima end what forward saves of it.
float* maxima_after(const Sparse& hidden) {
  auto* end = static_cast<std::byte*>(hidden.owner.data_ptr()) + hidden.owner.numel();
  return reinterpret_cast<float*>(end - kMaximaBytes);
}

/// What `Products::forms` would give of the matrix written out: its sample, and its sums. The
/// same pass rounds the matrix itself into `rounded`, if that is present.
Forms sampled(Products& products, const Sparse& wide, const float* maxima, const Wanted& wanted,
              const fp8::Packed& rounded = {}) {
  const two_four::Packed from = wide.packed;
  Forms forms;
  forms.sampled_t = products.room(from.cols, from.rows, products.operand_dtype());
  if (wanted.sums) forms.sums = products.empty({from.cols}, *wanted.sums);
  const hidden::Sample sample = {wanted.draw.value(),      forms.sampled_t->packed,
                                 forms.sampled_t->rounded, products.fp8() ? maxima : nullptr,
                                 vector_of(forms.sums),    rounded};
  hidden::sample(products.context(), from, sample,
                 products.workspace(hidden::sample_workspace(products.target(), from)));
  return forms;
}

}  // namespace

Sparse Pass::keep_hidden(const Tensor& x) {
  const DType dtype = products_.dtype();
  std::array<std::optional<Matrix>, 2> arguments;
  {
    const Dense operand = take(Matrix::of(x), nullptr, trains_firsts(), saved.input);
    for (int layer = 0; layer < last_; ++layer) {
      arguments[layer] = apply(layer, operand, {operand.matrix.view.rows, 0});
    }
  }
  const MatrixView pre = arguments[0]->view;
  const int64_t bytes = Sparse::bytes(pre.rows, pre.cols, dtype) + kMaximaBytes;
  Sparse hidden = Sparse::in(products_.empty_bytes({bytes}), pre.rows, pre.cols, dtype);
  const auto kept_in = [&](Part& part, bool wanted) {
    if (!wanted || !passes_gradient(last_)) return static_cast<void*>(nullptr);
    part = products_.empty_bytes({two_four::values_bytes(pre.rows, pre.cols, dtype)});
    return part->data_ptr();
  };
  const hidden::Kept kept = {hidden.packed, kept_in(saved.pre, true),
                             kept_in(saved.up, last_ == 2)};
  hidden::activate(products_.context(), settings_.activation, pre,
                   last_ == 2 ? arguments[1]->view : MatrixView{}, kept, maxima_after(hidden));
  if (passes_gradient(last_) || trains(last_)) saved.hidden = hidden.owner;
  return hidden;
}

Tensor Pass::activations_forward(const Tensor& x) {
  const Sparse hidden = keep_hidden(x);
  const Sparse operand = products_.as_operand(hidden, maxima_after(hidden));
  const Dense w = dense_weight(last_);
  const Matrix y = result(shape_with_last(x, 0), weight(last_).rows);
  products_.multiply(w, operand, {}, y.t());
  return y.owner;
}

/// The gradients of the first layers' outputs. In FP8 their maxima are left in the later places.
std::array<Part, 2> Pass::pass_hidden(const Sparse& hidden, const Dense& grad) {
  const two_four::MutablePacked& packed = hidden.packed;
  const int64_t bytes = two_four::values_bytes(packed.rows, packed.cols, packed.dtype);
  const Tensor of_hidden = pass_back(last_, grad, {packed.rows, 0});
  std::array<Part, 2> found;
  std::array<void*, 2> arguments = {};
  std::array<void*, 2> values = {};
  for (int layer = 0; layer < last_; ++layer) {
    arguments[layer] = buffer_of("an argument", (layer == 0 ? saved.pre : saved.up).value(), bytes);
    found[layer] = products_.empty_bytes({bytes});
    values[layer] = found[layer]->data_ptr();
  }
  hidden::deactivate(products_.context(), settings_.activation, matrix_of(of_hidden),
                     {packed, arguments[0], arguments[1]}, values,
                     {products_.maxima(1), products_.maxima(2)});
  for (Part* part : {&saved.pre, &saved.up}) release(*part);
  return found;
}

void Pass::activations_backward(const Tensor& any_grad, const Part& x) {
  const Matrix grad = Matrix::of(any_grad);
  const int64_t tokens = grad.view.rows;
  Wanted wanted = wanted_of_gradient(last_);
  const auto draw = std::exchange(wanted.draw, {});
  wanted.transpose = draw.has_value();
  Forms forms = products_.forms(grad, nullptr, wanted);
  gradients_.biases[last_] = forms.sums;
  if (!saved.hidden) return;

  const Sparse hidden = Sparse::in(*saved.hidden, tokens, weight(last_).cols, products_.dtype());
  if (draw) {
    const Matrix found = weight_gradient_room(last_);
    const Forms of_hidden = sampled(products_, hidden, maxima_after(hidden), {.draw = draw});
    products_.multiply(*forms.transpose, *of_hidden.sampled_t, {}, found);
    gradients_.weights[last_] = found.owner;
    forms.transpose.reset();
  } else if (trains(last_)) {
    find_weight_gradient(last_, grad, forms, products_.expanded(hidden).owner);
  }
  if (!passes_gradient(last_)) return;

  std::array<Part, 2> values = pass_hidden(hidden, *std::exchange(forms.plain, {}));
  for (int layer = 0; layer < last_; ++layer) {
    Sparse output = {*std::exchange(values[layer], {}), hidden.packed};
    output.packed.values = output.owner.data_ptr();
    const float* maxima = products_.maxima(1 + layer);
    wanted = wanted_of_gradient(layer);
    wanted.plain = false;
    if (needs(2 + 2 * layer)) wanted.sums = weight(layer).dtype;
    std::optional<Sparse> rounded;
    if (needs(0) && wanted.draw && products_.fp8()) {
      rounded = products_.room(tokens, hidden.packed.cols, DType::kFloat8);
    }
    if (trains(layer) || wanted.sums) {
      // With a sample, only the matrix's number of tokens is read.
      const Matrix dense = wanted.draw ? grad : products_.expanded(output);
      const Forms of_output = wanted.draw ? sampled(products_, output, maxima, wanted,
                                                    rounded ? rounded->rounded : fp8::Packed{})
                                          : products_.forms(dense, nullptr, wanted);
      gradients_.biases[layer] = of_output.sums;
      find_weight_gradient(layer, dense, of_output, saved.input ? saved.input : x);
    }
    if (needs(0)) {
      const Sparse operand = rounded ? *rounded : products_.as_operand(output, maxima);
      const Matrix term = result(shape_with_last(any_grad, 0), weight(layer).cols);
      products_.multiply(dense_transpose(layer), operand, {}, term.t());
      gradients_.input[layer] = term.owner;
      release(saved.weights[layer]);
    }
  }
}

}  // namespace thinly::adapter
