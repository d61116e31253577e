// What the GPU's kernels for fixed patterns take from the host: indices, schedules and plans.
#include <gtest/gtest.h>

#include <random>
#include <set>

#include "cuda/block/schedule.h"
#include "formats/gaps_layout.h"
#include "plan/csr.h"
#include "support.h"

namespace thinly::sparse {
namespace {

constexpr Target kHopper = {Backend::kHopper, 132};
constexpr Target kAmpere = {Backend::kPortable, 108};

struct Bits {
  std::vector<uint8_t> bytes;
  std::vector<std::vector<int64_t>> columns;
  Pattern pattern;

  template <class Keeps>
  Bits(Format format, int64_t rows, int64_t cols, const Keeps& keeps)
      : bytes(rows * ceil_div(cols, 8)), columns(rows) {
    int64_t kept = 0;
    for (int64_t i = 0; i < rows * cols; ++i) {
      if (!keeps(i / cols, i % cols)) continue;
      bytes[i / cols * ceil_div(cols, 8) + i % cols / 8] |= 1U << i % cols % 8;
      columns[i / cols].push_back(i % cols);
      ++kept;
    }
    const int64_t slots = format == Format::kTwoFour ? rows * two_four_row_slots(cols) : kept;
    pattern = {.format = format, .rows = rows, .cols = cols, .kept = kept, .slots = slots};
    pattern.bitmask = bytes.data();
  }
};

Pattern sized(Format format, int64_t rows, int64_t cols, double density, int64_t block = 1) {
  const int64_t places = rows / block * (cols / block);
  const auto kept = static_cast<int64_t>(density * static_cast<double>(places));
  return {format, rows, cols, kept, kept * block * block, block, block};
}

TEST(Gaps, GiveEveryColumnOrAreMarked) {
  std::mt19937 random(1);
  const std::array<unsigned, 6> one_in = {1, 3, 40, 100, 900, 100'000};
  const Bits bits(Format::kBitmask, 60, kMostGapsCols - 3,
                  [&](int64_t row, int64_t) { return random() % one_in.at(row % 6) == 0; });
  std::vector<Gaps> gaps(gaps_bytes(bits.pattern) / sizeof(Gaps));
  std::vector<int64_t> offsets(61);
  find_gaps(bits.pattern, gaps.data());
  count_rows(bits.pattern, offsets.data());

  std::array<int, 3> plain_long_and_marked = {};
  for (int64_t row = 0; row < 60; ++row) {
    ASSERT_EQ(offsets[row + 1] - offsets[row], std::ssize(bits.columns[row]));
    for (int64_t slot = offsets[row]; slot < offsets[row + 1]; ++slot) {
      const Gaps& record = gaps.at(Gaps::first_of(row, slot));
      const bool first = slot == offsets[row] || slot % kRunValues == 0;
      ++plain_long_and_marked.at(record.is_marked() ? 2 : record.is_plain() ? 0 : 1);
      if (record.is_marked() && !first) continue;
      int64_t col = record.first_column();
      for (uint32_t i = 1; !record.is_marked() && i <= slot % kRunValues; ++i) {
        col +=
            record.step(static_cast<int>(i)) + (i == record.long_value() ? record.long_part() : 0);
      }
      ASSERT_EQ(col, bits.columns[row][slot - offsets[row]]) << "row " << row;
    }
  }
  for (const int count : plain_long_and_marked) EXPECT_GT(count, 100);
  EXPECT_REJECTED(find_gaps(sized(Format::kBitmask, 1, kMostGapsCols + 1, 0), gaps.data()),
                  "at most 65536 columns");
}

TEST(TwoFourSlots, HoldTheColumnsThatForEachBitGivesThem) {
  for (uint32_t group = 0; group < 16; ++group) {
    if (__builtin_popcount(group) > 2) continue;
    const Bits bits(Format::kTwoFour, 1, 4,
                    [&](int64_t, int64_t col) { return group >> col & 1U; });
    std::array<int64_t, 2> columns = {-1, -1};
    for_each_bit(bits.pattern, 0, 0, [&](int64_t col, int64_t slot) { columns.at(slot) = col; });
    EXPECT_EQ(column_of_slot(group, false), columns[0]);
    EXPECT_EQ(column_of_slot(group, true), columns[1]);
  }
}

TEST(Flip, NeedsTwoFourBothWays) {
  const auto checkered = [](int64_t row, int64_t col) { return (row + col) % 2 == 0; };
  const Bits both(Format::kTwoFour, 7, 70, checkered);
  const Bits rows_only(Format::kTwoFour, 7, 70, [&](int64_t row, int64_t col) {
    return row == 5 && col >= 68 ? col == 68 : checkered(row, col);
  });
  EXPECT_TRUE(is_two_four_both_ways(both.pattern));
  EXPECT_FALSE(is_two_four_both_ways(rows_only.pattern));
  EXPECT_TRUE(validate(flip(both.pattern)));
  EXPECT_EQ(count_kept(flip(both.pattern)), both.pattern.kept);
  EXPECT_REJECTED(validate(flip(rows_only.pattern)), "not 2:4 both ways");
  EXPECT_EQ(plan(kHopper, flip(both.pattern), {.dtype = DType::kFloat16}).kernel,
            Kernel::kGpuTwoFour);
  EXPECT_REJECTED(plan({Backend::kAvx2}, flip(both.pattern), {}), "use transpose");
}

TEST(BlockSchedule, DealsEveryJobOnce) {
  for (const auto& [rows, tiles] : {std::pair{1, 1}, {32, 16}, {7, 45}, {300, 3}}) {
    const auto schedule = cuda::block::LinearSchedule::of(rows, tiles, 2 << 20);
    const int blocks = std::min(schedule.jobs(), 132);
    std::multiset<int> done;
    for (int block = 0; block < blocks; ++block) {
      for (int round = 0; schedule.dealt(round, block, blocks) < schedule.jobs(); ++round) {
        const auto job = schedule.job(schedule.dealt(round, block, blocks));
        ASSERT_LT(job.tile, tiles);
        done.insert(job.rank * tiles + job.tile);
      }
    }
    ASSERT_EQ(std::ssize(done), rows * tiles);
    for (int job = 0; job < rows * tiles; ++job) EXPECT_EQ(done.count(job), 1);
  }
}

TEST(BlockSchedule, HasEnoughSampledJobsForEveryRow) {
  for (const int64_t width : {16, 32, 64, 128}) {
    const auto schedule = cuda::block::SampledSchedule::of({.block_cols = width}, 128);
    for (int64_t offset = 0; offset < 20; ++offset) {
      for (int64_t length = 0; length < 20; ++length) {
        EXPECT_GE(schedule.first_job(4, offset + length) - schedule.first_job(3, offset),
                  ceil_div(length, schedule.group()));
      }
    }
  }
}

TEST(GpuPlan, FollowsTokensDtypeAndSparsity) {
  const auto kernel = [](const Pattern& pattern, DType dtype, int64_t tokens, Target on = kHopper) {
    return plan(on, pattern, {Product::kLinear, dtype, tokens}).kernel;
  };
  const Pattern two_four = sized(Format::kTwoFour, 14336, 4096, 0.5);
  const Pattern ninety = sized(Format::kBitmask, 4096, 4096, 0.1);
  const Pattern blocks = sized(Format::kBlock, 4096, 4096, 0.1, 128);
  EXPECT_EQ(kernel(two_four, DType::kBFloat16, 16, kAmpere), Kernel::kGpuFewTwoFour);
  EXPECT_EQ(kernel(two_four, DType::kBFloat16, 16), Kernel::kHopperInPlace);
  EXPECT_EQ(kernel(two_four, DType::kBFloat16, 8192), Kernel::kHopperInPlace);
  EXPECT_EQ(kernel(ninety, DType::kBFloat16, 1), Kernel::kGpuGaps);
  EXPECT_EQ(kernel(ninety, DType::kBFloat16, 4096), Kernel::kExpand);
  EXPECT_EQ(kernel(ninety, DType::kFloat32, 4096), Kernel::kGpuCsr);
  EXPECT_EQ(kernel(blocks, DType::kFloat16, 4), Kernel::kGpuFewBlocks);
  EXPECT_EQ(kernel(blocks, DType::kFloat16, 4096), Kernel::kHopperBlocks);
  EXPECT_EQ(kernel(blocks, DType::kFloat32, 4096), Kernel::kPortableBlocks);
  EXPECT_EQ(kernel(blocks, DType::kFloat16, 4096, kAmpere), Kernel::kPortableBlocks);
  EXPECT_EQ(kernel(sized(Format::kCsr, 20'000, 20'000, 0.03), DType::kBFloat16, 4096),
            Kernel::kGpuCsr);
  EXPECT_REJECTED(sparse_plan(kHopper, ninety, {.dtype = DType::kFloat64}), "no sparse kernel");
  EXPECT_REJECTED(plan_with(kAmpere, blocks, {.dtype = DType::kFloat16}, Kernel::kHopperBlocks, 0),
                  "another device or problem");
}

TEST(GpuPlan, HasASparseKernelForEveryProblemAndPlansForTheWorstStorage) {
  const std::array patterns = {
      sized(Format::kCsr, 110'000, 110'000, 1e-4), sized(Format::kCsr, 0, 0, 0),
      sized(Format::kBitmask, 5, 70'000, 0.5),     sized(Format::kTwoFour, 10, 4, 0.5),
      sized(Format::kBlock, 64, 64, 0, 16),        sized(Format::kBlock, 512, 256, 1, 128)};
  for (const Pattern& pattern : patterns) {
    for (int i = 0; i < 2 * 3 * 2 * 4; ++i) {
      const Target target = i % 2 == 0 ? kHopper : kAmpere;
      Problem problem = {static_cast<Product>(i / 2 % 3),
                         i / 6 % 2 == 0 ? DType::kFloat32 : DType::kFloat16,
                         std::array{0, 1, 33, 5000}.at(i / 12)};
      const std::vector<Plan> plans = sparse_plans(target, pattern, problem);
      ASSERT_FALSE(plans.empty());
      EXPECT_EQ(sparse_plan(target, pattern, problem).kernel, plans[0].kernel);
      problem.storage = {Storage::kColumnMajor, Storage::kRowMajor};
      for (const Plan& worst : plans) {
        EXPECT_LE(plan_with(target, pattern, problem, worst.kernel, worst.setting).workspace_bytes,
                  worst.workspace_bytes)
            << describe(target, worst);
      }
    }
  }
}

TEST(GpuPlan, CsrChunksCoverTheColumnsAndFitSharedMemory) {
  for (const Target target : {kHopper, kAmpere}) {
    for (const int64_t cols : {1, 191, 453, 4096, 14336}) {
      const cuda::Task task = {target, sized(Format::kCsr, 1000, cols, 0.1), {.tokens = 300}};
      for (const Plan& found : sparse_plans(target, task.pattern, task.problem)) {
        const auto shape = cuda::unstructured::CsrShape::of(task, found.setting);
        EXPECT_GE(int64_t{shape.chunks} * shape.chunk_cols, cols);
        EXPECT_LE(shape.shared_bytes, cuda::shared_bytes_of(target.backend));
        EXPECT_TRUE(!shape.staged || shape.chunk_cols / shape.kChunkBoxes <= 256);
      }
    }
  }
}

}  // namespace
}  // namespace thinly::sparse
