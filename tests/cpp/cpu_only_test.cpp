// A build without the CUDA kernels. Other builds leave this file out.
#include "support.h"
#include "thinly/dense.h"

namespace thinly::test {
namespace {

TEST(CpuOnlyBuild, RefusesToPlanForAGpuAndGivesTheRemedy) {
  EXPECT_REJECTED(target_of(Device::kCuda), "no CUDA kernels");
  EXPECT_REJECTED(target_of(Device::kCuda), "put nvcc 13 on PATH");
}

TEST(CpuOnlyBuild, RefusesAnOperationOnAGpu) {
  const RandomMatrix matrix(3, 5, 0);
  const RandomMatrix sums(1, 5, 1);
  EXPECT_REJECTED(dense::column_sums({.device = Device::kCuda}, matrix.view,
                                     {sums.view.data, DType::kFloat32, 5}, {}),
                  "no CUDA kernels");
}

}  // namespace
}  // namespace thinly::test
