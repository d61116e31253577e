// A stable counting sort of the pairs by expert, with no atomics.
//
// Each warp takes a stretch of pairs, 32 at a step, and counts them in its own row of shared
// memory. Sums over the warps and then over the experts give each warp its first row for each
// expert, and it goes through its stretch again. One barrier follows each of these stages. Where
// several blocks share the pairs, a first launch leaves the counts of each in the workspace.
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/routing/launchers.h"
#include "cuda/runtime.h"
#include "formats/routing_rule.h"

namespace thinly::cuda {
namespace {

using namespace routing;

constexpr int kMostWarps = 32;

/// Up to so many steps, one block beats a second launch.
constexpr int kLoneSteps = 4;

struct Arguments {
  SortCall call;
  int32_t* of_blocks;  ///< (blocks, buckets)
  int steps;
  bool only_counts;
};

/// Goes through the warp's pairs, and calls `visit(pair, bucket, rank)`. The rank is the bucket's
/// entry of `counts`, which rises by one with each pair.
template <class Visit>
__device__ __forceinline__ void rank_pairs(const Arguments& args, int* counts, const Visit& visit) {
  const int lane = threadIdx.x % kWarpThreads;
  const int64_t first = int64_t{blockIdx.x * blockDim.x + threadIdx.x - lane} * args.steps + lane;
  const auto bucket_at = [&](int step) {
    const int64_t pair = first + step * kWarpThreads;
    return step < args.steps && pair < args.call.routes.rows() ? args.call.bucket_of(pair) : -1;
  };
  int next = bucket_at(0);
  for (int step = 0; step < args.steps; ++step) {
    const int bucket = next;
    next = bucket_at(step + 1);
    const uint32_t peers = __match_any_sync(~0U, bucket);
    const int before = __popc(peers & ((1U << lane) - 1));
    const int count = bucket < 0 ? 0 : counts[bucket];
    __syncwarp();
    if (bucket >= 0) {
      if (before == 0) counts[bucket] = count + __popc(peers);
      visit(static_cast<int>(first + step * kWarpThreads), bucket, count + before);
    }
    __syncwarp();
  }
}

__global__ __launch_bounds__(kMostWarps* kWarpThreads) void sort_kernel(
    const __grid_constant__ Arguments args) {
  const Routes& routes = args.call.routes;
  const int buckets = static_cast<int>(routes.experts) + 1;
  const int warps = blockDim.x / kWarpThreads;
  const int warp = threadIdx.x / kWarpThreads;
  const int lane = threadIdx.x % kWarpThreads;
  int* const totals = reinterpret_cast<int*>(ptx::shared_memory());
  int* const starts = totals + buckets;
  int* const of_warps = starts + buckets;
  int* const own = of_warps + warp * buckets;
  for (int bucket = lane; bucket < buckets; bucket += kWarpThreads) own[bucket] = 0;
  __syncwarp();
  ptx::wait_for_previous_kernel();

  rank_pairs(args, own, [](int, int, int) {});
  __syncthreads();

  for (int bucket = threadIdx.x; bucket < buckets; bucket += blockDim.x) {
    int total = 0;
    for (int i = 0; i < warps; ++i) {
      const int count = of_warps[i * buckets + bucket];
      of_warps[i * buckets + bucket] = total;
      total += count;
    }
    int earlier = 0;
    if (args.only_counts) {
      args.of_blocks[blockIdx.x * buckets + bucket] = total;
    } else if (gridDim.x > 1) {
      total = 0;
#pragma unroll 8
      for (int block = 0; block < gridDim.x; ++block) {
        const int count = args.of_blocks[block * buckets + bucket];
        total += count;
        if (block < blockIdx.x) earlier += count;
      }
    }
    totals[bucket] = total;
    starts[bucket] = earlier;
  }
  if (args.only_counts) return;
  __syncthreads();

  if (warp == 0) {
    int end = 0;
    for (int base = 0; base < buckets; base += kWarpThreads) {
      const int bucket = base + lane;
      const int total = bucket < buckets ? totals[bucket] : 0;
      end = __shfl_sync(~0U, end, kWarpThreads - 1) + static_cast<int>(ptx::sum_up_to_lane(total));
      if (bucket < buckets) starts[bucket] += end - total;
      if (bucket < routes.experts && blockIdx.x == 0) routes.ends[bucket] = end;
    }
  }
  __syncthreads();

  rank_pairs(args, own, [&](int pair, int bucket, int rank) {
    args.call.place(pair, bucket, starts[bucket] + rank);
  });
}

}  // namespace

void sort_pairs(const Context& context, const SortCall& call) {
  const int64_t row_bytes = (call.routes.experts + 1) * sizeof(int);
  const int64_t all_steps = ceil_div(call.routes.rows(), kWarpThreads);
  const int64_t fitting = shared_bytes_of(Backend::kPortable) / row_bytes - 2;
  const int64_t warps = smaller(smaller(fitting, kMostWarps), all_steps < 4 ? 4 : all_steps);
  const int64_t lone_steps = ceil_div(all_steps, warps);
  const int64_t blocks = lone_steps <= kLoneSteps ? 1 : smaller(lone_steps, kMostSortBlocks);
  const LaunchShape shape = {blocks, static_cast<int>(warps * kWarpThreads),
                             static_cast<int>((warps + 2) * row_bytes)};
  Arguments args = {call, reinterpret_cast<int32_t*>(call.workspace.data()),
                    static_cast<int>(ceil_div(lone_steps, blocks)), true};
  if (blocks > 1) launch<sort_kernel>(context, shape, args);
  args.only_counts = false;
  launch<sort_kernel>(context, shape, args);
}

}  // namespace thinly::cuda
