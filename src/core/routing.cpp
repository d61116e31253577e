// Validation and dispatch of the passes around a grouped product.
#include "thinly/routing.h"

#include "core/check.h"
#include "core/kernels.h"
#include "formats/routing_rule.h"

namespace thinly::routing {
namespace {

void check_array(const char* name, const void* array, int64_t count, int64_t bytes = 4) {
  require(count == 0 || (array != nullptr && is_aligned(array, bytes)), name,
          " are missing, or not aligned to their elements");
}

void check_routes(const Routes& routes) {
  validate(routes);
  check_array("the ends", routes.ends, routes.experts);
  check_array("the pairs", routes.pairs, routes.rows());
  check_array("the places", routes.places, routes.rows());
}

void run_sort(const Context& context, const SortCall& call) {
  check_routes(call.routes);
  check_array("the choices", call.choices, call.routes.rows(), call.wide ? 8 : 4);
  check_workspace(call.workspace, sort_workspace(target_of(context.device), call.routes));
  kernels_of(context.device).sort_pairs(context, call);
}

void check_operand(const Context& context, const char* name, const MatrixView& matrix, int64_t rows,
                   int64_t cols, DType dtype) {
  check_matrix(context, name, matrix);
  check_shape(name, matrix, rows, cols);
  check_dtype(name, matrix.dtype, dtype);
}

/// Checks a matrix of tokens, its rows and their weights.
void check_routed(const Context& context, const Routes& routes, const MatrixView& tokens,
                  const MatrixView& rows, const VectorView& weights) {
  check_routes(routes);
  check_operand(context, "the matrix of tokens", tokens, routes.tokens, rows.cols, rows.dtype);
  check_operand(context, "the matrix of rows", rows, routes.rows(), rows.cols, rows.dtype);
  check_per_feature(context, "the vector of weights", weights, routes.rows());
}

void check_gate(const Context& context, const Gate& gate, const MatrixView& hidden,
                const MatrixView& result) {
  require(
      gate.activation >= fused::Activation::kGelu && gate.activation <= fused::Activation::kSilu,
      "unknown activation ", static_cast<int>(gate.activation));
  require(!gate.clamped || gate.limit >= 0, "the gate's limit is ", gate.limit,
          ", but must be 0 or more");
  check_matrix(context, "the gate's input", hidden);
  require(hidden.cols % 2 == 0, "a gate takes two halves, but its input has ", hidden.cols,
          " columns");
  check_operand(context, "the gate's result", result, hidden.rows, hidden.cols / 2, hidden.dtype);
}

template <class Void>
BasicMatrixView<Void> half_of(const Gate& gate, BasicMatrixView<Void> hidden, int half) {
  if (gate.clamped || hidden.empty()) return hidden;
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  hidden.cols /= 2;
  hidden.data = static_cast<Byte*>(hidden.data) +
                half * hidden.cols * hidden.col_stride * size_of(hidden.dtype);
  return hidden;
}

/// Runs over the rows and columns of `like`.
void run(const Context& context, PassCall call, const MatrixView& like) {
  if (call.pass == Pass::kWeightsGradient ? like.rows == 0 : like.empty()) return;
  call.dtype = like.dtype;
  call.rows = like.rows;
  call.cols = like.cols;
  call.in_vectors = like.cols % kRun == 0;
  for (const MatrixView& matrix : std::initializer_list<MatrixView>{
           call.from[0], call.from[1], call.from[2], call.to[0], call.to[1]}) {
    if (!matrix.empty() && storage_of(matrix) != Storage::kRowMajor) call.in_vectors = false;
  }
  kernels_of(context.device).routing_pass(context, call);
}

}  // namespace

void validate(const Routes& routes) {
  check_sides("the matrix of choices", routes.tokens, routes.slots);
  require(routes.rows() <= kMaxExtent, routes.tokens, " tokens with ", routes.slots,
          " experts each are too many for one call");
  require(routes.experts > 0 && routes.experts <= kMostExperts, "there are ", routes.experts,
          " experts, but there must be between 1 and ", kMostExperts);
}

int64_t sort_workspace(const Target& target, const Routes& routes) {
  validate(routes);
  return (target.is_cpu() ? 1 : kMostSortBlocks) * (routes.experts + 1) * int64_t{sizeof(int32_t)};
}

void sort(const Context& context, const int64_t* choices, const Routes& routes,
          Workspace workspace) {
  run_sort(context, {choices, true, routes, workspace});
}

void sort(const Context& context, const int32_t* choices, const Routes& routes,
          Workspace workspace) {
  run_sort(context, {choices, false, routes, workspace});
}

void dispatch(const Context& context, const Routes& routes, const MatrixView& x,
              const VectorView& weights, const MutableMatrixView& rows) {
  check_routed(context, routes, x, rows, weights);
  run(context,
      {.pass = Pass::kDispatch, .routes = routes, .weights = weights, .from = {x}, .to = {rows}},
      rows);
}

void combine(const Context& context, const Routes& routes, const MatrixView& rows,
             const VectorView& weights, const MutableMatrixView& y) {
  check_routed(context, routes, y, rows, weights);
  run(context,
      {.pass = Pass::kCombine, .routes = routes, .weights = weights, .from = {rows}, .to = {y}}, y);
}

void weights_gradient(const Context& context, const Routes& routes, const MatrixView& rows,
                      const MatrixView& grad, const MutableVectorView& of_weights) {
  check_routed(context, routes, grad, rows, of_weights);
  require(rows.rows == 0 || of_weights.data != nullptr, "the weights' gradient has no room");
  run(context,
      {.pass = Pass::kWeightsGradient,
       .routes = routes,
       .of_weights = of_weights,
       .from = {rows, grad},
       .to = {}},
      rows);
}

void clear_ungrouped(const Context& context, const sparse::Groups& groups,
                     const MutableMatrixView& y) {
  check_matrix(context, "y", y);
  require(groups.count >= 0 && groups.count <= kMaxExtent, "there are ", groups.count, " groups");
  check_array("the ends", groups.ends, groups.count);
  run(context, {.pass = Pass::kClear, .groups = groups, .from = {}, .to = {y}}, y);
}

void gate(const Context& context, const Gate& gate, const MatrixView& hidden,
          const MutableMatrixView& result) {
  check_gate(context, gate, hidden, result);
  run(context,
      {.pass = Pass::kGate,
       .gate = gate,
       .from = {half_of(gate, hidden, 0), half_of(gate, hidden, 1)},
       .to = {result}},
      result);
}

void gate_gradient(const Context& context, const Gate& gate, const MatrixView& hidden,
                   const MatrixView& grad, const MutableMatrixView& of_hidden) {
  check_gate(context, gate, hidden, grad);
  check_operand(context, "the gradient", of_hidden, hidden.rows, hidden.cols, hidden.dtype);
  run(context,
      {.pass = Pass::kGateGradient,
       .gate = gate,
       .from = {half_of(gate, hidden, 0), half_of(gate, hidden, 1), grad},
       .to = {half_of(gate, of_hidden, 0), half_of(gate, of_hidden, 1)}},
      grad);
}

}  // namespace thinly::routing
