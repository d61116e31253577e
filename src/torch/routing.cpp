// The operators around a grouped product.
#include "torch/routing.h"

#include <torch/csrc/stable/ops.h>

#include <tuple>

#include "core/check.h"
#include "torch/operators.h"
#include "torch/two_four.h"

#define THINLY_ROUTES "Tensor ends, Tensor pairs, Tensor places"

namespace thinly::adapter {
namespace {

using routing::Routes;
using torch::headeronly::ScalarType;

/// A tensor's contiguous elements, and their owner.
struct PairWeights {
  std::optional<Tensor> owner;
  VectorView view;

  PairWeights(const Call& call, const Routes& routes, const std::optional<Tensor>& weights)
      : owner(as_contiguous(weights)) {
    if (!owner) return;
    call.check_device("the tensor of weights", *owner);
    const MatrixView matrix = matrix_of(*owner);
    check_shape("the matrix of weights", matrix, routes.tokens, routes.slots);
    view = {matrix.data, matrix.dtype, routes.rows()};
  }
};

Routes routes_of(const Call& call, const Tensor& ends, const Tensor& pairs, const Tensor& places) {
  Routes routes = routes_for(places, ends.numel());
  routes.ends = indices_of(call, "the tensor of ends", ends, routes.experts);
  routes.pairs = indices_of(call, "the tensor of pairs", pairs, routes.rows());
  routes.places = indices_of(call, "the tensor of places", places, routes.rows());
  return routes;
}

std::tuple<Tensor, Tensor, Tensor> route(const Tensor& choices, int64_t experts) {
  Call call(choices);
  const Routes counts = routes_for(choices, experts);
  const auto empty = [&](const Shape& shape) {
    return torch::stable::new_empty(choices, shape, ScalarType::Int);
  };
  const Tensor ends = empty({experts});
  const Tensor pairs = empty({counts.rows()});
  const Tensor places = empty({counts.tokens, counts.slots});
  sort_choices(call, choices, routes_of(call, ends, pairs, places));
  return {ends, pairs, places};
}

/// `combine` if `to_tokens`, and else `dispatch`.
Tensor move(const Tensor& source, const std::optional<Tensor>& weights, const Tensor& ends,
            const Tensor& pairs, const Tensor& places, bool to_tokens) {
  const Call call(source);
  return (to_tokens ? combined : dispatched)(call, routes_of(call, ends, pairs, places), source,
                                             weights);
}

Tensor weights_gradient(const Tensor& rows, const Tensor& grad, ScalarType dtype,
                        const Tensor& ends, const Tensor& pairs, const Tensor& places) {
  const Call call(rows);
  call.check_device("the gradient", grad);
  const Routes routes = routes_of(call, ends, pairs, places);
  Tensor result = call.empty({routes.tokens, routes.slots}, dtype_of(dtype));
  routing::weights_gradient(call.context(), routes, matrix_of(rows), matrix_of(grad),
                            {result.data_ptr(), dtype_of(dtype), routes.rows()});
  return result;
}

}  // namespace

int32_t* indices_of(const Call& call, const char* name, const Tensor& tensor, int64_t count) {
  call.check_device(name, tensor);
  require(tensor.scalar_type() == ScalarType::Int, name, " must be int32");
  return static_cast<int32_t*>(buffer_of(name, tensor, count * int64_t{sizeof(int32_t)}));
}

Routes routes_for(const Tensor& choices, int64_t experts) {
  require(choices.dim() == 2,
          "the experts' indices must be a matrix of (tokens, chosen), but have ", choices.dim(),
          " dimensions");
  const Routes routes = {choices.size(0), choices.size(1), experts};
  routing::validate(routes);
  return routes;
}

void sort_choices(Call& call, const Tensor& choices, const Routes& routes) {
  call.check_device("the tensor of indices", choices);
  const Tensor flat = as_contiguous(choices);
  const Workspace room = call.workspace(routing::sort_workspace(call.target(), routes));
  if (flat.scalar_type() == ScalarType::Long) {
    routing::sort(call.context(), static_cast<const int64_t*>(flat.data_ptr()), routes, room);
  } else {
    require(flat.scalar_type() == ScalarType::Int, "the experts' indices must be int64 or int32");
    routing::sort(call.context(), static_cast<const int32_t*>(flat.data_ptr()), routes, room);
  }
}

Tensor dispatched(const Call& call, const Routes& routes, const Tensor& x,
                  const std::optional<Tensor>& weights) {
  const MatrixView from = matrix_of(x);
  Tensor rows = call.empty({routes.rows(), from.cols}, from.dtype);
  routing::dispatch(call.context(), routes, from, PairWeights(call, routes, weights).view,
                    matrix_of(rows));
  return rows;
}

Tensor combined(const Call& call, const Routes& routes, const Tensor& rows,
                const std::optional<Tensor>& weights) {
  const MatrixView from = matrix_of(rows);
  Tensor y = call.empty({routes.tokens, from.cols}, from.dtype);
  routing::combine(call.context(), routes, from, PairWeights(call, routes, weights).view,
                   matrix_of(y));
  return y;
}

Tensor gated(const Tensor& hidden, const std::optional<Tensor>& grad, int64_t activation,
             bool clamped, double alpha, double limit) {
  const Call call(hidden);
  const routing::Gate gate = {named(kFunctions, activation), clamped, alpha, limit};
  const MatrixView from = matrix_of(hidden);
  Tensor result = call.empty({from.rows, grad ? from.cols : from.cols / 2}, from.dtype);
  if (grad) {
    call.check_device("the gradient", *grad);
    routing::gate_gradient(call.context(), gate, from, matrix_of(*grad), matrix_of(result));
  } else {
    routing::gate(call.context(), gate, from, matrix_of(result));
  }
  return result;
}

constexpr Operator kOperators[] = {
    {"routing_sort(Tensor choices, int experts) -> (Tensor, Tensor, Tensor)", TORCH_BOX(&route)},
    {"routing_move(Tensor source, Tensor? weights, " THINLY_ROUTES ", bool to_tokens) -> Tensor",
     TORCH_BOX(&move)},
    {"routing_weights_gradient(Tensor rows, Tensor grad, ScalarType dtype, " THINLY_ROUTES
     ") -> Tensor",
     TORCH_BOX(&weights_gradient)},
    {"routing_gate(Tensor hidden, Tensor? grad, " THINLY_GATE ") -> Tensor", TORCH_BOX(&gated)},
};
THINLY_REGISTER(kOperators)

}  // namespace thinly::adapter
