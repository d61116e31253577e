#pragma once

#include "thinly/sparse.h"

namespace thinly::sparse {

/// Checks that a pattern's sizes agree with each other.
void check_sizes(const Pattern& pattern);

/// The same, and that its arrays are present. Reads none of them.
void check_pattern(const Pattern& pattern);

}  // namespace thinly::sparse
