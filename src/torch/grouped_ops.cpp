// The operators on a stack of 2:4 weights, one for each group of rows.
//
// A stack is one pattern with the groups' rows one after the other. Its bitmask and its values have
// a row in their last dimension, and any shape before that.
#include <tuple>

#include "formats/groups.h"
#include "formats/sparse_layout.h"
#include "torch/operators.h"
#include "torch/pattern.h"
#include "torch/routing.h"
#include "torch/tuned.h"
#include "torch/two_four.h"

#define THINLY_STACK(name) \
  "Tensor " name "bitmask, Tensor " name "values, Tensor? " name "bias, Tensor? " name "scales"

namespace thinly::adapter {
namespace {

using sparse::Pattern;
using torch::headeronly::ScalarType;

struct Stack {
  const Tensor& bitmask;
  const Tensor& values;
  const Optional& bias;
  const Optional& scales;
};

/// The pattern of a bitmask that is ready for vectors.
Pattern stacked_pattern(const Call& call, const Tensor& bitmask, int64_t cols) {
  call.check_device("the bitmask", bitmask);
  require(bitmask.scalar_type() == ScalarType::Byte && bitmask.dim() >= 2,
          "the bitmask must be a matrix of uint8");
  const auto shape = bitmask.sizes();
  require(shape.back() == ceil_div(cols, 8), "the input has ", cols,
          " features, but the weights' bitmask has ", 8 * shape.back(), " bits in a row");
  int64_t rows = 1;
  for (size_t i = 0; i + 1 < shape.size(); ++i) rows *= shape[i];
  return sparse::two_four_pattern(rows, cols, static_cast<const uint8_t*>(bitmask.data_ptr()));
}

/// Rows past the last end are not written.
Tensor multiply(Call& call, const Tensor& x, const sparse::Groups& groups, const Stack& stack) {
  const sparse::Input input(matrix_of(x), groups);
  const Tensor bitmask = for_vectors(stack.bitmask);
  call.check_device("the values", stack.values);
  if (stack.bias) call.check_device("the bias", *stack.bias);
  const Tensor values = for_vectors(stack.values);
  const Optional bias = as_contiguous(stack.bias);
  const Optional scales = as_contiguous(stack.scales);
  const sparse::Weight w =
      weight_of(call, stacked_pattern(call, bitmask, input.matrix.cols), values, scales);
  require(groups.count > 0, "there must be at least one group");
  Tensor result = call.empty({input.matrix.rows, sparse::group_rows(w.pattern, groups.count)},
                             input.matrix.dtype);
  const MutableMatrixView y = matrix_of(result);
  const sparse::Plan plan = planned(call, w.pattern, sparse::Problem::of(input, w, y));
  sparse::linear(call.context(), plan, input, w, flat(bias), y,
                 call.workspace(plan.workspace_bytes));
  return result;
}

sparse::Groups groups_of(const Call& call, const Tensor& ends) {
  return {ends.numel(), indices_of(call, "the tensor of ends", ends, ends.numel())};
}

/// Zeroes the rows of y past the last end.
void clear(const Tensor& y, const Tensor& ends) {
  const Call call(y);
  routing::clear_ungrouped(call.context(), groups_of(call, ends), matrix_of(y));
}

Tensor forward(const Tensor& x, const Tensor& ends, const Tensor& bitmask, const Tensor& values,
               const Optional& bias, const Optional& scales) {
  Call call(x);
  Tensor y = multiply(call, x, groups_of(call, ends), {bitmask, values, bias, scales});
  clear(y, ends);
  return y;
}

/// A whole module of experts. Unrouted rows hold anything on the way, and nothing sums them.
Tensor experts(const Tensor& x, const Tensor& choices, const Tensor& weights, int64_t count,
               const Tensor& first_bitmask, const Tensor& first_values, const Optional& first_bias,
               const Optional& first_scales, int64_t activation, bool clamped, double alpha,
               double limit, const Tensor& bitmask, const Tensor& values, const Optional& bias,
               const Optional& scales) {
  Call call(x);
  routing::Routes routes = routes_for(choices, count);
  const Tensor arrays = call.empty_bytes({count + 2 * routes.rows(), sizeof(int32_t)});
  routes.ends = static_cast<int32_t*>(arrays.data_ptr());
  routes.pairs = routes.ends + count;
  routes.places = routes.pairs + routes.rows();
  sort_choices(call, choices, routes);
  Tensor rows = dispatched(call, routes, x, {});
  rows = multiply(call, rows, routes.groups(),
                  {first_bitmask, first_values, first_bias, first_scales});
  rows = gated(rows, {}, activation, clamped, alpha, limit);
  rows = multiply(call, rows, routes.groups(), {bitmask, values, bias, scales});
  return combined(call, routes, rows, weights);
}

/// From values to the stacked dense matrix of `cols` columns, or back.
Tensor convert(const Tensor& any_bitmask, const Tensor& source, int64_t cols, bool to_dense) {
  const Call call(source);
  const Tensor bitmask = for_vectors(any_bitmask);
  const Pattern pattern = stacked_pattern(call, bitmask, cols);
  Tensor result = call.empty({pattern.rows, to_dense ? cols : sparse::two_four_row_slots(cols)},
                             dtype_of(source));
  if (to_dense) {
    sparse::expand(call.context(), pattern, flat(for_vectors(source)), matrix_of(result), {});
  } else {
    sparse::gather(call.context(), pattern, matrix_of(source), flat(result), {});
  }
  return result;
}

/// The stack of a dense (groups, rows, cols) tensor under the tile rule, and that of its
/// transposes.
std::tuple<Tensor, Tensor, Optional, Optional> tile(const Tensor& weight, int64_t algorithm,
                                                    ScalarType type, bool with_transposes) {
  const Call call(weight);
  require(weight.dim() == 3, "the experts' weight must have 3 dimensions, but has ", weight.dim());
  const two_four::Stack stack = {{weight.data_ptr(), dtype_of(weight), weight.size(1),
                                  weight.size(2), weight.stride(1), weight.stride(2)},
                                 weight.size(0),
                                 weight.stride(0)};
  Optional tensors[2][2];
  two_four::Stored room[2];
  for (int i = 0; i < (with_transposes ? 2 : 1); ++i) {
    const MatrixView like = i == 0 ? stack.first : stack.first.t();
    const Tensor bitmask = call.empty_bytes({stack.count, like.rows, ceil_div(like.cols, 8)});
    const Tensor values =
        call.empty({stack.count, like.rows, sparse::two_four_row_slots(like.cols)}, dtype_of(type));
    room[i] = {values.data_ptr(), static_cast<uint8_t*>(bitmask.data_ptr())};
    tensors[i][0] = bitmask;
    tensors[i][1] = values;
  }
  two_four::tile_stack(call.context(), stack, named(kAlgorithms, algorithm), dtype_of(type),
                       room[0], room[1]);
  return {*tensors[0][0], *tensors[0][1], tensors[1][0], tensors[1][1]};
}

}  // namespace

constexpr Operator kOperators[] = {
    {"grouped_forward(Tensor x, Tensor ends, " THINLY_STACK("") ") -> Tensor", TORCH_BOX(&forward)},
    {"grouped_clear(Tensor(a!) y, Tensor ends) -> ()", TORCH_BOX(&clear)},
    {"grouped_experts(Tensor x, Tensor choices, Tensor weights, int count, " THINLY_STACK(
         "first_") ", " THINLY_GATE ", " THINLY_STACK("") ") -> Tensor",
     TORCH_BOX(&experts)},
    {"grouped_convert(Tensor bitmask, Tensor source, int cols, bool to_dense) -> Tensor",
     TORCH_BOX(&convert)},
    {"grouped_tile(Tensor weight, int algorithm, ScalarType dtype, bool with_transposes) -> "
     "(Tensor, Tensor, Tensor?, Tensor?)",
     TORCH_BOX(&tile)},
};
THINLY_REGISTER(kOperators)

}  // namespace thinly::adapter
