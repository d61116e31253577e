// The boundary between the Hopper kernels and their host code. Each instance of the two function
// templates has a translation unit of its own.
#pragma once

#include <cuda.h>

#include "plan/hopper_tiles.h"
#include "thinly/fused.h"

namespace thinly::cuda::two_four::hopper {

/// What the main loop reads.
struct Operands {
  CUtensorMap x;
  const std::byte* values;
  const std::byte* metadata;
  const float* x_scale;  ///< The scales are for FP8 alone.
  const float* w_scale;
  VectorView bias;
  Schedule schedule;
  int slabs;
  int steps;
  int last_x_scale;  ///< Zero with one scale, and the last row where each has its own.
  int last_w_scale;
};

/// `y` must be row-major or column-major.
template <class T, bool kFp8>
void launch_product(const Context& context, const Operands& operands, int tile, bool x_row_major,
                    const MutableMatrixView& y);

/// For FP8 operands. `y` may have any strides.
void launch_fp32_product(const Context& context, const Operands& operands, int tile,
                         const MutableMatrixView& y);

/// `partial_sums` has a PartialSums buffer for each output whose sums are wanted.
template <class T, bool kFp8>
void launch_fused(const Context& context, const Operands& operands, const fused::Epilogue& epilogue,
                  const std::array<float*, 2>& partial_sums);

/// The blocks to launch.
int persistent_blocks(const Schedule& schedule);

}  // namespace thinly::cuda::two_four::hopper
