// Which kernel runs a product: of those that can, the one with the lowest estimate.
#include <algorithm>

#include "core/check.h"
#include "core/sparse_pattern.h"
#include "plan/block.h"
#include "plan/cpu.h"
#include "plan/csr.h"
#include "plan/few_tokens.h"
#include "plan/groups.h"
#include "plan/in_place.h"
#include "plan/packed.h"

namespace thinly::sparse {
namespace {

std::span<const Variants* const> kernels_for(const Target& target) {
  static constexpr std::array kCpu = {&cpu::kFewTokensVariants, &cpu::kPanelsVariants,
                                      &cpu::kGroupsVariants};
  static constexpr std::array kGpu = {
      &cuda::kRowsVariants,
      &cuda::kGapsVariants,
      &cuda::kFewBitmaskVariants,
      &cuda::kFewTwoFourVariants,
      &cuda::two_four::in_place::kHopperVariants,
      &cuda::two_four::in_place::kPortableVariants,
      &cuda::kGroupsVariants,
      &cuda::kPackingVariants,
      &cuda::kPackedVariants,
      &cuda::kFusedVariants,
      &cuda::unstructured::kCsrVariants,
      &cuda::block::kFewTokensVariants,
      &cuda::block::kPortableVariants,
      &cuda::block::kHopperVariants,
  };
  if (target.is_cpu()) return kCpu;
  return kGpu;
}

const Variants* variants_of(const Target& target, Kernel kernel, int setting) {
  for (const Variants* variants : kernels_for(target)) {
    if (variants->kernel == kernel && setting >= 0 && setting < variants->settings) return variants;
  }
  return nullptr;
}

Task checked_task(const Target& target, Pattern pattern, const Problem& problem) {
  check_sizes(pattern);
  check_arithmetic("the problem", problem.dtype);
  require(problem.tokens >= 0 && problem.tokens <= kMaxExtent, "there are ", problem.tokens,
          " tokens, but there must be between 0 and ", kMaxExtent);
  require(target.is_cpu() || target.multiprocessors > 0, "the GPU has no multiprocessors");
  const bool forward = problem.product == Product::kLinear;
  const bool packed = pattern.format == Format::kPacked;
  require(!pattern.flipped || (!target.is_cpu() && size_of(problem.dtype) == 2 && forward),
          "a flipped pattern serves only `linear`, on a GPU and in 16 bits: use transpose");
  require(!packed || forward, "a packed matrix serves only `linear`: pack its transpose too");
  require(packed || !problem.fused, "only a packed matrix takes an epilogue");
  require(problem.encoding == Encoding::kPlain || (problem.encoding == Encoding::kFp8 && packed) ||
              (problem.encoding == Encoding::kFp8Rows && pattern.format == Format::kTwoFour &&
               !pattern.flipped && forward),
          "float8 values serve only `linear`, packed or on an unflipped 2:4 pattern");
  check_groups(pattern, problem.groups);
  require(problem.groups == 0 || forward, "groups serve only `linear`");
  // The CPU's `Room` turns the pattern itself.
  if (problem.product == Product::kTransposed && !target.is_cpu()) {
    std::swap(pattern.rows, pattern.cols);
    std::swap(pattern.block_rows, pattern.block_cols);
  }
  return {target, pattern, problem};
}

/// What rules out every kernel, or null.
const char* obstacle(const Task& task) {
  if (task.pattern.format == Format::kPacked) return cuda::packed_obstacle(task);
  const bool wide = !task.target.is_cpu() && task.problem.dtype == DType::kFloat64;
  return wide ? "no GPU kernel takes float64" : nullptr;
}

const char* why_no_kernel(const Task& task) {
  const char* reason = obstacle(task);
  return reason != nullptr ? reason
                           : "no GPU kernel takes this encoding at this size, or 2^31 entries";
}

struct Candidate {
  Plan plan;
  double microseconds;
};

std::optional<Candidate> candidate(Task task, const Variants& variants, int setting) {
  if (obstacle(task) != nullptr) return {};
  if (variants.grouping == (task.is_grouped() ? Grouping::kNever : Grouping::kAlways)) return {};
  int64_t passes = 1;
  if (cuda::runs_in_passes(variants.kernel) && task.problem.tokens > cuda::kFewTokens) {
    passes = ceil_div(task.problem.tokens, cuda::kFewTokens);
    if (passes > cuda::kMostPasses) return {};
    task.problem.tokens = cuda::kFewTokens;
  }
  const std::optional<Estimate> estimate = variants.estimate(task, setting);
  if (!estimate) return {};
  return Candidate{{variants.kernel, estimate->needs_csr, estimate->workspace_bytes, nullptr,
                    setting, variants.kernel == Kernel::kGpuGaps},
                   estimate->microseconds * static_cast<double>(passes)};
}

/// The fastest first.
std::vector<Candidate> candidates(const Task& task) {
  std::vector<Candidate> all;
  for (const Variants* variants : kernels_for(task.target)) {
    for (int setting = 0; setting < variants->settings; ++setting) {
      if (const auto found = candidate(task, *variants, setting)) all.push_back(*found);
    }
  }
  std::ranges::stable_sort(all, {}, &Candidate::microseconds);
  return all;
}

bool dense_is_faster(const Task& task, double microseconds) {
  const auto& [target, pattern, problem] = task;
  if (pattern.format == Format::kPacked) return false;
  if (target.is_cpu()) return !cpu::sparse_is_faster(task);
  // Where Hopper's 2:4 product applies, expanding gains little even at its best.
  if (target.backend == Backend::kHopper && pattern.format == Format::kTwoFour &&
      task.is_narrow() && problem.product == Product::kLinear) {
    return false;
  }
  const auto tokens = static_cast<double>(problem.tokens);
  const double dense = task.size() * task.element_bytes();
  const double operands =
      tokens * static_cast<double>(pattern.rows + pattern.cols) * task.element_bytes();
  const double values = static_cast<double>(pattern.slots) * task.element_bytes();
  return 2 * cuda::kLaunchMicroseconds + task.moving(dense + values) +
             std::max(task.multiplying(task.size() * tokens), task.moving(dense + operands)) <
         microseconds;
}

}  // namespace

double Task::moving(double bytes) const {
  return bytes / ((target.backend == Backend::kHopper ? 22e3 : 15e3) * target.multiprocessors);
}

double Task::multiplying(double products) const {
  const double narrow = target.backend == Backend::kHopper ? 2.8e6 : 1.2e6;
  return products / ((is_narrow() ? narrow : narrow / 14) * target.multiprocessors);
}

double Task::running(int64_t jobs, double cycles) const {
  const auto waves = static_cast<double>(ceil_div(jobs, target.multiprocessors));
  return waves * cycles / (target.backend == Backend::kHopper ? 1800 : 1400);
}

int64_t conversion_workspace(const Target& target, const Pattern& pattern) {
  if (pattern.format != Format::kBitmask || !target.is_cpu()) return 0;
  return round_up((pattern.rows + 1) * int64_t{sizeof(int64_t)}, kBufferAlignment);
}

Key key_of(const Target& target, const Pattern& pattern, const Problem& problem) {
  const auto nibbles = [](auto... parts) {
    int64_t word = 0;
    ((word = word << 4 | (static_cast<int64_t>(parts) & 15)), ...);
    return word;
  };
  return {{nibbles(target.backend, target.timed, pattern.format, pattern.sources != nullptr,
                   pattern.column_major_blocks, pattern.flipped, problem.product, problem.dtype,
                   problem.storage[0], problem.storage[1], problem.encoding, problem.fused),
           int64_t{target.multiprocessors} << 32 ^ pattern.block_rows << 16 ^ pattern.block_cols,
           pattern.rows, pattern.cols, pattern.kept, pattern.slots, problem.tokens,
           problem.groups}};
}

size_t Key::Hash::operator()(const Key& key) const {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(key.words.data()), sizeof(key.words)});
}

bool may_expand(const Pattern& pattern, const Problem& problem) {
  const bool too_large =
      pattern.format == Format::kCsr && pattern.rows * pattern.cols > kMostExpanded;
  return !too_large && !pattern.flipped && problem.encoding == Encoding::kPlain && !problem.fused &&
         problem.groups == 0;
}

Plan plan(const Target& target, const Pattern& pattern, const Problem& problem) {
  const Task task = checked_task(target, pattern, problem);
  const std::vector<Candidate> all = candidates(task);
  if (all.empty()) return {.reason = why_no_kernel(task)};
  auto [best, microseconds] = all.front();
  if (!may_expand(pattern, problem)) return best;
  if (dense_is_faster(task, microseconds)) {
    return {.reason = "it keeps so many weights that a dense product is faster"};
  }
  best.untimed = !target.timed;
  return best;
}

Plan sparse_plan(const Target& target, const Pattern& pattern, const Problem& problem) {
  const Task task = checked_task(target, pattern, problem);
  const std::vector<Candidate> all = candidates(task);
  require(!all.empty(), "no sparse kernel: ", why_no_kernel(task));
  return all.front().plan;
}

std::vector<Plan> sparse_plans(const Target& target, const Pattern& pattern,
                               const Problem& problem) {
  const std::vector<Candidate> all = candidates(checked_task(target, pattern, problem));
  std::vector<Plan> plans(all.size());
  std::ranges::transform(all, plans.begin(), &Candidate::plan);
  return plans;
}

Plan plan_with(const Target& target, const Pattern& pattern, const Problem& problem, Kernel kernel,
               int setting) {
  const Task task = checked_task(target, pattern, problem);
  if (const char* reason = obstacle(task)) reject("no sparse kernel: ", reason);
  const Variants* variants = variants_of(target, kernel, setting);
  const auto found = variants == nullptr ? std::nullopt : candidate(task, *variants, setting);
  if (!found) reject("the plan was made for another device or problem");
  return found->plan;
}

std::string describe(const Target& target, const Plan& plan) {
  if (plan.kernel == Kernel::kExpand) return "expand";
  const Variants* variants = variants_of(target, plan.kernel, plan.setting);
  return variants == nullptr ? "unknown" : variants->describe(target, plan.setting);
}

}  // namespace thinly::sparse
