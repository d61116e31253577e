// Which kernel runs a product on a fixed pattern.
#include "core/check.h"
#include "core/sparse_pattern.h"
#include "core/sparse_planners.h"
#include "formats/portability.h"

namespace thinly::sparse {
namespace {

constexpr const char* kNoGpuKernel = "fixed patterns have no GPU kernel";

}  // namespace

int64_t conversion_workspace(const Target& /*target*/, const Pattern& pattern) {
  if (pattern.format != Format::kBitmask) return 0;
  return round_up((pattern.rows + 1) * int64_t{sizeof(int64_t)}, kBufferAlignment);
}

Plan sparse_plan(const Target& target, const Pattern& pattern, const Problem& problem) {
  check_sizes(pattern);
  require(problem.tokens >= 0 && problem.tokens <= kMaxExtent, "there are ", problem.tokens,
          " tokens, but there must be between 0 and ", kMaxExtent);
  require(target.is_cpu(), "no sparse kernel: ", kNoGpuKernel);
  return cpu_sparse_plan(target, pattern, problem);
}

Plan plan(const Target& target, const Pattern& pattern, const Problem& problem) {
  check_sizes(pattern);
  if (!target.is_cpu()) return {.reason = kNoGpuKernel};
  return cpu_plan(target, pattern, problem);
}

}  // namespace thinly::sparse
