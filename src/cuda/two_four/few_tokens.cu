// y = x w^T + bias for up to 32 tokens and a 16-bit kTwoFour weight, read in place.
//
// A block takes a few tiles of 16 rows, and its warps take steps of the depth in turn.
//
// The warps' sums meet in shared memory, after one barrier. Where blocks split the depth too, a
// second kernel adds up their parts.
#include "cuda/dense/operands.h"
#include "cuda/pipeline/warp_sums.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/runtime.h"
#include "cuda/two_four/launchers.h"
#include "cuda/two_four/word_operands.cuh"
#include "plan/few_tokens.h"

namespace thinly::cuda::two_four {
namespace {

struct Arguments {
  MatrixView x;
  const uint4* values;
  const uint2* bitmask;
  VectorView bias;
  MutableMatrixView y;
  float* partial;  ///< (splits, tokens, rows), or null.
  int splits;
};

template <class T, int kRowTiles, int kTokenTiles>
__global__ __launch_bounds__(FewTwoFourShape::kMostWarps* kWarpThreads,
                             1) void few_two_four_kernel(const __grid_constant__ Arguments args) {
  constexpr int kRows = 16 * kRowTiles;
  constexpr int kStepWords = kRowTiles * kTokenTiles <= 4 ? 4 / kRowTiles : 1;
  const int lane = threadIdx.x % kWarpThreads;
  const int warp = ptx::uniform(threadIdx.x / kWarpThreads);
  const int warps = blockDim.x / kWarpThreads;
  const int g = lane / 4;
  const int q = lane % 4;
  const int rows = static_cast<int>(args.y.cols);
  const int tokens = static_cast<int>(args.x.rows);
  const int words = static_cast<int>(args.x.cols / kWordCols);
  const int top = blockIdx.x / args.splits * kRows;
  const int split = blockIdx.x % args.splits;
  const int share = round_up(ceil_div(words, args.splits), 4);
  const int first = split * share + warp * kStepWords;
  const int last = smaller((split + 1) * share, words);
  const int stride = warps * kStepWords;

  // Rows past the edge repeat the last one.
  const uint4* values = args.values + int64_t{top} * words * 4;
  const uint2* bitmask = args.bitmask + int64_t{top} * words;
  const auto word_index = [&](int row, int word) {
    return smaller(row, rows - 1 - top) * words + word;
  };
  const ptx::Streaming stream;
  ptx::wait_for_previous_kernel();

  WarpSums<kRowTiles, kTokenTiles> sums = {};
#pragma unroll 1
  for (int step = first; step < last; step += stride) {
    Weights w[kStepWords][kRowTiles];
    Tokens x[kStepWords][kTokenTiles];
#pragma unroll
    for (int k = 0; k < kStepWords; ++k) {
      const int word = smaller(step + k, last - 1);
#pragma unroll
      for (int i = 0; i < 2 * kRowTiles; ++i) {
        const int index = word_index(8 * i + g, word);
        w[k][i / 2].groups[i % 2] = stream.vector(values + 4 * index + q);
        w[k][i / 2].bits[i % 2] = stream.half_vector(bitmask + index);
      }
    }
    // The weights have furthest to come, so no other load or use may move ahead of them.
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kStepWords * kTokenTiles; ++i) {
      const int word = smaller(step + i / kTokenTiles, last - 1);
      const int token = smaller(8 * (i % kTokenTiles) + g, tokens - 1);
      const auto* part = reinterpret_cast<const uint4*>(
          &at<T>(args.x, token, word * kWordCols + 16 * Tokens::part(q)));
      x[i / kTokenTiles][i % kTokenTiles] = {{part[0], part[1]}};
    }
    __syncwarp();

#pragma unroll
    for (int k = 0; k < kStepWords; ++k) {
      if (step + k >= last) break;
      uint32_t b[kTokenTiles][2][4];
#pragma unroll
      for (int j = 0; j < 2 * kTokenTiles; ++j) x[k][j / 2].operand(q, j % 2, b[j / 2][j % 2]);
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) {
        const uint32_t metadata = w[k][i].metadata(q);
        w[k][i].clear_spare(q);
        const auto [upper, lower] = w[k][i].groups;
#pragma unroll
        for (int j = 0; j < kTokenTiles; ++j) {
          ptx::sparse_mma<T, 0>(sums.tiles[i][j], {upper.x, lower.x, upper.y, lower.y}, b[j][0],
                                metadata);
          ptx::sparse_mma<T, 1>(sums.tiles[i][j], {upper.z, lower.z, upper.w, lower.w}, b[j][1],
                                metadata);
        }
      }
    }
  }

  sums.add_up(tokens, rows - top, [&](int token, int row, float sum) {
    if (args.partial == nullptr) {
      write_with_bias<T>(args.y, args.bias, token, top + row, sum);
    } else {
      args.partial[(int64_t{split} * tokens + token) * rows + top + row] = sum;
    }
  });
}

constexpr int kSumThreads = 256;

template <class T>
__global__ __launch_bounds__(kSumThreads) void add_splits_kernel(
    const __grid_constant__ Arguments args) {
  const auto tokens = static_cast<unsigned>(args.y.rows);
  const int token = blockIdx.x % tokens;
  const int row = blockIdx.x / tokens * kSumThreads + threadIdx.x;
  ptx::wait_for_previous_kernel();
  if (row >= args.y.cols) return;
  float sum = 0;
#pragma unroll 4
  for (int split = 0; split < args.splits; ++split) {
    sum += args.partial[(split * tokens + token) * args.y.cols + row];
  }
  write_with_bias<T>(args.y, args.bias, token, row, sum);
}

template <class T, int kRowTiles, int kTokenTiles = 1>
void launch_for(const Context& context, const FewTwoFourShape& shape, const Arguments& arguments) {
  if (shape.token_tiles == kTokenTiles) {
    const int warp_bytes = sizeof(typename WarpSums<kRowTiles, kTokenTiles>::Part);
    const LaunchShape grid = {ceil_div(arguments.y.cols, 16 * kRowTiles) * shape.splits,
                              shape.warps * kWarpThreads, shape.warps * warp_bytes};
    launch<few_two_four_kernel<T, kRowTiles, kTokenTiles>>(context, grid, arguments);
  } else if constexpr (kRowTiles * kTokenTiles < 8) {
    launch_for<T, kRowTiles, 2 * kTokenTiles>(context, shape, arguments);
  }
}

}  // namespace

void few_tokens_linear(const Context& context, const Task& task, const LinearCall& call) {
  const auto shape = FewTwoFourShape::of(task, call.plan.setting);
  const MutableMatrixView& y = call.y;
  Workspace room = call.workspace;
  const Arguments arguments = {
      row_major(context, call.x, room),
      static_cast<const uint4*>(call.values.data),
      reinterpret_cast<const uint2*>(call.pattern.bitmask),
      call.bias,
      y,
      shape.splits > 1 ? take<float>(room, shape.splits * y.rows * y.cols) : nullptr,
      shape.splits};
  visit_narrow(y.dtype, [&]<class T>(T) {
    (shape.row_tiles == 2 ? launch_for<T, 2> : launch_for<T, 4>)(context, shape, arguments);
    if (shape.splits > 1) {
      launch<add_splits_kernel<T>>(context, {ceil_div(y.cols, kSumThreads) * y.rows, kSumThreads},
                                   arguments);
    }
  });
}

}  // namespace thinly::cuda::two_four
