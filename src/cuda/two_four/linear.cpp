// The 2:4 product on a GPU: the copies around the kernel that unaligned operands need.
#include "core/check.h"
#include "cuda/dense/launchers.h"
#include "cuda/two_four/hopper_launch.h"
#include "cuda/two_four/hopper_plan.h"
#include "cuda/two_four/launchers.h"
#include "formats/number.h"

namespace thinly::cuda::two_four {
namespace {

MutableMatrixView aligned_like(const MatrixView& matrix, std::byte* memory) {
  return {memory, matrix.dtype, matrix.rows, matrix.cols, hopper::Copies::row_stride(matrix.cols),
          1};
}

}  // namespace

void linear(const Context& context, const LinearCall& call) {
  require(call.bias.data == nullptr || call.bias.dtype != DType::kFloat64,
          "the bias is float64, which runs only on the CPU");
  if (call.x.cols == 0) {
    fill_rows(context, call.bias, call.y);
    return;
  }
  const auto copies = hopper::Copies::of(Problem::of(call.x, call.y));
  LinearCall aligned = call;
  if (copies.x_bytes > 0) {
    const MutableMatrixView x = aligned_like(call.x, call.workspace.data());
    copy(context, call.x, x);
    aligned.x = x;
  }
  if (copies.y_bytes > 0) aligned.y = aligned_like(call.y, call.workspace.data() + copies.x_bytes);
  if (call.w.dtype == DType::kFloat16) {
    hopper::launch_product<Half>(context, aligned);
  } else {
    hopper::launch_product<BFloat16>(context, aligned);
  }
  if (copies.y_bytes > 0) copy(context, aligned.y, call.y);
}

}  // namespace thinly::cuda::two_four
