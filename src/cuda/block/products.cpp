// The block products on a GPU: their operands, and the copies that awkward ones need.
#include "cuda/block/launchers.h"
#include "cuda/dense/operands.h"

namespace thinly::cuda::block {

void linear(const Context& context, const Task& task, const LinearCall& call) {
  LinearCall ready = call;
  Workspace room = call.workspace;
  if (call.plan.kernel == Kernel::kGpuFewBlocks) {
    ready.x = row_major(context, call.x, room);
    few_tokens_linear(context, ready);
    return;
  }
  ready.x = either_major(context, call.x, room);
  if (call.plan.kernel == Kernel::kPortableBlocks) {
    portable_linear(context, ready);
    return;
  }
  if (has_ragged_depth(call.pattern)) {
    auto* clean = take<uint16_t>(room, call.values.size);
    copy_without_spare_columns(context, call.pattern, call.values, clean);
    ready.values.data = clean;
  }
  ready.y = aligned_result(call.y, room);
  hopper_linear(context, task, ready);
  if (ready.y.data != call.y.data) copy(context, ready.y, call.y);
}

void sampled(const Context& context, const Task& /*task*/, const SampledCall& call) {
  SampledCall ready = call;
  Workspace room = call.workspace;
  ready.lhs = either_major(context, call.lhs, room);
  ready.rhs = either_major(context, call.rhs, room);
  (call.plan.kernel == Kernel::kPortableBlocks ? portable_sampled : hopper_sampled)(context, ready);
}

}  // namespace thinly::cuda::block
