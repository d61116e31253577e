// The grouped products that run everywhere: the CPU's, and that of any GPU.
#pragma once

#include "plan/variants.h"

namespace thinly::cpu {

/// The CPU takes a group's tokens in parts of at most so many, which bounds its workspace.
inline constexpr int64_t kGroupPartTokens = 256;

extern const sparse::Variants kGroupsVariants;

}  // namespace thinly::cpu

namespace thinly::cuda {

/// Setting 0 has tiles of 32 rows by 16 tokens, and setting 1 of 64 by 32.
extern const Variants kGroupsVariants;

}  // namespace thinly::cuda
