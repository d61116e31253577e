// A fixed pattern's two directions, one operator each, with torch's dense product where the plan
// is to expand. W is the matrix with `values` on the pattern.
#include <string>
#include <tuple>

#include "core/small_gradients.h"
#include "torch/dense.h"
#include "torch/operators.h"
#include "torch/pattern.h"
#include "torch/timed_once.h"
#include "torch/tuned.h"

namespace thinly::adapter {
namespace {

using sparse::Kernel;
using sparse::Pattern;
using sparse::Plan;
using sparse::Problem;
using sparse::Product;

Tensor expand(PatternCall& call, const Tensor& values) {
  const Pattern pattern = call.trusted();
  Tensor dense = call.dense_room(dtype_of(values));
  sparse::expand(call.context(), pattern, flat(values), matrix_of(dense),
                 call.workspace(sparse::conversion_workspace(call.target(), pattern)));
  return dense;
}

Tensor gather(PatternCall& call, const Tensor& dense) {
  const Pattern pattern = call.trusted();
  Tensor values = call.empty(call.values_shape(), dtype_of(dense));
  sparse::gather(call.context(), pattern, matrix_of(dense), flat(values),
                 call.workspace(sparse::conversion_workspace(call.target(), pattern)));
  return values;
}

/// The transpose of a pattern that is 2:4 both ways is itself 2:4, over the same arrays.
bool flips(PatternCall& call, const Problem& problem) {
  return problem.product == Product::kTransposed && size_of(problem.dtype) == 2 &&
         call.stored().format == sparse::Format::kTwoFour &&
         call.context().device == Device::kCuda && call.has(kBothWays);
}

Plan plan_of(PatternCall& call, Problem problem) {
  if (!flips(call, problem)) return planned(call, call.stored(), problem);
  problem.product = Product::kLinear;
  return planned(call, sparse::flip(call.stored()), problem);
}

/// The pattern in the form that a sparse plan reads.
Pattern form_for(PatternCall& call, const Problem& problem, Plan& plan) {
  if (flips(call, problem)) return sparse::flip(call.stored());
  if (problem.product == Product::kLinear && !plan.needs_csr) {
    Pattern pattern = call.trusted();
    if (plan.needs_gaps) pattern.gaps = call.form(Form::kGaps);
    return pattern;
  }
  Problem on_form = problem;
  if (problem.product == Product::kTransposed) on_form.product = Product::kLinear;
  Pattern pattern = problem.product == Product::kTransposed ? call.transposed() : call.indexed();
  if (problem.product == Product::kLinear && problem.tokens == 1 && pattern.cols <= 1 << 16 &&
      call.context().device == Device::kCpu) {
    pattern.narrow_columns = static_cast<const uint16_t*>(call.form(Form::kNarrowColumns));
  }
  plan = sparse::plan_with(call.target(), pattern, on_form, plan.kernel, plan.setting);
  return pattern;
}

/// y = x W^T + bias, or x W.
void multiply(PatternCall& call, Product product, const Matrix& x, const Tensor& values,
              const Optional& scales, const Optional& bias, const Matrix& y) {
  const bool transposed = product == Product::kTransposed;
  check_shape("the input", x.view, y.view.rows,
              transposed ? call.stored().rows : call.stored().cols);
  sparse::Weight w = weight_of(call, call.stored(), values, scales);
  if (y.view.empty()) return;
  Problem problem = Problem::of(x.view, w, y.view);
  problem.product = product;
  Plan plan = plan_of(call, problem);
  if (plan.kernel == Kernel::kExpand) {
    require(!scales, "no sparse kernel: ", plan.reason);
    check_dtype("the vector of values", w.values.dtype, x.view.dtype);
    const Matrix dense = Matrix::of(expand(call, values));
    return linear_dense(call, x, transposed ? dense.t() : dense, bias, y);
  }
  w.pattern = form_for(call, problem, plan);
  sparse::linear(call.context(), plan, x.view, w, vector_of(bias), y.view,
                 call.workspace(plan.workspace_bytes));
}

/// The values of lhs rhs^T, and with `keep_dense` that whole matrix.
std::pair<Tensor, Optional> sample(PatternCall& call, const Matrix& lhs, const Matrix& rhs,
                                   bool keep_dense) {
  const Problem problem = Problem::of_sampled(lhs.view, rhs.view);
  Plan plan = keep_dense ? Plan{} : plan_of(call, problem);
  if (plan.kernel == Kernel::kExpand) {
    check_shape("lhs", lhs.view, call.stored().rows, rhs.view.cols);
    check_shape("rhs", rhs.view, call.stored().cols, lhs.view.cols);
    const Tensor dense = call.dense_room(problem.dtype);
    multiply_dense(call, lhs, rhs.t(), Matrix::of(dense));
    return {gather(call, dense), keep_dense ? Optional(dense) : std::nullopt};
  }
  const Pattern pattern = form_for(call, problem, plan);
  const Tensor values = call.empty(call.values_shape(), problem.dtype);
  sparse::sampled(call.context(), plan, pattern, lhs.view, rhs.view, flat(values),
                  call.workspace(plan.workspace_bytes));
  return {values, std::nullopt};
}

/// x W^T + bias, or x W if `transposed`. With `column_major`, x is a matrix and y comes transposed.
/// Values with `scales` are in FP8.
Tensor forward(const Tensor& first, const Optional& columns, const Tensors& forms,
               const Tensor& sizes, const Tensor& values, const Optional& scales, const Tensor& x,
               const Optional& bias, bool transposed, bool column_major) {
  PatternCall call(first, columns, forms, sizes);
  call.check_device("the values", values);
  call.check_device("the input", x);
  if (bias) call.check_device("the bias", *bias);
  const Matrix input = Matrix::of(x);
  const DType dtype = input.view.dtype;
  require(x.is_cpu() || dtype != DType::kFloat64, "float64 runs only on the CPU");
  const int64_t features = transposed ? call.stored().cols : call.stored().rows;
  const Matrix y = column_major ? Matrix::of(call.empty({features, input.view.rows}, dtype)).t()
                                : Matrix::of(call.empty(shape_with_last(x, features), dtype));
  multiply(call, transposed ? Product::kTransposed : Product::kLinear, input, for_vectors(values),
           as_contiguous(scales), as_contiguous(bias), y);
  return y.owner;
}

bool is_small(const PatternCall& call, DType dtype, int64_t tokens) {
  const Pattern& pattern = call.stored();
  return pattern.format == sparse::Format::kTwoFour &&
         two_four::is_small(call.target(), dtype, tokens, pattern.rows, pattern.cols);
}

/// The gradients of the values, the input and the bias, and the weight's whole gradient. The first
/// three are computed if `x`, `values` and `bias` are given. Only the dtype of `bias` is read.
std::tuple<Optional, Optional, Optional, Optional> backward(
    const Tensor& first, const Optional& columns, const Tensors& forms, const Tensor& sizes,
    const Tensor& any_grad, const Optional& x, const Optional& values, const Optional& bias,
    bool with_dense) {
  PatternCall call(first, columns, forms, sizes);
  call.check_device("the gradient", any_grad);
  if (values) call.check_device("the values", *values);
  if (x) call.check_device("the input", *x);
  const Pattern& pattern = call.stored();
  const auto sums = bias ? std::optional(dtype_of(*bias)) : std::nullopt;
  // One copy here spares each of several products its own.
  const Matrix grad = Matrix::of(values || bias ? as_contiguous(any_grad) : any_grad);
  const DType dtype = grad.view.dtype;
  if ((values || bias) && !with_dense && is_small(call, dtype, grad.view.rows)) {
    check_shape("the gradient", grad.view, grad.view.rows, pattern.rows);
    const auto [of_x, of_values, of_bias] = small_gradients(
        call, grad.owner, {pattern.cols, true, pattern.bitmask, dtype, values, x, sums});
    return {of_values, of_x, of_bias, std::nullopt};
  }
  Optional of_values;
  Optional of_x;
  Optional of_bias;
  Optional dense;
  if (sums) of_bias = bias_gradient(call, grad.view, *sums);
  if (values) {
    of_x = call.empty(shape_with_last(any_grad, pattern.cols), dtype);
    multiply(call, Product::kTransposed, grad, for_vectors(*values), {}, {}, Matrix::of(*of_x));
  }
  if (x) std::tie(of_values, dense) = sample(call, grad.t(), Matrix::of(*x).t(), with_dense);
  return {of_values, of_x, of_bias, dense};
}

/// From values to the dense matrix, or back.
Tensor convert(const Tensor& first, const Optional& columns, const Tensors& forms,
               const Tensor& sizes, const Tensor& source, bool to_dense) {
  PatternCall call(first, columns, forms, sizes);
  call.check_device("the operand", source);
  return to_dense ? expand(call, for_vectors(source)) : gather(call, source);
}

/// What would run x W^T, x W and the sampled product, on operands with the dtype of `like`. For a
/// `layer`, the last two are what its backward would run.
std::tuple<std::string, std::string, std::string> plans(const Tensor& first,
                                                        const Optional& columns,
                                                        const Tensors& forms, const Tensor& sizes,
                                                        const Tensor& like, int64_t tokens,
                                                        bool quantized, bool layer) {
  PatternCall call(first, columns, forms, sizes);
  const auto words = [&](Product product) {
    const Storage storage =
        product == Product::kSampled ? Storage::kColumnMajor : Storage::kRowMajor;
    const auto encoding = quantized ? sparse::Encoding::kFp8Rows : sparse::Encoding::kPlain;
    const Plan plan =
        plan_of(call, {product, dtype_of(like), tokens, {storage, storage}, encoding});
    const std::string name = sparse::describe(call.target(), plan);
    return plan.kernel == Kernel::kExpand ? name + ": " + plan.reason : name;
  };
  if (quantized) return {words(Product::kLinear), "", ""};
  if (layer && is_small(call, dtype_of(like), tokens)) {
    return {words(Product::kLinear), "small gradients", "small gradients"};
  }
  return {words(Product::kLinear), words(Product::kTransposed), words(Product::kSampled)};
}

}  // namespace

constexpr Operator kOperators[] = {
    {"sparse_forward(" THINLY_PATTERN
     ", Tensor values, Tensor? scales, Tensor x, Tensor? bias, bool transposed, "
     "bool column_major) -> Tensor",
     TORCH_BOX(&timed_once<forward>)},
    {"sparse_backward(" THINLY_PATTERN
     ", Tensor grad, Tensor? x, Tensor? values, Tensor? bias, bool with_dense) -> "
     "(Tensor?, Tensor?, Tensor?, Tensor?)",
     TORCH_BOX(&timed_once<backward>)},
    {"sparse_convert(" THINLY_PATTERN ", Tensor source, bool to_dense) -> Tensor",
     TORCH_BOX(&convert)},
    {"sparse_plans(" THINLY_PATTERN
     ", Tensor like, int tokens, bool quantized, bool layer) -> (str, str, str)",
     TORCH_BOX(&plans)},
};
THINLY_REGISTER(kOperators)

}  // namespace thinly::adapter
