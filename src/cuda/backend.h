// The CUDA back ends. A build without nvcc links absent.cpp instead.
#pragma once

#include "core/kernels.h"
#include "core/small_gradients.h"

namespace thinly::cuda {

Target current_target();

bool is_capturing(void* stream);
void wait_for(void* stream);

const Kernels& kernels();

void small_gradients(const Context& context, const thinly::two_four::SmallGradients& call);

}  // namespace thinly::cuda
