// Which layers get their gradients from one kernel.
#include "core/small_gradients.h"

#include <gtest/gtest.h>

namespace thinly::two_four {
namespace {

constexpr Target kH100 = {Backend::kHopper, 132};

TEST(SmallGradients, TakeWhatIsDoneSoonerThanThreeLaunches) {
  for (const Target target : {kH100, Target{Backend::kPortable, 108}}) {
    EXPECT_TRUE(is_small(target, DType::kBFloat16, 1, 8, 8));
    EXPECT_TRUE(is_small(target, DType::kFloat16, 517, 72, 328));
    EXPECT_TRUE(is_small(target, DType::kFloat16, 512, 512, 512));
    EXPECT_FALSE(is_small(target, DType::kFloat16, 8192, 64, 64));
    EXPECT_FALSE(is_small(target, DType::kFloat16, 1, 4096, 64));
    EXPECT_FALSE(is_small(target, DType::kFloat16, 1, 512, int64_t{1} << 30));
    EXPECT_FALSE(is_small(target, DType::kFloat16, 1024, 1024, 1024));
  }
}

TEST(SmallGradients, NeedAGpuAndWholeVectorsOfSixteenBitElements) {
  EXPECT_FALSE(is_small({Backend::kAvx2}, DType::kBFloat16, 8, 8, 8));
  EXPECT_FALSE(is_small(kH100, DType::kFloat32, 8, 8, 8));
  EXPECT_FALSE(is_small(kH100, DType::kBFloat16, 8, 12, 8));
  EXPECT_FALSE(is_small(kH100, DType::kBFloat16, 8, 8, 12));
  EXPECT_FALSE(is_small(kH100, DType::kBFloat16, 0, 8, 8));
  EXPECT_FALSE(is_small(kH100, DType::kBFloat16, 8, 8, 0));
}

}  // namespace
}  // namespace thinly::two_four
