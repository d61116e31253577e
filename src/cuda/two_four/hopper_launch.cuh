// From a call's run-time setting to one instance of the Hopper kernel.
#pragma once

#include <utility>

#include "cuda/backend.h"
#include "cuda/pipeline/tensor_map.h"
#include "cuda/runtime.h"
#include "cuda/two_four/hopper_kernel.cuh"
#include "cuda/two_four/hopper_launch.h"

namespace thinly::cuda::two_four::hopper {

using thinly::two_four::Layout;
using thinly::two_four::LinearCall;

template <class C>
void launch_config(const Context& context, const LinearCall& call, const Problem& problem) {
  const Layout layout = Layout::of(call.w.rows, call.w.cols);
  const Schedule schedule = schedule_of(problem, call.plan.setting);
  const int x_parts = schedule.sharing == Sharing::kX ? 2 : 1;
  const bool y_row_major = problem.y == Storage::kRowMajor;
  const Arguments arguments = {
      .x = C::kXRowMajor ? tensor_map(call.x, C::kTokens / x_parts)
                         : tensor_map(call.x.t(), kRecordSide / x_parts),
      .y = y_row_major ? tensor_map(call.y, C::Stager::kPieceTokens)
                       : tensor_map(call.y.t(), kRecordSide),
      .values = static_cast<const std::byte*>(call.w.values),
      .metadata = static_cast<const std::byte*>(call.w.metadata),
      .bias = call.bias.data != nullptr ? call.bias : VectorView{},
      .schedule = schedule,
      .slabs = static_cast<int>(layout.slabs),
      .steps = static_cast<int>(layout.steps),
      .y_row_major = y_row_major,
  };
  const int blocks = schedule.clusters(current_target().multiprocessors) * schedule.cluster();
  launch<product<C>>(context, {blocks, C::kThreads, C::kSharedBytes, schedule.cluster()},
                     arguments);
}

template <class T, int kTile = 0>
void launch_tile(const Context& context, const LinearCall& call, const Problem& problem) {
  if constexpr (kTile < kTiles.size()) {
    if (tile_index(call.plan.setting) != kTile) {
      launch_tile<T, kTile + 1>(context, call, problem);
    } else if (problem.x == Storage::kRowMajor) {
      launch_config<Config<T, kTile, true>>(context, call, problem);
    } else if constexpr (kTiles[kTile].takes_column_major()) {
      launch_config<Config<T, kTile, false>>(context, call, problem);
    }
  }
}

template <class T>
void launch_product(const Context& context, const LinearCall& call) {
  launch_tile<T>(context, call, Problem::of(call.x, call.y));
}

}  // namespace thinly::cuda::two_four::hopper
