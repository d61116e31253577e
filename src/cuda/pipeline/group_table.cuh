// Fills a `GroupTable` from the groups' ends, which only the device knows.
#pragma once

#include "cuda/pipeline/jobs.h"
#include "cuda/ptx/warp.cuh"

namespace thinly::cuda {

/// `combine` over the lanes before this one, or 0 for the first.
template <class Combine>
__device__ __forceinline__ int of_earlier_lanes(int value, const Combine& combine) {
  const int lane = threadIdx.x % kWarpThreads;
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    const int earlier = __shfl_up_sync(~0U, value, distance);
    if (lane >= distance) value = combine(earlier, value);
  }
  const int before = __shfl_up_sync(~0U, value, 1);
  return lane == 0 ? 0 : before;
}

/// Called by one warp. Whatever `ends` holds, those of the table ascend from 0 to at most `tokens`.
template <int kTileTokens>
__device__ __forceinline__ void fill(GroupTable& table, const int32_t* ends, int groups,
                                     int tokens) {
  const int each = ceil_div(groups, kWarpThreads);
  const int first = threadIdx.x % kWarpThreads * each;
  const int last = smaller(first + each, groups);
  int end = 0;
#pragma unroll 4
  for (int group = first; group < last; ++group) end = max(end, ends[group]);
  end = of_earlier_lanes(min(end, tokens), [](int a, int b) { return max(a, b); });

  int columns = 0;
#pragma unroll 1
  for (int group = first; group < last; ++group) {
    const int start = end;
    end = min(max(start, ends[group]), tokens);
    columns += (static_cast<unsigned>(end - start) + kTileTokens - 1) / kTileTokens;
    table.ends[group] = end;
    table.columns[group] = columns;
  }
  columns = of_earlier_lanes(columns, [](int a, int b) { return a + b; });
#pragma unroll 1
  for (int group = first; group < last; ++group) table.columns[group] += columns;
}

}  // namespace thinly::cuda
