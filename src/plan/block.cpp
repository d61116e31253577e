#include "plan/block.h"

#include <algorithm>

#include "core/check.h"

namespace thinly::cuda::block {
namespace {

int64_t copy_bytes(const Task& task, size_t operand) {
  const auto& [product, dtype, tokens, storage, encoding, fused, groups] = task.problem;
  if (storage.at(operand) != Storage::kOther) return 0;
  const int64_t features =
      (operand == 0) == task.is_linear() ? task.pattern.cols : task.pattern.rows;
  return task.is_linear() ? aligned_bytes(tokens, features, dtype)
                          : aligned_bytes(features, tokens, dtype);
}

/// For a tile of `lines` by `rows` that takes `cycles` for each unit of depth, when a
/// multiprocessor has `resident` of them to work on.
double microseconds(const Task& task, int lines, int64_t rows, double cycles, double job_cycles,
                    int resident = 1) {
  const Pattern& pattern = task.pattern;
  const int64_t tokens = task.problem.tokens;
  const int64_t block_rows = std::max<int64_t>(index_rows(pattern), 1);
  const int64_t parts = pattern.block_rows / rows;
  const double row_depth =
      static_cast<double>(pattern.kept * pattern.block_cols) / static_cast<double>(block_rows);
  const double jobs =
      static_cast<double>(block_rows * parts) *
      (task.is_linear() ? static_cast<double>(ceil_div(tokens, lines))
                        : row_depth / lines + (pattern.block_cols < lines ? 0.5 : 0));
  const double depth = task.is_linear() ? row_depth : static_cast<double>(tokens);
  const double waves = std::max(jobs / task.target.multiprocessors + 0.3, 1.0 * resident);
  const auto elements = static_cast<double>(tokens * (pattern.rows + pattern.cols) + pattern.slots);
  return kLaunchMicroseconds + std::max(task.running(1, waves * (depth * cycles + job_cycles)),
                                        task.moving(elements * task.element_bytes()));
}

std::optional<Estimate> estimate_few_tokens(const Task& task, int /*setting*/) {
  const auto& [target, pattern, problem] = task;
  if (pattern.format != Format::kBlock || problem.product != Product::kLinear ||
      pattern.column_major_blocks || !task.is_narrow() || problem.tokens > kFewTokens ||
      pattern.cols % 8 != 0) {
    return {};
  }
  // Every sixteen rows read their part of x from L2.
  const double bytes =
      2 * static_cast<double>(pattern.slots) * (1 + static_cast<double>(problem.tokens) / 32);
  return Estimate{kLaunchMicroseconds + task.moving(bytes), task.row_major_x_bytes()};
}

std::optional<Estimate> estimate_portable(const Task& task, int /*setting*/) {
  if (task.pattern.format != Format::kBlock) return {};
  const int64_t rows = smaller(task.pattern.block_rows, PortableTile::kMostRows);
  const auto height = static_cast<double>(rows);
  const double cycles = task.is_narrow() ? 16 + 0.24 * height : 50 + 2.3 * height;
  return Estimate{microseconds(task, PortableTile::kLines, rows, cycles, 1500, 2),
                  copy_bytes(task, 0) + (task.is_linear() ? 0 : copy_bytes(task, 1))};
}

std::optional<Estimate> estimate_hopper(const Task& task, int /*setting*/) {
  const auto& [target, pattern, problem] = task;
  // Its coordinates and its jobs are counted in 32 bits.
  if (pattern.format != Format::kBlock || target.backend != Backend::kHopper || !task.is_narrow() ||
      pattern.slots / kSmallestBlockSide > kMaxExtent ||
      index_rows(pattern) * ceil_div(problem.tokens, HopperTile::kLinearLines) > kMaxExtent / 2) {
    return {};
  }
  const int lines = task.is_linear() ? HopperTile::kLinearLines : HopperTile::kSampledLines;
  // L2 gives a multiprocessor 40 bytes a cycle, and less in short rows.
  const double loading = static_cast<double>(lines + pattern.block_rows) / 20 *
                         (pattern.block_cols == kSmallestBlockSide ? 2 : 1);
  const bool cleans = task.is_linear() && has_ragged_depth(pattern);
  const int64_t clean_bytes = cleans ? array_bytes(pattern.slots, task.element_bytes()) : 0;
  return Estimate{microseconds(task, lines, pattern.block_rows, std::max(loading, 11.5),
                               task.is_linear() ? 1500 : 5000) +
                      task.moving(2 * static_cast<double>(clean_bytes)),
                  copy_bytes(task, 0) + copy_bytes(task, 1) + clean_bytes};
}

}  // namespace

const Variants kFewTokensVariants = {
    Kernel::kGpuFewBlocks, 1, estimate_few_tokens,
    [](const Target&, int) { return std::string("few-tokens blocks"); }};

const Variants kPortableVariants = {
    Kernel::kPortableBlocks, 1, estimate_portable,
    [](const Target&, int) { return std::string("portable blocks"); }};

const Variants kHopperVariants = {Kernel::kHopperBlocks, 1, estimate_hopper,
                                  [](const Target&, int) { return std::string("hopper blocks"); }};

}  // namespace thinly::cuda::block
