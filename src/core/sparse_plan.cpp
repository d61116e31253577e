// Which kernel runs a product on a fixed pattern.
#include "core/check.h"
#include "core/sparse_pattern.h"
#include "core/sparse_planners.h"
#include "formats/portability.h"

namespace thinly::sparse {
namespace {

void check_problem(const Target& target, const Pattern& pattern, const Problem& problem) {
  check_sizes(pattern);
  require(problem.tokens >= 0 && problem.tokens <= kMaxExtent, "there are ", problem.tokens,
          " tokens, but there must be between 0 and ", kMaxExtent);
  require(target.is_cpu() || target.multiprocessors > 0, "the GPU has no multiprocessors");
  require(!pattern.flipped || (!target.is_cpu() && size_of(problem.dtype) == 2 &&
                               problem.product == Product::kLinear),
          "a flipped pattern serves only `linear`, on a GPU and in 16 bits: use transpose");
}

}  // namespace

int64_t conversion_workspace(const Target& target, const Pattern& pattern) {
  if (pattern.format != Format::kBitmask || !target.is_cpu()) return 0;
  return round_up((pattern.rows + 1) * int64_t{sizeof(int64_t)}, kBufferAlignment);
}

Plan plan(const Target& target, const Pattern& pattern, const Problem& problem) {
  check_problem(target, pattern, problem);
  return (target.is_cpu() ? cpu_plan : gpu_plan)(target, pattern, problem);
}

Plan sparse_plan(const Target& target, const Pattern& pattern, const Problem& problem) {
  check_problem(target, pattern, problem);
  if (target.is_cpu()) return cpu_sparse_plan(target, pattern, problem);
  if (const auto best = gpu_sparse_plan(target, pattern, problem)) return *best;
  reject("no sparse kernel: a GPU takes neither float64 nor 2^31 entries");
}

std::vector<Plan> sparse_plans(const Target& target, const Pattern& pattern,
                               const Problem& problem) {
  check_problem(target, pattern, problem);
  if (target.is_cpu()) return {cpu_sparse_plan(target, pattern, problem)};
  return gpu_sparse_plans(target, pattern, problem);
}

Plan plan_with(const Target& target, const Pattern& pattern, const Problem& problem, Kernel kernel,
               int setting) {
  check_problem(target, pattern, problem);
  const std::optional<Plan> found = target.is_cpu()
                                        ? cpu_sparse_plan(target, pattern, problem)
                                        : gpu_plan_with(target, pattern, problem, kernel, setting);
  if (found && found->kernel == kernel && found->setting == setting) return *found;
  require(!found || !found->needs_csr,
          "this product needs the pattern as CSR: pass it through to_csr");
  reject("the plan was made for another device or problem");
}

std::string describe(const Target& target, const Plan& plan) {
  if (plan.kernel == Kernel::kExpand) return "expand";
  return target.is_cpu() ? name_of(target.backend) : describe_gpu(target, plan);
}

}  // namespace thinly::sparse
