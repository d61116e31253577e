// y = x w^T + bias for e4m3 operands, on cards without Hopper's instructions.
//
// Every e4m3 number is a float16, so both operands are widened in registers, for mma.sp. A block
// takes a few tiles of 16 rows, and its warps take steps of 128 columns in turn. Lane q loads the
// groups 8 q to 8 q + 7 of a step, so MMA m of the step's four has, as its group j, the step's
// group 8 (j % 4) + 2 m + j / 4, and the metadata and x are put into that order.
//
// The warps' sums meet in shared memory, after one barrier.
#include "cuda/pipeline/warp_sums.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/runtime.h"
#include "cuda/two_four/quantised.h"
#include "formats/sparse_layout.h"
#include "formats/two_four_mask.h"

namespace thinly::cuda::two_four {
namespace {

constexpr int kWarps = 4;
constexpr int kRowTiles = 2;
constexpr int kRows = 16 * kRowTiles;

/// Two bytes of a word as float16, each 256 times too small.
__device__ __forceinline__ uint32_t widened(uint32_t word, bool upper) {
  const uint32_t spread = __byte_perm(word, 0, upper ? 0x3424 : 0x1404);
  return (spread & 0x80008000U) | (spread & 0x7F007F00U) >> 1;
}

__device__ __forceinline__ uint32_t word_of(const uint4& words, int i) {
  return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
}

/// Nibble `group` of each of the four words.
__device__ __forceinline__ uint32_t every_eighth(const uint4& bits, int group) {
  uint32_t four = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) four |= (word_of(bits, i) >> 4 * group & 0xFU) << 4 * i;
  return four;
}

template <int kTokenTiles>
__global__ __launch_bounds__(kWarps* kWarpThreads) void quantised_kernel(
    const __grid_constant__ QuantisedCall args) {
  const int g = threadIdx.x % kWarpThreads / 4;
  const int q = threadIdx.x % 4;
  const int rows = static_cast<int>(args.y.cols);
  const int tokens = static_cast<int>(args.y.rows);
  const unsigned across = ceil_div(tokens, 8 * kTokenTiles);
  const int top = blockIdx.x / across * kRows;
  const int first = blockIdx.x % across * 8 * kTokenTiles;
  ptx::wait_for_previous_kernel();

  WarpSums<kRowTiles, kTokenTiles> sums = {};
#pragma unroll 1
  for (int step = threadIdx.x / kWarpThreads; step < args.x.pitch / 128; step += kWarps) {
    uint4 groups[2 * kRowTiles];
    uint4 bits[2 * kRowTiles];
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      const int row = smaller(top + 8 * i + g, rows - 1);
      groups[i] = reinterpret_cast<const uint4*>(args.values.row(row))[4 * step + q];
      bits[i] = reinterpret_cast<const uint4*>(args.bits.row(row))[step];
    }
    uint32_t a[kRowTiles][4][4];
    uint32_t metadata[kRowTiles][4];
#pragma unroll
    for (int i = 0; i < 4 * kRowTiles; ++i) {
      const int tile = i / 4;
      const int m = i % 4;
#pragma unroll
      for (int j = 0; j < 4; ++j)
        a[tile][m][j] = widened(word_of(groups[2 * tile + j % 2], m), j >= 2);
      metadata[tile][m] = static_cast<uint32_t>(
          thinly::two_four::metadata_of(every_eighth(bits[2 * tile], 2 * m + q % 2) |
                                        every_eighth(bits[2 * tile + 1], 2 * m + q % 2) << 16));
    }
#pragma unroll
    for (int j = 0; j < kTokenTiles; ++j) {
      const int token = smaller(first + 8 * j + g, tokens - 1);
      const auto* x = reinterpret_cast<const uint4*>(args.x.data + token * args.x.pitch) +
                      (8 * step + q / 2 * 2);
      const uint4 words[2][2] = {{x[0], x[1]}, {x[4], x[5]}};
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        uint32_t b[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          b[i] = widened(word_of(words[i % 2][m / 2], m % 2 * 2 + i / 2), q % 2 != 0);
        }
#pragma unroll
        for (int i = 0; i < kRowTiles; ++i) {
          ptx::sparse_mma<Half, 0>(sums.tiles[i][j], a[i][m], b, metadata[i][m]);
        }
      }
    }
  }

  sums.add_up(
      smaller(tokens - first, 8 * kTokenTiles), rows - top, [&](int token, int row, float sum) {
        const float scaled =
            sum * 0x1p16F * args.x.scales[first + token] * args.row_scales[top + row];
        const float bias = args.bias.data == nullptr ? 0 : read<float>(args.bias, top + row);
        write({args.y.data, args.y.dtype},
              (first + token) * args.y.row_stride + (top + row) * args.y.col_stride, scaled + bias);
      });
}

template <int kTokenTiles>
void launch_for(const Context& context, const QuantisedCall& call) {
  const LaunchShape shape = {ceil_div(call.y.cols, kRows) * ceil_div(call.y.rows, 8 * kTokenTiles),
                             kWarps * kWarpThreads,
                             kWarps * sizeof(typename WarpSums<kRowTiles, kTokenTiles>::Part)};
  launch<quantised_kernel<kTokenTiles>>(context, shape, call);
}

}  // namespace

void portable_quantised_linear(const Context& context, const QuantisedCall& call) {
  (call.y.rows <= 8    ? launch_for<1>
   : call.y.rows <= 32 ? launch_for<4>
                       : launch_for<8>)(context, call);
}

}  // namespace thinly::cuda::two_four
