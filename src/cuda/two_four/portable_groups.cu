// The grouped product, for any card and any shape.
//
// A block takes a tile of one group's rows and tokens. The host knows only how many tiles there can
// be, so each block finds its own from the ends, and those left over return at once. Warps take
// words of 64 columns in turn, and their sums meet in shared memory, after one barrier. FP8 is
// widened to float16 as it is loaded. fp32 has a kernel without tensor cores, with a warp a row.
#include <cuda_fp8.h>

#include "cuda/dense/operands.h"
#include "cuda/pipeline/warp_sums.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime.h"
#include "cuda/two_four/launchers.h"
#include "cuda/two_four/quantised.h"
#include "cuda/two_four/word_operands.cuh"
#include "formats/fp8_layout.h"

namespace thinly::cuda::two_four {
namespace {

constexpr int kWarps = 4;
constexpr int kFloatRows = 32;
constexpr int kFloatTokens = 16;

struct Arguments {
  MatrixView x;       ///< Row-major. In FP8, its rows end in zeros.
  MatrixView values;  ///< A row's slots.
  bool values_aligned;
  const uint8_t* bitmask;
  int cols;
  Groups groups;
  const float* token_scales;
  const float* row_scales;
  VectorView bias;
  MutableMatrixView y;
};

/// A block's share of the product.
struct Job {
  int stacked;  ///< Its first row of the weight.
  int top;      ///< That row's column of y.
  int rows;
  int first;
  int tokens;  ///< Zero if there is nothing to do.

  /// The whole warp searches, 32 groups at a time.
  __device__ __forceinline__ static Job of(const Arguments& args, int tile_rows, int tile_tokens) {
    const int features = static_cast<int>(args.y.cols);
    const unsigned across = gridDim.x / ceil_div(features, tile_rows);
    const int row = blockIdx.x / across * tile_rows;
    uint32_t tile = blockIdx.x % across;
    for (int base = 0; base < args.groups.count; base += kWarpThreads) {
      const int group = base + threadIdx.x % kWarpThreads;
      const GroupTokens own =
          group < args.groups.count
              ? GroupTokens::of(args.groups.ends, group, static_cast<int>(args.y.rows))
              : GroupTokens{};
      const uint32_t tiles = ceil_div(own.count, tile_tokens);
      const uint32_t through = ptx::sum_up_to_lane(tiles);
      if (const uint32_t reach = __ballot_sync(~0U, tile < through); reach != 0) {
        const int lane = __ffs(static_cast<int>(reach)) - 1;
        const int skipped = (tile - __shfl_sync(~0U, through - tiles, lane)) * tile_tokens;
        return {(base + lane) * features + row, row, smaller(features - row, tile_rows),
                __shfl_sync(~0U, own.first, lane) + skipped,
                smaller(__shfl_sync(~0U, own.count, lane) - skipped, tile_tokens)};
      }
      tile -= __shfl_sync(~0U, through, kWarpThreads - 1);
    }
    return {};
  }

  __device__ __forceinline__ void finish(const Arguments& args, int token, int row,
                                         float sum) const {
    if (args.token_scales != nullptr) {
      sum = sum * args.token_scales[first + token] * args.row_scales[stacked + row];
    }
    if (args.bias.data != nullptr) sum += read<float>(args.bias, stacked + row);
    write({args.y.data, args.y.dtype},
          (first + token) * args.y.row_stride + (top + row) * args.y.col_stride, sum);
  }
};

/// Eight elements of a row in 16 bits, with zeros past its end.
template <class T>
__device__ __forceinline__ uint4 eight_of(const MatrixView& matrix, bool aligned, int row,
                                          int col) {
  if constexpr (sizeof(T) == 2) {
    return bit_cast<uint4>(Run<T>::of(matrix, aligned, row, col));
  } else {
    const int left = static_cast<int>(matrix.cols) - col;
    const uint8_t* start = &at<uint8_t>(matrix, row, col);
    uint64_t bytes = 0;
    if (aligned && left >= 8) {
      bytes = *reinterpret_cast<const uint64_t*>(start);
    } else {
#pragma unroll 1
      for (int i = 0; i < smaller(left, 8); ++i) bytes |= uint64_t{start[i]} << 8 * i;
    }
    const auto pair = [&](int i) {
      const auto two = static_cast<__nv_fp8x2_storage_t>(bytes >> 16 * i);
      return bit_cast<uint32_t>(__nv_cvt_fp8x2_to_halfraw2(two, __NV_E4M3));
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }
}

template <class T, int kTiles>
__global__ __launch_bounds__(kWarps* kWarpThreads) void groups_kernel(
    const __grid_constant__ Arguments args) {
  using Operand = std::conditional_t<sizeof(T) == 1, Half, T>;
  const int g = threadIdx.x % kWarpThreads / 4;
  const int q = threadIdx.x % 4;
  ptx::wait_for_previous_kernel();
  const Job job = Job::of(args, 16 * kTiles, 8 * kTiles);
  if (job.tokens == 0) return;

  WarpSums<kTiles, kTiles> sums = {};
#pragma unroll 1
  for (int left = threadIdx.x / kWarpThreads * kWordCols; left < args.cols;
       left += kWarps * kWordCols) {
    // Rows and tokens past the tile's edge repeat its last.
    Weights w[kTiles];
    uint32_t bits[2 * kTiles];
    Tokens x[kTiles];
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int row = job.stacked + smaller(8 * i + g, job.rows - 1);
      const int col = left + 16 * q;
      w[i / 2].groups[i % 2] = eight_of<T>(args.values, args.values_aligned, row, col / 2);
      bits[i] = col < args.cols ? sixteen_bits(args.bitmask, args.cols, row, col) : 0;
      x[i / 2].halves[i % 2] =
          eight_of<T>(args.x, true, job.first + smaller(i / 2 * 8 + g, job.tokens - 1),
                      left + 16 * Tokens::part(q) + i % 2 * 8);
    }
    uint32_t metadata[kTiles];
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      clear_spare_slots(w[i / 2].groups[i % 2], bits[i]);
      const uint32_t placed = bits[i] << q % 2 * 16;
      const uint32_t half = placed | __shfl_xor_sync(~0U, placed, 1);
      w[i / 2].bits[i % 2] = {__shfl_sync(~0U, half, 0, 4), __shfl_sync(~0U, half, 2, 4)};
      if (i % 2 == 1) metadata[i / 2] = w[i / 2].metadata(q);
    }
#pragma unroll
    for (int j = 0; j < kTiles; ++j) {
      if (8 * j >= job.tokens) break;
      uint32_t b[2][4];
      x[j].operand(q, 0, b[0]);
      x[j].operand(q, 1, b[1]);
#pragma unroll
      for (int i = 0; i < kTiles; ++i) {
        const auto [upper, lower] = w[i].groups;
        ptx::sparse_mma<Operand, 0>(sums.tiles[i][j], {upper.x, lower.x, upper.y, lower.y}, b[0],
                                    metadata[i]);
        ptx::sparse_mma<Operand, 1>(sums.tiles[i][j], {upper.z, lower.z, upper.w, lower.w}, b[1],
                                    metadata[i]);
      }
    }
  }
  sums.add_up(job.tokens, job.rows,
              [&](int token, int row, float sum) { job.finish(args, token, row, sum); });
}

__global__ __launch_bounds__(kWarps* kWarpThreads) void float_groups_kernel(
    const __grid_constant__ Arguments args) {
  const int lane = threadIdx.x % kWarpThreads;
  ptx::wait_for_previous_kernel();
  const Job job = Job::of(args, kFloatRows, kFloatTokens);
  for (int row = threadIdx.x / kWarpThreads; row < job.rows; row += kWarps) {
    const uint8_t* bits = args.bitmask + int64_t{job.stacked + row} * ceil_div(args.cols, 8);
    float sums[kFloatTokens] = {};
    for (int slot = lane; slot < args.values.cols; slot += kWarpThreads) {
      const int within = column_of_slot(bits[slot / 4] >> slot / 2 % 2 * 4 & 0xFU, slot % 2 != 0);
      const int col = slot / 2 * 4 + within;
      if (within < 0 || col >= args.cols) continue;
      const float value = at<float>(args.values, job.stacked + row, slot);
#pragma unroll
      for (int t = 0; t < kFloatTokens; ++t) {
        if (t < job.tokens) sums[t] += value * at<float>(args.x, job.first + t, col);
      }
    }
    float own = 0;
#pragma unroll
    for (int t = 0; t < kFloatTokens; ++t) {
      const float sum = ptx::warp_sum(sums[t]);
      if (t == lane) own = sum;
    }
    if (lane < job.tokens) job.finish(args, lane, row, own);
  }
}

/// Each group may end in a partial tile.
int64_t blocks_for(const Arguments& args, int tile_rows, int tile_tokens) {
  const int64_t partial = smaller(args.groups.count, args.y.rows);
  return ceil_div(args.y.cols, tile_rows) * (partial + (args.y.rows - partial) / tile_tokens);
}

template <class T, int kTiles>
void launch_tiles(const Context& context, const Arguments& args) {
  launch<groups_kernel<T, kTiles>>(
      context,
      {blocks_for(args, 16 * kTiles, 8 * kTiles), kWarps * kWarpThreads,
       kWarps * sizeof(typename WarpSums<kTiles, kTiles>::Part)},
      args);
}

}  // namespace

void portable_groups_linear(const Context& context, const Task& /*task*/, const LinearCall& call) {
  const auto values = MatrixView::row_major(call.values.data, call.values.dtype, call.pattern.rows,
                                            two_four_row_slots(call.pattern.cols));
  Arguments args = {.x = call.x,
                    .values = values,
                    .values_aligned = values.cols % 8 == 0,
                    .bitmask = call.pattern.bitmask,
                    .cols = static_cast<int>(call.pattern.cols),
                    .groups = call.groups,
                    .token_scales = nullptr,
                    .row_scales = call.scales,
                    .bias = call.bias,
                    .y = call.y};
  const auto launch_for = [&]<class T>(T) {
    (call.plan.setting == 0 ? launch_tiles<T, 2> : launch_tiles<T, 4>)(context, args);
  };
  Workspace room = call.workspace;
  if (call.encoding == Encoding::kFp8Rows && args.cols > 0) {
    const int64_t pitch = fp8::row_bytes(args.cols);
    const RoundedTokens x = {take<std::byte>(room, call.x.rows * pitch), pitch,
                             take<float>(room, call.x.rows)};
    round_tokens(context, call.x, x);
    args.x = MatrixView::row_major(x.data, DType::kFloat8, call.x.rows, pitch);
    args.token_scales = x.scales;
    launch_for(fp8::E4m3{});
  } else if (call.y.dtype == DType::kFloat32) {
    launch<float_groups_kernel>(
        context, {blocks_for(args, kFloatRows, kFloatTokens), kWarps * kWarpThreads}, args);
  } else {
    args.x = row_major(context, call.x, room);
    visit_narrow(call.y.dtype, launch_for);
  }
}

}  // namespace thinly::cuda::two_four
