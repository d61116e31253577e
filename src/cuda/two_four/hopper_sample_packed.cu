#include "cuda/two_four/prepare.cuh"

namespace thinly::cuda::two_four {

void sample_packed_in_fp8(const Context& context, const Packed& from, const hidden::Sample& sample,
                          Workspace workspace) {
  const fp8::Outputs outputs = {
      .sampled_t = sample.rounded_t, .draw = sample.draw, .sums = sample.sums};
  auto arguments = PrepareArguments::of(from, sample.maxima, outputs);
  arguments.rounded = sample.rounded;
  visit_narrow(from.dtype,
               [&]<class T>(T) { prepare<T, true, true, true>(context, arguments, workspace); });
}

}  // namespace thinly::cuda::two_four
