#include "core/small_gradients.h"

#include <algorithm>

#include "core/check.h"
#include "cuda/backend.h"
#include "plan/variants.h"

namespace thinly::two_four {

bool is_small(const Target& target, DType dtype, int64_t tokens, int64_t rows, int64_t cols) {
  if (target.is_cpu() || size_of(dtype) != 2 || (rows | cols) % 8 != 0) return false;
  if (std::min({tokens, rows, cols}) <= 0) return false;
  // A step is one wait for memory, and storing a block's result is another.
  constexpr double kStepCycles = 1500;
  const auto steps = [](int64_t depth) { return ceil_div(depth, SmallGradients::kStep) + 1; };
  const auto tiles = [](int64_t side) {
    return static_cast<double>(ceil_div(side, SmallGradients::kSide));
  };
  const double all = tiles(cols) * (tiles(tokens) * static_cast<double>(steps(rows)) +
                                    tiles(rows) * static_cast<double>(steps(tokens)));
  const auto longest = static_cast<double>(steps(std::max(tokens, rows)));
  const double cycles = kStepCycles * std::max(longest, all / target.multiprocessors);
  return sparse::Task{target, {}, {}}.running(1, cycles) <= 3 * cuda::kLaunchMicroseconds;
}

void small_gradients(const Context& context, const SmallGradients& call) {
  const auto& [grad, cols, is_fixed, mask, weight, x, of_x, of_weight, of_bias] = call;
  const int64_t slots = grad.cols * (is_fixed ? cols / 2 : cols);
  if (of_x.data != nullptr) {
    require(weight.size == slots, "there are ", weight.size, " weights, but must be ", slots);
    if (is_fixed || weight.dtype != DType::kFloat32) {
      check_dtype("the weight", weight.dtype, grad.dtype);
    }
  }
  if (of_weight.data != nullptr) {
    require(x.size == grad.rows * cols, "the input does not fit the gradient");
    check_dtype("the input", x.dtype, grad.dtype);
  }
  check_per_feature(context, "the sums", of_bias, grad.cols);
  cuda::small_gradients(context, call);
}

}  // namespace thinly::two_four
