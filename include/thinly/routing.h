// What lies around the grouped products of a mixture of experts: sorting the tokens by expert, the
// gate between the two products, and the weighted sum back. On a GPU the host waits for none of
// them, and each result is the same from run to run.
#pragma once

#include "thinly/sparse.h"

namespace thinly::routing {

inline constexpr int64_t kMostExperts = 4096;

/// Each token chooses `slots` experts, and a *pair* is token * slots + slot. Sorted by expert, and
/// otherwise in their order, the pairs are the *rows* of a grouped product. A pair whose expert is
/// out of range is *unrouted*, and its row lies past the last end.
///
/// The arrays lie on the operation's device. An entry of `pairs` or `places` that is out of range
/// counts as unrouted.
struct Routes {
  int64_t tokens = 0;
  int64_t slots = 0;
  int64_t experts = 0;
  int32_t* ends = nullptr;    ///< For each expert, as in `sparse::Groups`.
  int32_t* pairs = nullptr;   ///< Each row's pair, or -1 if it is unrouted.
  int32_t* places = nullptr;  ///< Each pair's row, or -1.

  constexpr int64_t rows() const { return tokens * slots; }
  constexpr sparse::Groups groups() const { return {experts, ends}; }
};

/// Throws unless the counts are in range. It reads no array.
void validate(const Routes& routes);

int64_t sort_workspace(const Target& target, const Routes& routes);

/// Fills in the arrays of `routes`, from each pair's expert.
void sort(const Context& context, const int64_t* choices, const Routes& routes,
          Workspace workspace);
void sort(const Context& context, const int32_t* choices, const Routes& routes,
          Workspace workspace);

// `weights` has a number for each pair, in any dtype. If it is absent, they are all one. For the
// same weights, `dispatch` and `combine` are each other's gradients.

/// Gives each row its token of x times its weight, and unrouted rows zero.
void dispatch(const Context& context, const Routes& routes, const MatrixView& x,
              const VectorView& weights, const MutableMatrixView& rows);

/// Gives each token the weighted sum of its routed rows, added in fp32 or better, slot by slot.
void combine(const Context& context, const Routes& routes, const MatrixView& rows,
             const VectorView& weights, const MutableMatrixView& y);

/// The gradient of those weights: each pair's row times its token of `grad`, or zero if unrouted.
void weights_gradient(const Context& context, const Routes& routes, const MatrixView& rows,
                      const MatrixView& grad, const MutableVectorView& of_weights);

/// Writes zero to the rows that a grouped product leaves unwritten.
void clear_ungrouped(const Context& context, const sparse::Groups& groups,
                     const MutableMatrixView& y);

/// f(gate) * up, where gate is the first half of a row and up the second.
struct Gate {
  fused::Activation activation = fused::Activation::kSilu;

  /// gpt-oss's form instead. Gate and up take turns, and with g = min(gate, limit), the result is
  /// g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + 1).
  bool clamped = false;
  double alpha = 1;
  double limit = 0;
};

/// `result` has half the columns of `hidden`.
void gate(const Context& context, const Gate& gate, const MatrixView& hidden,
          const MutableMatrixView& result);

void gate_gradient(const Context& context, const Gate& gate, const MatrixView& hidden,
                   const MatrixView& grad, const MutableMatrixView& of_hidden);

}  // namespace thinly::routing
