#include "cuda/two_four/prepare.cuh"

namespace thinly::cuda::two_four {

void sample(const Context& context, const SampleCall& call) {
  const fp8::Outputs outputs = {.sampled_t = {call.packed_t.values, call.packed_t.metadata},
                                .draw = call.draw,
                                .sums = call.sums};
  visit(call.grad.dtype, [&]<class T>(T) {
    if constexpr (sizeof(T) < 8) {
      prepare<T, false, true>(context, {call.grad, {}, outputs}, call.workspace);
    }
  });
}

}  // namespace thinly::cuda::two_four
