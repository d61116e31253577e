// A copy of a block matrix's values without its spare columns. A warp takes a block.
#include "cuda/block/launchers.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/vectors.cuh"
#include "cuda/runtime.h"

namespace thinly::cuda::block {
namespace {

constexpr int kWarps = 4;

struct Arguments {
  Pattern pattern;
  const uint16_t* from;
  uint16_t* to;
};

__global__ __launch_bounds__(kWarps* kWarpThreads) void copy_kernel(
    const __grid_constant__ Arguments args) {
  const Pattern& pattern = args.pattern;
  const int64_t block = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpThreads;
  ptx::wait_for_previous_kernel();
  if (block >= pattern.kept) return;
  const auto place = BlockPlace::of(pattern, block);
  const int width = static_cast<int>(pattern.block_cols);
  const int inside = static_cast<int>(pattern.cols) - pattern.column_indices[block] * width;
  const int shift = __ffs(static_cast<int>(place.col_stride)) - 1;
#pragma unroll 4
  for (int first = threadIdx.x % kWarpThreads * 8; first < pattern.block_rows * width;
       first += kWarpThreads * 8) {
    const auto given = Run<uint16_t>::at(args.from + place.start + first);
    Run<uint16_t> run = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (((first + i) >> shift & (width - 1)) < inside) run.fill(i, given.bits(i));
    }
    *reinterpret_cast<uint4*>(args.to + place.start + first) = bit_cast<uint4>(run);
  }
}

}  // namespace

void copy_without_spare_columns(const Context& context, const Pattern& pattern,
                                const VectorView& values, void* to) {
  launch<copy_kernel>(
      context, {ceil_div(pattern.kept, kWarps), kWarps * kWarpThreads},
      Arguments{pattern, static_cast<const uint16_t*>(values.data), static_cast<uint16_t*>(to)});
}

}  // namespace thinly::cuda::block
