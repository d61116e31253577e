// The products on a packed 2:4 matrix: their operands, and the copies that unaligned ones need.
#include "cuda/backend.h"
#include "cuda/dense/operands.h"
#include "cuda/pipeline/tensor_map.h"
#include "cuda/runtime.h"
#include "cuda/two_four/hopper_launch.h"
#include "cuda/two_four/launchers.h"
#include "plan/packed.h"

namespace thinly::cuda::two_four {
namespace {

/// x as the TMA sees it: in FP8, with two elements in each of its own.
MatrixView in_pairs(const MatrixView& x) {
  if (x.dtype != DType::kFloat8) return x;
  return MatrixView::row_major(x.data, DType::kFloat16, x.rows, x.row_stride / 2);
}

hopper::Operands operands_of(const LinearCall& call, const MatrixView& x, int setting) {
  const Layout layout = Layout::of(call.y.cols, x.cols);
  const Schedule schedule = hopper::schedule_of(x.rows, call.y.cols, setting);
  const int parts = schedule.sharing == Sharing::kX ? 2 : 1;
  const int tokens = hopper::kTiles.at(hopper::tile_index(setting)).tokens;
  return {
      .x = storage_of(x) == Storage::kRowMajor ? tensor_map(x, tokens / parts)
                                               : tensor_map(x.t(), kRecordSide / parts),
      .values = static_cast<const std::byte*>(call.values.data),
      .metadata = static_cast<const std::byte*>(call.pattern.metadata),
      .x_scale = call.x_scale,
      .w_scale = call.scales,
      .bias = call.bias,
      .schedule = schedule,
      .slabs = static_cast<int>(layout.slabs),
      .steps = static_cast<int>(layout.steps),
      .last_x_scale = call.x_each_row ? static_cast<int>(x.rows) - 1 : 0,
      .last_w_scale = call.w_each_row ? static_cast<int>(call.y.cols) - 1 : 0,
  };
}

/// Calls `launcher(T{}, std::bool_constant<fp8>{})`, where T is the result's type.
template <class Launcher>
void visit_precision(const LinearCall& call, const Launcher& launcher) {
  visit_narrow(call.y.dtype, [&](auto element) {
    call.encoding == Encoding::kFp8 ? launcher(element, std::true_type{})
                                    : launcher(element, std::false_type{});
  });
}

}  // namespace

int hopper::persistent_blocks(const Schedule& schedule) {
  return schedule.clusters(current_target().multiprocessors) * schedule.cluster();
}

void packed_linear(const Context& context, const Task& task, const LinearCall& call) {
  Workspace room = call.workspace;
  if (task.target.backend == Backend::kPortable) {
    const Packed w = {call.values.data, call.pattern.metadata, call.values.dtype, call.pattern.rows,
                      call.pattern.cols};
    portable_linear(context, row_major(context, call.x, room), w, call.bias, call.y);
    return;
  }
  const int setting = runnable_setting(task.problem, call.plan.setting);
  const MatrixView x = either_major(context, in_pairs(call.x), room);
  if (call.y.dtype == DType::kFloat32) {
    return hopper::launch_fp32_product(context, operands_of(call, x, setting),
                                       hopper::tile_index(setting), call.y);
  }
  const MutableMatrixView y = aligned_result(call.y, room);
  visit_precision(call, [&]<class T, bool kFp8>(T, std::bool_constant<kFp8>) {
    hopper::launch_product<T, kFp8>(context, operands_of(call, x, setting),
                                    hopper::tile_index(setting),
                                    storage_of(x) == Storage::kRowMajor, y);
  });
  if (y.data != call.y.data) copy(context, y, call.y);
}

void packing_linear(const Context& context, const Task& task, const LinearCall& call) {
  const int64_t rows = call.pattern.rows;
  const int64_t cols = call.pattern.cols;
  LinearCall packed = call;
  const MutablePacked w = {
      take<std::byte>(packed.workspace, values_bytes(rows, cols, call.x.dtype)),
      take<std::byte>(packed.workspace, metadata_bytes(rows, cols)), call.x.dtype, rows, cols};
  pack(context, call.pattern, call.values, w);
  packed.pattern = packed_pattern(rows, cols, w.metadata);
  packed.values.data = w.values;
  packed_linear(context, task, packed);
}

void fused_linear(const Context& context, const LinearCall& call) {
  const fused::Epilogue& epilogue = *call.epilogue;
  const MatrixView y = call.y;
  const PartialSums partial = {Backend::kHopper, y.rows, y.cols};
  const std::array parts = {call.workspace, call.workspace.subspan(partial.workspace_bytes())};
  std::array<float*, 2> partial_sums = {};
  for (size_t i = 0; i < parts.size(); ++i) {
    if (epilogue.sums[i].data != nullptr)
      partial_sums[i] = reinterpret_cast<float*>(parts[i].data());
    if (y.empty() && epilogue.maxima[i] != nullptr) {
      find_maxima(context, {.dtype = y.dtype}, epilogue.maxima[i]);
    }
  }
  if (!y.empty()) {
    const auto operands = operands_of(call, in_pairs(call.x), hopper::fused_setting(y.cols));
    visit_precision(call, [&]<class T, bool kFp8>(T, std::bool_constant<kFp8>) {
      hopper::launch_fused<T, kFp8>(context, operands, epilogue, partial_sums);
    });
  }
  for (size_t i = 0; i < parts.size(); ++i)
    finish_sums(context, partial, epilogue.sums[i], parts[i]);
}

}  // namespace thinly::cuda::two_four
