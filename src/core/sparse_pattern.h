#pragma once

#include "thinly/sparse.h"

namespace thinly::sparse {

/// Checks that a pattern's sizes agree with each other.
void check_sizes(const Pattern& pattern);

/// The same, and that its arrays are present. Reads none of them.
void check_pattern(const Pattern& pattern);

/// That the pattern can be the weight of so many `Groups`, which may be none.
void check_groups(const Pattern& pattern, int64_t count);

}  // namespace thinly::sparse
