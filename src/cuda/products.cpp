// From a plan to its kernel.
#include "cuda/backend.h"
#include "cuda/block/launchers.h"
#include "cuda/dense/operands.h"
#include "cuda/routing/launchers.h"
#include "cuda/runtime.h"
#include "cuda/two_four/launchers.h"
#include "cuda/unstructured/launchers.h"

namespace thinly::cuda {
namespace {

auto linear_launcher(Kernel kernel, Format format) {
  switch (kernel) {
    case Kernel::kGpuRows:
      return format == Format::kTwoFour ? two_four::rows_linear
             : format == Format::kBlock ? block::rows_linear
                                        : unstructured::rows_linear;
    case Kernel::kGpuGaps:
      return unstructured::gaps_linear;
    case Kernel::kGpuFewBitmask:
      return unstructured::few_bitmask_linear;
    case Kernel::kGpuFewTwoFour:
      return two_four::few_tokens_linear;
    case Kernel::kGpuTwoFour:
      return two_four::packing_linear;
    case Kernel::kGpuPacked:
      return two_four::packed_linear;
    case Kernel::kHopperInPlace:
      return two_four::in_place_linear;
    case Kernel::kPortableFp8:
      return two_four::portable_fp8_linear;
    case Kernel::kPortableGroups:
      return two_four::portable_groups_linear;
    case Kernel::kGpuCsr:
      return unstructured::csr_linear;
    default:
      return block::linear;
  }
}

void linear(const Context& context, const LinearCall& given) {
  if (given.epilogue != nullptr) return two_four::fused_linear(context, given);
  LinearCall call = given;
  if (call.pattern.slots == 0 && call.groups.count > 0) {
    // Each group has a bias of its own, and this kernel takes any depth.
    call.plan = {Kernel::kPortableGroups};
  } else if (call.pattern.slots == 0 || (!call.pattern.has_bitmask() && call.pattern.kept == 0)) {
    fill_rows(context, call.bias, call.y);
    return;
  }
  const int64_t tokens = given.x.rows;
  const int64_t pass = runs_in_passes(call.plan.kernel) ? kFewTokens : tokens;
  for (int64_t first = 0; first < tokens; first += pass) {
    const int64_t bytes = first * size_of(call.x.dtype);
    call.x.data = static_cast<const std::byte*>(given.x.data) + bytes * call.x.row_stride;
    call.y.data = static_cast<std::byte*>(given.y.data) + bytes * call.y.row_stride;
    call.x.rows = call.y.rows = smaller(tokens - first, pass);
    const Task task = {target_of(Device::kCuda), call.pattern,
                       Problem::of({call.x, call.groups}, {call.pattern, call.values}, call.y)};
    linear_launcher(call.plan.kernel, call.pattern.format)(context, task, call);
  }
}

void sampled(const Context& context, const SampledCall& call) {
  const Pattern& pattern = call.pattern;
  const bool has_sums = call.lhs.cols > 0 && pattern.kept > 0;
  if (!has_sums || (pattern.format == Format::kCsr && pattern.sources != nullptr)) {
    clear(context, call.values);
  }
  if (!has_sums) return;
  const Task task = {target_of(Device::kCuda), pattern, Problem::of_sampled(call.lhs, call.rhs)};
  (pattern.format == Format::kBlock ? block::sampled : unstructured::csr_sampled)(context, task,
                                                                                  call);
}

void expand_or_gather(const Context& context, const ConvertCall& call) {
  if (call.pattern.format == Format::kTwoFour) return two_four::expand_or_gather(context, call);
  (call.pattern.format == Format::kBlock ? block::expand_or_gather
                                         : unstructured::expand_or_gather)(context, call);
}

}  // namespace

void clear(const Context& context, const MutableVectorView& values) {
  check(cudaMemsetAsync(values.data, 0, values.size * size_of(values.dtype),
                        static_cast<cudaStream_t>(context.stream)),
        "clearing the values");
}

const Kernels& kernels() {
  static constexpr Kernels kKernels = {.linear = linear,
                                       .sampled = sampled,
                                       .convert = expand_or_gather,
                                       .column_sums = column_sums,
                                       .tile = two_four::tile,
                                       .tile_stack = two_four::tile_stack,
                                       .add_pruned = two_four::add_pruned,
                                       .unpack = two_four::unpack,
                                       .sample = two_four::sample,
                                       .find_maxima = two_four::find_maxima,
                                       .guess_maxima = two_four::guess_maxima,
                                       .quantise = two_four::quantise,
                                       .tile_in_fp8 = two_four::tile_in_fp8,
                                       .quantise_packed = two_four::quantise_packed,
                                       .hidden_pass = two_four::hidden_pass,
                                       .sample_packed = two_four::sample_packed,
                                       .sort_pairs = sort_pairs,
                                       .routing_pass = routing_pass};
  return kKernels;
}

}  // namespace thinly::cuda
