#pragma once

#include "core/two_four_kernels.h"

namespace thinly::cuda::two_four::hopper {

/// Runs the kernel on an x and a y that the TMA can address. Each T has its own translation unit.
template <class T>
void launch_product(const Context& context, const thinly::two_four::LinearCall& call);

}  // namespace thinly::cuda::two_four::hopper
