// What `thinly.tune` has found fastest for SemiSparseLinear's products, in the whole process.
#pragma once

#include "torch/tensors.h"

namespace thinly::adapter {

/// An index into `two_four::sparse_plans`, or one of the two constants.
using Way = int64_t;
inline constexpr Way kPlanned = -1;
inline constexpr Way kExpanded = -2;

/// For x (tokens, in) times an (out, in) matrix, on x's device.
Way tuned_way(const Matrix& x, int64_t out_features);

}  // namespace thinly::adapter
