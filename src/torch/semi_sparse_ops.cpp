// A semi-sparse layer's or an MLP's two directions, one operator each: training steps are often
// bound by the host.
#include <tuple>

#include "torch/operators.h"
#include "torch/semi_sparse.h"
#include "torch/timed_once.h"

namespace thinly::adapter {
namespace {

using torch::headeronly::ScalarType;

Settings settings_of(int64_t operand, int64_t algorithm, int64_t activation, bool mvue,
                     bool keeps_weights, int64_t needed) {
  return {named(kOperands, operand),
          named(kAlgorithms, algorithm),
          named(kFunctions, activation),
          mvue,
          keeps_weights,
          needed};
}

/// Returns y, and then the parts of `Saved`. `each_token`, in place of `fp8` and without
/// `keeps_weights`, rounds with a scale for each token. Backward then runs without FP8.
std::tuple<Tensor, Part, Part, Part, Part, Part, Part, Part> forward(
    const Tensor& x, const Tensor& w0, const Part& b0, const Part& w1, const Part& b1,
    const Part& w2, const Part& b2, ScalarType dtype, int64_t operand, int64_t algorithm,
    int64_t activation, bool mvue, bool fp8, bool each_token, bool keeps_weights, int64_t needed) {
  Products products(x, dtype_of(dtype), fp8 || each_token, each_token);
  Pass pass(products, settings_of(operand, algorithm, activation, mvue, keeps_weights, needed),
            {w0, w1, w2});
  const Tensor y = pass.forward(x, {b0, b1, b2});
  const auto& [weights, input, pre, up, hidden] = pass.saved;
  return {y, weights[0], weights[1], weights[2], input, pre, up, hidden};
}

/// Returns the two terms of the input's gradient, and then those of w0, b0, w1, and so on.
std::tuple<Part, Part, Part, Part, Part, Part, Part, Part> backward(
    const Tensor& grad, const Part& x, const Tensor& w0, const Part& w1, const Part& w2,
    const Part& of_w0, const Part& of_w1, const Part& of_w2, const Part& input, const Part& pre,
    const Part& up, const Part& hidden, const Part& seed, bool owns_saved, int64_t operand,
    int64_t algorithm, int64_t activation, bool mvue, bool fp8, bool /*each_token*/,
    bool keeps_weights, int64_t needed) {
  Products products(grad, dtype_of(grad), fp8);
  Pass pass(products, settings_of(operand, algorithm, activation, mvue, keeps_weights, needed),
            {w0, w1, w2});
  pass.saved = {{of_w0, of_w1, of_w2}, input, pre, up, hidden};
  const auto [terms, weights, biases] = pass.backward(grad, x, seed, owns_saved);
  return {terms[0], terms[1], weights[0], biases[0], weights[1], biases[1], weights[2], biases[2]};
}

// One layer under the default recipe, for eager calls. These leave out what that does not need.

std::tuple<Tensor, Part> plain_forward(const Tensor& x, const Tensor& w, const Part& bias,
                                       int64_t algorithm, bool keeps_weight, int64_t needed) {
  Products products(x, dtype_of(x), false);
  Pass pass(products, settings_of(0, algorithm, 0, false, keeps_weight, needed), {w});
  Tensor y = pass.forward(x, {bias});
  return {std::move(y), std::move(pass.saved.weights[0])};
}

std::tuple<Part, Part, Part> plain_backward(const Tensor& grad, const Part& x, const Tensor& w,
                                            const Part& of_w, bool keeps_weight, int64_t needed) {
  Products products(grad, dtype_of(grad), false);
  Pass pass(products, settings_of(0, 0, 0, false, keeps_weight, needed), {w});
  pass.saved.weights[0] = of_w;
  auto [terms, weights, biases] = pass.backward(grad, x, {}, false);
  return {std::move(terms[0]), std::move(weights[0]), std::move(biases[0])};
}

static_assert(kOperands[0].value == Operand::kWeights);

}  // namespace

#define THINLY_SETTINGS                                                                \
  "int operand, int algorithm, int activation, bool mvue, bool fp8, bool each_token, " \
  "bool keeps_weights, int needed)"
#define THINLY_SEVEN_PARTS "Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)"

constexpr Operator kOperators[] = {
    {"semi_sparse_forward(Tensor x, Tensor w0, Tensor? b0, Tensor? w1, Tensor? b1, Tensor? w2, "
     "Tensor? b2, ScalarType dtype, " THINLY_SETTINGS " -> (Tensor, " THINLY_SEVEN_PARTS,
     TORCH_BOX(&timed_once<forward>)},
    {"semi_sparse_backward(Tensor grad, Tensor? x, Tensor w0, Tensor? w1, Tensor? w2, "
     "Tensor? of_w0, Tensor? of_w1, Tensor? of_w2, Tensor? input, Tensor? pre, Tensor? up, "
     "Tensor? hidden, Tensor? seed, bool owns_saved, " THINLY_SETTINGS
     " -> (Tensor?, " THINLY_SEVEN_PARTS,
     TORCH_BOX(&timed_once<backward>)},
    {"plain_layer_forward(Tensor x, Tensor w, Tensor? bias, int algorithm, bool keeps_weight, "
     "int needed) -> (Tensor, Tensor?)",
     TORCH_BOX(&timed_once<plain_forward>)},
    {"plain_layer_backward(Tensor grad, Tensor? x, Tensor w, Tensor? of_w, bool keeps_weight, "
     "int needed) -> (Tensor?, Tensor?, Tensor?)",
     TORCH_BOX(&timed_once<plain_backward>)},
};
THINLY_REGISTER(kOperators)

}  // namespace thinly::adapter
