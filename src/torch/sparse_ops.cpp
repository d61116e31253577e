// The operations on fixed patterns. Python chooses between them and torch's dense product.
// They trust a pattern's indices, which Python has validated.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <string>
#include <tuple>

#include "core/sparse_planners.h"
#include "torch/pattern.h"

namespace thinly::adapter {
namespace {

using sparse::Pattern;

/// A GPU's kernels load whole vectors, and a parameter may be a view into a flat buffer.
Tensor aligned(const Tensor& tensor) {
  const Tensor contiguous = as_contiguous(tensor);
  return contiguous.is_cpu() || is_aligned(contiguous.data_ptr(), 16)
             ? contiguous
             : torch::stable::clone(contiguous);
}

/// A call on a pattern, on the pattern's device.
struct PatternCall : Call {
  PatternCall(const Tensor& given, const Optional& columns, const Optional& sources,
              const Shape& sizes)
      : Call(given), first(aligned(given)), pattern(pattern_of(first, columns, sources, sizes)) {
    if (columns) check_device("the columns", *columns);
    if (sources) check_device("the sources", *sources);
  }

  sparse::Plan plan(const sparse::Problem& problem, int64_t kernel, int64_t setting) const {
    return sparse::plan_with(target(), pattern, problem, static_cast<sparse::Kernel>(kernel),
                             static_cast<int>(setting));
  }

  Tensor first;
  Pattern pattern;
};

MutableVectorView flat(const Tensor& contiguous) {
  return {contiguous.data_ptr(), dtype_of(contiguous), contiguous.numel()};
}

Target target_at(int64_t device) {
  return device < 0 ? target_of(Device::kCpu)
                    : Call(Device::kCuda, static_cast<int32_t>(device)).target();
}

sparse::Problem problem_of(int64_t product, int64_t dtype, int64_t tokens) {
  return {static_cast<sparse::Product>(product), dtype_from(dtype), tokens};
}

/// The kernel, its setting, whether it needs CSR, and its name or else why it expands. The given
/// kernel and setting are taken if they apply.
std::tuple<int64_t, int64_t, bool, std::string> plan(const Shape& sizes, int64_t product,
                                                     int64_t dtype, int64_t tokens, int64_t device,
                                                     int64_t kernel, int64_t setting) {
  const Target target = target_at(device);
  const sparse::Problem problem = problem_of(product, dtype, tokens);
  const sparse::Plan chosen = [&] {
    if (kernel >= 0) {
      for (const sparse::Plan& other : sparse::sparse_plans(target, sized(sizes), problem)) {
        if (static_cast<int>(other.kernel) == kernel && other.setting == setting) return other;
      }
    }
    return sparse::plan(target, sized(sizes), problem);
  }();
  return {static_cast<int64_t>(chosen.kernel), chosen.setting, chosen.needs_csr,
          chosen.reason != nullptr ? chosen.reason : sparse::describe(target, chosen)};
}

/// A line for each sparse plan: its kernel, its setting and its name.
std::string plans(const Shape& sizes, int64_t product, int64_t dtype, int64_t tokens,
                  int64_t device) {
  const Target target = target_at(device);
  std::string lines;
  for (const sparse::Plan& found :
       sparse::sparse_plans(target, sized(sizes), problem_of(product, dtype, tokens))) {
    lines += std::to_string(static_cast<int>(found.kernel)) + " " + std::to_string(found.setting) +
             " " + sparse::describe(target, found) + "\n";
  }
  return lines;
}

int64_t most_expanded() { return sparse::kMostExpanded; }

/// With `column_major`, x is a matrix and y comes transposed.
Tensor linear(const Tensor& first, const Optional& columns, const Optional& sources,
              const Shape& sizes, const Tensor& values, const Tensor& x, const Optional& bias,
              bool column_major, int64_t kernel, int64_t setting, const Optional& narrow_columns) {
  PatternCall call(first, columns, sources, sizes);
  call.check_device("the values", values);
  call.check_device("the input", x);
  if (bias) call.check_device("the bias", *bias);
  if (narrow_columns) {
    call.check_device("the narrow columns", *narrow_columns);
    call.pattern.narrow_columns =
        array_of<uint16_t>("the narrow columns", *narrow_columns,
                           torch::headeronly::ScalarType::Short, call.pattern.kept);
  }
  const Pattern& pattern = call.pattern;
  const Matrix input = Matrix::of(x);
  const DType dtype = input.view.dtype;
  const Matrix y = column_major ? Matrix::of(call.empty({pattern.rows, input.view.rows}, dtype)).t()
                                : Matrix::of(call.empty(shape_with_last(x, pattern.rows), dtype));
  const sparse::Plan chosen = call.plan({sparse::Product::kLinear,
                                         dtype,
                                         input.view.rows,
                                         {storage_of(input.view), storage_of(y.view)}},
                                        kernel, setting);
  sparse::linear(call.context(), chosen, input.view, pattern, flat(aligned(values)),
                 vector_of(as_contiguous(bias)), y.view, call.workspace(chosen.workspace_bytes));
  return y.owner;
}

/// The values of left^T right, where both have their tokens in the leading dimensions.
Tensor sampled(const Tensor& first, const Optional& columns, const Optional& sources,
               const Shape& sizes, const Tensor& left, const Tensor& right, int64_t kernel,
               int64_t setting) {
  PatternCall call(first, columns, sources, sizes);
  call.check_device("lhs", left);
  call.check_device("rhs", right);
  const Matrix lhs = Matrix::of(left).t();
  const Matrix rhs = Matrix::of(right).t();
  const sparse::Plan chosen = call.plan({sparse::Product::kSampled,
                                         lhs.view.dtype,
                                         lhs.view.cols,
                                         {storage_of(lhs.view), storage_of(rhs.view)}},
                                        kernel, setting);
  Tensor values = call.empty({call.pattern.slots}, lhs.view.dtype);
  sparse::sampled(call.context(), chosen, call.pattern, lhs.view, rhs.view, flat(values),
                  call.workspace(chosen.workspace_bytes));
  return values;
}

Tensor expand(const Tensor& first, const Optional& columns, const Optional& sources,
              const Shape& sizes, const Tensor& values) {
  PatternCall call(first, columns, sources, sizes);
  call.check_device("the values", values);
  const Pattern& pattern = call.pattern;
  Tensor dense = call.empty({pattern.rows, pattern.cols}, dtype_of(values));
  sparse::expand(call.context(), pattern, flat(aligned(values)), matrix_of(dense),
                 call.workspace(sparse::conversion_workspace(call.target(), pattern)));
  return dense;
}

Tensor gather(const Tensor& first, const Optional& columns, const Optional& sources,
              const Shape& sizes, const Tensor& dense) {
  PatternCall call(first, columns, sources, sizes);
  call.check_device("the dense matrix", dense);
  Tensor values = call.empty({call.pattern.slots}, dtype_of(dense));
  sparse::gather(call.context(), call.pattern, matrix_of(dense), flat(values),
                 call.workspace(sparse::conversion_workspace(call.target(), call.pattern)));
  return values;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(thinly, m) {
  m.def(
      "sparse_plan(int[] sizes, int product, int dtype, int tokens, int device, "
      "int kernel, int setting) -> (int, int, bool, str)");
  m.def("sparse_plans(int[] sizes, int product, int dtype, int tokens, int device) -> str");
  m.def("sparse_most_expanded() -> int");
  m.def("sparse_linear(" THINLY_PATTERN
        ", Tensor values, Tensor x, Tensor? bias, bool column_major, int kernel, int setting, "
        "Tensor? narrow_columns=None) -> Tensor");
  m.def("sparse_sampled(" THINLY_PATTERN
        ", Tensor left, Tensor right, int kernel, int setting) -> Tensor");
  m.def("sparse_expand(" THINLY_PATTERN ", Tensor values) -> Tensor");
  m.def("sparse_gather(" THINLY_PATTERN ", Tensor dense) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(thinly, CompositeExplicitAutograd, m) {
  m.impl("sparse_plan", TORCH_BOX(&plan));
  m.impl("sparse_most_expanded", TORCH_BOX(&most_expanded));
  m.impl("sparse_linear", TORCH_BOX(&linear));
  m.impl("sparse_sampled", TORCH_BOX(&sampled));
  m.impl("sparse_expand", TORCH_BOX(&expand));
  m.impl("sparse_gather", TORCH_BOX(&gather));
  m.impl("sparse_plans", TORCH_BOX(&plans));
}

}  // namespace thinly::adapter
