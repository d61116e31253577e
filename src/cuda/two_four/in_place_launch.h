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

  // The TMA takes longer to fill a row past the edge with zeros than to load one. So a box of x has
  // no more rows than x, and a tile at an edge moves back to overlap its neighbour, whose results
  // it repeats bit for bit.
  int x_rows;  ///< That one box, or a pair of shared ones, brings.
  int last_token;
  int last_slab;
};

/// `Operand` is the type of the values.
template <class Operand>
void launch_product(const Context& context, const Operands& operands, int tile,
                    const MutableMatrixView& y);

}  // namespace thinly::cuda::two_four::in_place
