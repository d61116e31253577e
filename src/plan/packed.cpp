#include "plan/packed.h"

#include <algorithm>

#include "core/check.h"
#include "formats/fp8_layout.h"
#include "plan/column_sums.h"

namespace thinly::cuda {
namespace {

using namespace two_four::hopper;

bool has_long_sums(const Task& task) {
  return task.problem.encoding == Encoding::kFp8 && task.pattern.cols > fp8::kLongestPlainSum;
}

/// Fitted to an H200.
double hopper_cycles(const Task& task, int setting) {
  const Tile tile = kTiles.at(tile_index(setting));
  const Schedule schedule = schedule_of(task.problem.tokens, task.pattern.rows, setting);
  const int clusters = task.target.multiprocessors / schedule.cluster();

  // A step has two MMAs for each slab, which read two tokens a cycle from shared memory.
  // In FP8, where a step waits for the one before it, a second slab costs more than that.
  const bool in_fp8 = task.problem.encoding == Encoding::kFp8;
  const double mma = 2.0 * tile.slabs * tile.tokens + 170 + (in_fp8 ? 160 * (tile.slabs - 1) : 0);
  const double x_bytes = tile.tokens * (schedule.sharing == Sharing::kX ? 64.0 : 128.0);
  const double w_bytes = tile.rows() * (schedule.sharing == Sharing::kWeights ? 36.0 : 72.0);
  const double step = mma + (x_bytes + w_bytes) / 200;
  const double epilogue = (tile.rows() + 100) * tile.tokens / 20.0;
  const auto steps =
      static_cast<double>(ceil_div(task.pattern.cols, in_fp8 ? 2 * kRecordSide : kRecordSide));

  // The card runs at its power limit, so what idle blocks save in the last wave partly comes back.
  const double waves = 0.6 * ceil_div(schedule.jobs(), clusters) + 0.4 * schedule.jobs() / clusters;
  return waves * (steps * step + epilogue);
}

/// The product alone, in whichever form the weight came.
std::optional<Estimate> estimate_product(const Task& task, int setting) {
  const auto& [target, pattern, problem] = task;
  if (target.backend == Backend::kPortable) {
    // Its loads need row-major tokens, and its stores take any layout.
    if (setting > 0) return {};
    return Estimate{task.multiplying(task.size() * static_cast<double>(problem.tokens)),
                    task.row_major_x_bytes()};
  }
  if (sharing_of(setting) != Sharing::kNothing && target.multiprocessors < 2) return {};
  if (has_long_sums(task) && !kTiles.at(tile_index(setting)).carries()) return {};
  // The TMA needs 16-byte alignment. An x or y without it goes through a row-major copy.
  const auto copy_bytes = [&](size_t operand, int64_t features) {
    return task.problem.storage.at(operand) == Storage::kOther
               ? aligned_bytes(task.problem.tokens, features, task.problem.dtype)
               : 0;
  };
  return Estimate{task.running(1, hopper_cycles(task, runnable_setting(problem, setting))),
                  copy_bytes(0, pattern.cols) + copy_bytes(1, pattern.rows)};
}

std::optional<Estimate> estimate_packed(const Task& task, int setting) {
  if (task.pattern.format != Format::kPacked || task.problem.fused) return {};
  return estimate_product(task, setting);
}

std::optional<Estimate> estimate_fused(const Task& task, int /*setting*/) {
  const auto& [target, pattern, problem] = task;
  if (!problem.fused) return {};
  return Estimate{0,
                  2 * PartialSums{target.backend, problem.tokens, pattern.rows}.workspace_bytes()};
}

std::optional<Estimate> estimate_packing(const Task& task, int setting) {
  const auto& [target, pattern, problem] = task;
  if (!task.is(Format::kTwoFour) || problem.product != Product::kLinear || !task.is_narrow())
    return {};
  const std::optional<Estimate> alone = estimate_product(task, setting);
  if (!alone) return {};
  const double packing = task.moving(2.25 * task.size());
  // A tile goes through the whole depth, however few tokens it has.
  const double latency =
      std::max(packing / 2, task.running(1, 8 * static_cast<double>(pattern.cols)));
  const double product = task.multiplying(task.size() * static_cast<double>(problem.tokens)) /
                         (target.backend == Backend::kHopper ? 1.45 : 1);
  // The product's own estimate knows nothing of memory, so it only ranks the settings.
  return Estimate{
      kLaunchMicroseconds + packing + std::max(product, latency) + alone->microseconds / 1e6,
      alone->workspace_bytes +
          thinly::two_four::values_bytes(pattern.rows, pattern.cols, problem.dtype) +
          thinly::two_four::metadata_bytes(pattern.rows, pattern.cols)};
}

std::string describe_tile(const Target& target, int setting) {
  if (target.backend != Backend::kHopper) return name_of(target.backend);
  const Tile tile = kTiles.at(tile_index(setting));
  return "hopper " + std::to_string(tile.rows()) + "x" + std::to_string(tile.tokens) +
         suffix_of(sharing_of(setting));
}

}  // namespace

Schedule two_four::hopper::schedule_of(int64_t tokens, int64_t out_features, int setting) {
  const Tile tile = kTiles.at(tile_index(setting));
  const int64_t rows = ceil_div(out_features, tile.rows());
  const int64_t columns = ceil_div(tokens, tile.tokens);
  require(rows * columns <= kMaxExtent, "a result of ", tokens, " x ", out_features,
          " is too large for one call");
  return Schedule::of(rows, columns, kBandRows / tile.rows(), sharing_of(setting));
}

int runnable_setting(const Problem& problem, int setting) {
  const bool turned =
      problem.storage[0] == Storage::kColumnMajor || problem.storage[1] == Storage::kColumnMajor;
  static_assert(kTiles[0].takes_column_major());
  return turned && !kTiles.at(tile_index(setting)).takes_column_major() ? setting % kSharings
                                                                        : setting;
}

const char* packed_obstacle(const Task& task) {
  const auto& [target, pattern, problem] = task;
  if (problem.encoding == Encoding::kFp8) {
    // Without an epilogue, the result may also be fp32.
    const bool widens = problem.dtype == DType::kFloat32 && !problem.fused;
    const DType dtype = widens ? DType::kBFloat16 : problem.dtype;
    if (const char* reason = fp8::unsupported_reason(target, dtype)) return reason;
  } else if (!target.is_cpu() && !task.is_narrow()) {
    return "the 2:4 GPU kernel needs 16 bits: use autocast, bfloat16 or float16";
  }
  if (!problem.fused) return nullptr;
  if (target.backend == Backend::kPortable) return "the fused GPU kernel needs a Hopper card";
  if (!target.is_cpu() && has_long_sums(task)) {
    return "the fused GPU kernel has no room to cut so long an FP8 sum into parts";
  }
  if (pattern.rows == 0 || pattern.cols == 0) return "a fused layer cannot be empty";
  if (target.is_cpu() || (pattern.rows % 8 == 0 && pattern.cols % 8 == 0)) return nullptr;
  return "the fused GPU kernel needs sizes that are multiples of 8";
}

const Variants kPackedVariants = {Kernel::kGpuPacked, kSettingCount, estimate_packed,
                                  describe_tile};

const Variants kFusedVariants = {Kernel::kHopperFused, 1, estimate_fused,
                                 [](const Target&, int) { return std::string("hopper fused"); }};

const Variants kPackingVariants = {Kernel::kGpuTwoFour, kSettingCount, estimate_packing,
                                   describe_tile};

}  // namespace thinly::cuda
