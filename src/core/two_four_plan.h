#pragma once

#include "thinly/two_four.h"

namespace thinly::two_four {

/// Throws unless `plan` can run `problem` on `target`. Returns the workspace that it needs there.
int64_t check_plan(const Target& target, const Problem& problem, const Plan& plan);

}  // namespace thinly::two_four
