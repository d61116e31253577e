// How the routing of a mixture of experts crosses from Python.
#pragma once

#include "thinly/routing.h"
#include "torch/tensors.h"

#define THINLY_GATE "int activation, bool clamped, float alpha, float limit"

namespace thinly::adapter {

/// A contiguous vector of int32 on the call's device.
int32_t* indices_of(const Call& call, const char* name, const Tensor& tensor, int64_t count);

/// The counts of the routes for `choices`, a matrix of each token's experts.
routing::Routes routes_for(const Tensor& choices, int64_t experts);

/// Fills in their arrays.
void sort_choices(Call& call, const Tensor& choices, const routing::Routes& routes);

/// The weighted sum of each token's rows.
Tensor combined(const Call& call, const routing::Routes& routes, const Tensor& rows,
                const std::optional<Tensor>& weights);

Tensor dispatched(const Call& call, const routing::Routes& routes, const Tensor& x,
                  const std::optional<Tensor>& weights);

/// The gate's result, or with `grad` the gradient of its input.
Tensor gated(const Tensor& hidden, const std::optional<Tensor>& grad, int64_t activation,
             bool clamped, double alpha, double limit);

}  // namespace thinly::adapter
