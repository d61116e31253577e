// The boundary between the in-place Hopper kernels and their host code. Each instance of
// `launch_product` has a translation unit of its own.
#pragma once

#include <cuda.h>

#include "plan/in_place.h"

namespace thinly::cuda::two_four::in_place {

/// What the main loop reads.
struct Operands {
  CUtensorMap values;
  CUtensorMap bits;
  CUtensorMap x;
  MatrixView unrounded_x;     ///< In place of `x`, where the product rounds it.
  const float* token_scales;  ///< The scales are for FP8 alone.
  const float* row_scales;
  VectorView bias;
  Schedule schedule;
  const int32_t* ends;
  int groups;    ///< Zero if there are none.
  int rows;      ///< Of all groups.
  int features;  ///< The rows of one.
  int tokens;
  int chunks;
};

/// `Operand` is the type of the values.
template <class Operand>
void launch_product(const Context& context, const Operands& operands, int tile,
                    const MutableMatrixView& y);

}  // namespace thinly::cuda::two_four::in_place
