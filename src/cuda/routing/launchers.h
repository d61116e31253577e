// The CUDA kernels around a grouped product.
#pragma once

#include "core/kernels.h"

namespace thinly::cuda {

void sort_pairs(const Context& context, const routing::SortCall& call);
void routing_pass(const Context& context, const routing::PassCall& call);

}  // namespace thinly::cuda
