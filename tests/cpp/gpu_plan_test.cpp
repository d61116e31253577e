// The GPU kernels' schedules and the choice among them, which need no GPU.
#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <map>
#include <set>

#include "plan/column_sums.h"
#include "plan/in_place.h"
#include "plan/packed.h"
#include "support.h"

namespace thinly::sparse {
namespace {

using cuda::Schedule;
using cuda::Sharing;
namespace hopper = cuda::two_four::hopper;
constexpr Target kH100 = {Backend::kHopper, 132};

void expect_each_tile_once(int rows, int columns, const Schedule& schedule) {
  std::map<std::pair<int, int>, int> visits;
  for (int job = 0; job < schedule.jobs(); ++job) {
    for (int rank = 0; rank < schedule.cluster(); ++rank) {
      const auto [row, column] = schedule.tile(job, rank);
      if (row < rows && column < columns) ++visits[{row, column}];
      EXPECT_TRUE(schedule.sharing != Sharing::kX || column == schedule.tile(job, 0).column);
      EXPECT_TRUE(schedule.sharing != Sharing::kWeights || row == schedule.tile(job, 0).row);
    }
  }
  EXPECT_EQ(visits.size(), rows * columns);
  EXPECT_TRUE(std::ranges::all_of(visits, [](const auto& visit) { return visit.second == 1; }));
}

TEST(Schedule, VisitsEachTileOnceAndPartnersShareTheirOperand) {
  for (const Sharing sharing : {Sharing::kNothing, Sharing::kX, Sharing::kWeights}) {
    for (const int rows : {0, 1, 2, 7, 16, 33, 57}) {
      for (const int columns : {0, 1, 2, 43}) {
        expect_each_tile_once(rows, columns, Schedule::of(rows, columns, 16, sharing));
      }
    }
  }
}

TEST(Schedule, VisitsEachTileOfEachGroupOnce) {
  constexpr int kRows = 6;
  constexpr int kWidth = 8;
  const std::vector<int> counts = {0, 17, 0, 0, 8, 1, 40, 0, 9, 0};
  for (int groups = 1; groups <= std::ssize(counts); ++groups) {
    cuda::GroupTable table = {};
    std::multiset<std::array<int, 3>> expected;
    int end = 0;
    int columns = 0;
    for (int group = 0; group < groups; ++group) {
      const int first = end;
      table.ends[group] = end += counts[group];
      for (int token = first; token < end; token += kWidth, ++columns) {
        for (int row = 0; row < kRows; ++row) expected.insert({group, row, token});
      }
      table.columns[group] = columns;
    }
    const int64_t most = cuda::most_columns(groups, end, kWidth);
    EXPECT_LE(columns, most);
    for (const Sharing sharing : {Sharing::kNothing, Sharing::kX}) {
      const Schedule schedule = Schedule::of(kRows, most, 4, sharing);
      std::multiset<std::array<int, 3>> seen;
      for (int job = 0; job < table.jobs(schedule, groups); ++job) {
        for (int rank = 0; rank < schedule.sharers(); ++rank) {
          const auto [tile, group, tokens] = table.tile(schedule, groups, job, rank);
          EXPECT_EQ(tokens.size(), counts[group]);
          seen.insert({group, tile.row, tokens.first + tile.column * kWidth});
        }
      }
      EXPECT_EQ(seen, expected);
    }
  }
}

TEST(Schedule, ADivisorIsExact) {
  constexpr int kLargest = std::numeric_limits<int>::max();
  for (const int divisor : {1, 2, 3, 7, 32, 1000, 65537, kLargest / 3, kLargest}) {
    for (const int number : {0, 1, divisor - 1, divisor, kLargest / divisor * divisor - 1,
                             kLargest / divisor * divisor, kLargest}) {
      EXPECT_EQ(number / cuda::Divisor(divisor), number / divisor) << number << " / " << divisor;
    }
  }
}

TEST(Schedule, PartsCoverTheDepthInOrderAndSharersTakeTheSameOne) {
  for (int parts = 1; parts <= 4; ++parts) {
    const Schedule schedule = Schedule::of(6, 2, 16, Sharing::kX, parts);
    for (const int units : {parts, parts + 1, 57}) {
      int reached = 0;
      for (int rank = 0; rank < schedule.cluster(); rank += 2) {
        EXPECT_EQ(schedule.first_job(5 * schedule.cluster() + rank + 1), 5);
        EXPECT_EQ(schedule.depth(rank, units).first, reached);
        EXPECT_EQ(schedule.depth(rank + 1, units).first, reached);
        EXPECT_GT(schedule.depth(rank, units).size(), 0);
        reached = schedule.depth(rank, units).last;
      }
      EXPECT_EQ(reached, units);
    }
  }
}

Problem aligned(DType dtype, int64_t tokens) {
  return {Product::kLinear, dtype, tokens, {Storage::kRowMajor, Storage::kRowMajor}};
}

/// Of a packed matrix. A fixed one that is packed for each call takes the same tile.
std::string chosen(int64_t tokens, int64_t out_features, int64_t in_features) {
  const Problem problem = aligned(DType::kBFloat16, tokens);
  const Plan packed = plan(kH100, packed_pattern(out_features, in_features), problem);
  EXPECT_EQ(plan(kH100, flip(two_four_pattern(in_features, out_features)), problem).setting,
            packed.setting);
  return describe(kH100, packed);
}

TEST(HopperPlan, TheTileFollowsTheShape) {
  EXPECT_EQ(chosen(8192, 8192, 8192), "hopper 256x192 sharing x");
  EXPECT_EQ(chosen(8224, 1024, 4096), "hopper 256x128 sharing x");
  EXPECT_TRUE(chosen(16, 4096, 4096).starts_with("hopper 128x64"));
}

TEST(HopperPlan, ColumnMajorOperandsGetWholeBoxes) {
  const Problem problem = {.dtype = DType::kFloat16,
                           .tokens = 8192,
                           .storage = {Storage::kColumnMajor, Storage::kRowMajor}};
  const std::vector<Plan> plans = sparse_plans(kH100, packed_pattern(4096, 4096), problem);
  ASSERT_EQ(plans.size(), hopper::kSettingCount);
  for (const Plan& each : plans) {
    EXPECT_EQ(hopper::kTiles.at(hopper::tile_index(cuda::runnable_setting(problem, each.setting)))
                      .tokens %
                  64,
              0);
  }
  EXPECT_EQ(cuda::runnable_setting(problem, plans[0].setting), plans[0].setting);
}

TEST(HopperPlan, OnlyUnalignedOperandsNeedAWorkspace) {
  const Pattern w = packed_pattern(10, 36);
  EXPECT_EQ(plan(kH100, w, aligned(DType::kFloat16, 100)).workspace_bytes, 0);
  EXPECT_EQ(plan(kH100, w, {.dtype = DType::kFloat16, .tokens = 100}).workspace_bytes,
            2 * 100 * 64 * 2);
}

TEST(HopperPlan, ALongFp8SumTakesATileThatCanCarry) {
  Problem problem = {.dtype = DType::kBFloat16, .tokens = 4096, .encoding = Encoding::kFp8};
  const std::vector<Plan> plans = sparse_plans(kH100, packed_pattern(4096, 8193), problem);
  ASSERT_FALSE(plans.empty());
  for (const Plan& each : plans) {
    EXPECT_TRUE(hopper::kTiles.at(hopper::tile_index(each.setting)).carries());
  }
  problem.fused = true;
  EXPECT_EQ(plan(kH100, packed_pattern(4096, 8200), problem).kernel, Kernel::kExpand);
}

TEST(InPlacePlan, FewTokensSplitTheDepthToFillTheCard) {
  using cuda::two_four::in_place::Setting;
  const Pattern w = two_four_pattern(4096, 14336);
  const Plan few = plan(kH100, w, aligned(DType::kBFloat16, 64));
  const Plan many = plan(kH100, w, aligned(DType::kBFloat16, 4096));
  ASSERT_EQ(few.kernel, Kernel::kHopperInPlace);
  ASSERT_EQ(many.kernel, Kernel::kHopperInPlace);
  EXPECT_GT(Setting::of(few.setting).parts, 1);
  EXPECT_EQ(Setting::of(many.setting).parts, 1);
  EXPECT_EQ(few.workspace_bytes + many.workspace_bytes, 0);
}

TEST(InPlacePlan, ANearlyEmptyLastWaveIsSplit) {
  using cuda::two_four::in_place::Setting;
  const Task task = {kH100, two_four_pattern(140 * 128, 8192), aligned(DType::kBFloat16, 256)};
  const Setting setting = Setting::of(plan(kH100, task.pattern, task.problem).setting);
  ASSERT_TRUE(setting.last_wave);
  const auto [whole, split] = pieces_of(task, setting);
  const Schedule first = whole.setting.schedule(whole.task);
  EXPECT_EQ(first.jobs() * first.cluster() % kH100.multiprocessors, 0);
  EXPECT_EQ(first.parts, 1);
  EXPECT_EQ(split.first_row, whole.task.pattern.rows);
  EXPECT_EQ(split.first_row + split.task.pattern.rows, task.pattern.rows);
}

TEST(InPlacePlan, EveryQuantisedProductHasAKernel) {
  for (const Target target :
       {kH100, Target{Backend::kHopper, 1}, Target{Backend::kPortable, 108}}) {
    for (const int64_t cols : {0, 1, 100, 4096, 100000}) {
      for (int64_t tokens = 0; tokens < 600; ++tokens) {
        const Problem problem = {.tokens = tokens, .encoding = Encoding::kFp8Rows};
        ASSERT_NE(plan(target, two_four_pattern(70, cols), problem).kernel, Kernel::kExpand);
      }
    }
  }
}

TEST(PackedPlan, WhatNoKernelCoversExpandsWithAReason) {
  constexpr Target kA100 = {Backend::kPortable, 108};
  const Pattern w = packed_pattern(64, 64);
  const Problem fp8 = {.dtype = DType::kFloat16, .tokens = 64, .encoding = Encoding::kFp8};
  const Problem fused = {.dtype = DType::kFloat16, .tokens = 64, .fused = true};
  EXPECT_EQ(plan(kA100, w, aligned(DType::kFloat16, 64)).kernel, Kernel::kGpuPacked);
  EXPECT_EQ(plan(kH100, w, fp8).kernel, Kernel::kGpuPacked);
  Problem wide = {.dtype = DType::kFloat32, .tokens = 64, .encoding = Encoding::kFp8};
  EXPECT_EQ(plan(kH100, w, wide).kernel, Kernel::kGpuPacked);
  wide.fused = true;
  EXPECT_EQ(plan(kH100, w, wide).kernel, Kernel::kExpand);
  EXPECT_EQ(plan(kH100, w, fused).kernel, Kernel::kHopperFused);
  EXPECT_EQ(sparse_plans(kH100, w, fused).size(), 1);
  EXPECT_TRUE(sparse_plans(kH100, w, {}).empty());
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "autocast", plan(kH100, w, {}).reason);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "Hopper", plan(kA100, w, fp8).reason);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "Hopper", plan(kA100, w, fused).reason);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "multiples of 8",
                      plan(kH100, packed_pattern(64, 60), fused).reason);
  EXPECT_REJECTED(plan(kH100, w, {Product::kSampled}), "serves only `linear`");
  EXPECT_REJECTED(plan(kH100, two_four_pattern(64, 64), fused), "only a packed matrix");
  EXPECT_REJECTED(plan(kH100, two_four_pattern(64, 64), fp8), "float8 values");
}

TEST(Plan, AsksToBeTimedOnlyOnAnUnmeasuredCardWhereItCouldExpand) {
  constexpr Target kUnknown = {Backend::kPortable, 170, false};
  const Pattern w = two_four_pattern(4096, 4096);
  const Problem problem = aligned(DType::kFloat16, 8);
  EXPECT_TRUE(plan(kUnknown, w, problem).untimed);
  EXPECT_FALSE(plan(kUnknown, flip(w), problem).untimed);
  EXPECT_FALSE(plan(kH100, w, problem).untimed);
  limit_backends("untimed");
  EXPECT_FALSE(target_of(Device::kCpu).timed);
  limit_backends("");
  EXPECT_TRUE(target_of(Device::kCpu).timed);
}

TEST(Key, ChangesWithAllThatAPlanDependsOnAndNotWithTheArrays) {
  const Pattern w = block_pattern(256, 512, 16, 32, 9);
  const int32_t index = 0;
  std::vector<Task> tasks(18, {kH100, w, {}});
  tasks[1].target.backend = Backend::kPortable;
  tasks[2].target.multiprocessors = 114;
  tasks[3].target.timed = false;
  tasks[4].pattern.format = Format::kCsr;
  tasks[5].pattern = block_pattern(512, 256, 16, 32, 9);
  tasks[6].pattern = block_pattern(256, 512, 32, 16, 9);
  tasks[7].pattern = block_pattern(256, 512, 16, 32, 10);
  tasks[8].pattern.sources = &index;
  tasks[9].pattern.column_major_blocks = true;
  tasks[10].pattern.flipped = true;
  tasks[11].problem.product = Product::kSampled;
  tasks[12].problem.dtype = DType::kFloat16;
  tasks[13].problem.tokens = 1;
  tasks[14].problem.storage[0] = tasks[15].problem.storage[1] = Storage::kRowMajor;
  tasks[16].problem.encoding = Encoding::kFp8;
  tasks[17].problem.fused = true;
  std::set<size_t> hashes;
  for (const Task& task : tasks)
    hashes.insert(Key::Hash()(key_of(task.target, task.pattern, task.problem)));
  EXPECT_EQ(hashes.size(), tasks.size());
  EXPECT_EQ(key_of(kH100, block_pattern(256, 512, 16, 32, 9, nullptr, &index), {}),
            key_of(kH100, w, {}));
}

TEST(ColumnSumsPlan, ChunksCoverTheRows) {
  for (const Backend backend : {Backend::kPortable, Backend::kHopper}) {
    for (const int64_t rows : {0, 1, 512, 513, 44160, 2000000000}) {
      for (const int64_t cols : {1, 448, 449, 100000}) {
        const auto split = cuda::ColumnSumsPlan::of(backend, rows, cols);
        EXPECT_GE(split.chunks * split.chunk_rows, rows);
        EXPECT_GE(split.partial_stride(), cols);
        EXPECT_TRUE(backend == Backend::kHopper || !split.clustered);
      }
    }
  }
}

}  // namespace
}  // namespace thinly::sparse
