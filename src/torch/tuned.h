// The process's one store of plans, and of what timing has found fastest.
#pragma once

#include <string>

#include "thinly/sparse.h"
#include "torch/tensors.h"

namespace thinly::adapter {

/// Made once and looked up afterwards. It is the choice of `thinly.tune` where there is one.
sparse::Plan planned(const Call& call, const sparse::Pattern& pattern,
                     const sparse::Problem& problem);

/// Makes a kernel's name, or "expand", the plan for a product. No way gives it back to the planner,
/// and no product gives all back.
void choose(const std::string& product, const std::string& way);

}  // namespace thinly::adapter
