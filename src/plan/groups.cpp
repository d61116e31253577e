#include "plan/groups.h"

#include <algorithm>

#include "plan/cpu_panels.h"
#include "thinly/fp8.h"

namespace thinly::cpu {
namespace {

using namespace sparse;

/// Room for any count of tokens up to a part's: whole panels, widened, and a scale for each token.
std::optional<Estimate> estimate_groups(const Task& task, int /*setting*/) {
  const auto& [target, pattern, problem] = task;
  const int64_t wide = wide_bytes(problem.dtype);
  const int64_t panel = long_line_vectors(target.backend) * vector_bytes(target.backend) / wide;
  const int64_t tokens = round_up(smaller(problem.tokens, kGroupPartTokens), panel);
  return Estimate{0, tokens * wide * (round_up(pattern.cols, kWordCols) + 1)};
}

}  // namespace

const Variants kGroupsVariants = {
    Kernel::kCpuGroups, 1, estimate_groups,
    [](const Target& target, int) { return std::string(name_of(target.backend)) + " groups"; },
    Grouping::kAlways};

}  // namespace thinly::cpu

namespace thinly::cuda {
namespace {

std::optional<Estimate> estimate_groups(const Task& task, int setting) {
  const auto& [target, pattern, problem] = task;
  const bool quantised = problem.encoding == Encoding::kFp8Rows;
  if (setting > 0 && !quantised && !task.is_narrow()) return {};
  const int64_t busy = std::clamp<int64_t>(problem.tokens, 1, problem.groups);
  const int64_t tiles = busy * ceil_div(ceil_div(problem.tokens, busy), 16 << setting);
  const double bytes = static_cast<double>(tiles) * static_cast<double>(task.features()) *
                       static_cast<double>(pattern.cols);
  // Hopper's own kernel wins wherever it runs.
  const double handicap = target.backend == Backend::kHopper ? 1e6 : 0;
  return Estimate{handicap + task.moving(bytes * (1 + 0.2 * setting)),
                  quantised ? array_bytes(problem.tokens, fp8::row_bytes(pattern.cols)) +
                                  array_bytes(problem.tokens, sizeof(float))
                            : task.row_major_x_bytes()};
}

std::string describe_groups(const Target& /*target*/, int setting) {
  return setting == 0 ? "portable groups 32x16" : "portable groups 64x32";
}

}  // namespace

const Variants kGroupsVariants = {Kernel::kPortableGroups, 2, estimate_groups, describe_groups,
                                  Grouping::kAlways};

}  // namespace thinly::cuda
