// The CUDA 2:4 kernels.
#pragma once

#include "core/two_four_kernels.h"

namespace thinly::cuda::two_four {

using namespace thinly::two_four;

void tile(const Context& context, const TileCall& call);
void unpack(const Context& context, const Packed& packed, const MutableMatrixView& dense);
void linear(const Context& context, const LinearCall& call);

inline constexpr thinly::two_four::Kernels kTable = {
    .tile = tile, .unpack = unpack, .linear = linear};

}  // namespace thinly::cuda::two_four
