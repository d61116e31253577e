// A small 2:4 layer's gradients, as dense products in one launch.
//
// A block computes 64 by 64 of one result: grad W, with W masked as it is loaded; grad^T x, of
// which a fixed pattern keeps its own entries; or grad^T times ones, for the bias. Its eight warps
// take 16 by 32 each. Operands and sums pass through the same shared memory.
#include <mma.h>

#include "cuda/backend.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/vectors.cuh"
#include "cuda/runtime.h"
#include "formats/sparse_layout.h"
#include "formats/two_four_mask.h"

namespace thinly::cuda {
namespace {

namespace wmma = nvcuda::wmma;
using thinly::two_four::SmallGradients;

constexpr int kSide = SmallGradients::kSide;
constexpr int kStep = SmallGradients::kStep;
constexpr int kThreads = 256;
// Eight more elements in a row spread a column over the banks.
constexpr int kPitch = kSide + 8;
constexpr int kStepPitch = kStep + 8;

struct Arguments {
  SmallGradients call;
  int input_blocks;
  int weight_blocks;
};

union alignas(32) Shared {
  uint16_t operands[2][kStep * kPitch];
  float sums[kSide][kPitch];
};

/// Eight 16-bit elements, and a bit for each that is not to be taken as zero.
struct Eight {
  uint4 words;
  uint32_t kept = 0xFFU;
};

/// Copies kRows by kCols from (top, left) of a matrix of rows by cols, which `load` reads. Places
/// past an edge load the last one inside, so that no load waits behind a branch.
template <int kRows, int kCols, class Load>
__device__ __forceinline__ void fetch(Eight (&to)[kRows * kCols / 8 / kThreads], const Load& load,
                                      int top, int left, int rows, int cols) {
#pragma unroll
  for (int i = 0; i < kRows * kCols / 8 / kThreads; ++i) {
    const int place = 8 * (i * kThreads + threadIdx.x);
    const int row = top + place / kCols;
    const int col = left + place % kCols;
    to[i] = load(min(row, rows - 1), min(col, cols - 8));
    to[i].kept &= row < rows && col < cols ? 0xFFU : 0;
  }
}

template <int kCols, int kCount>
__device__ __forceinline__ void stage(const Eight (&from)[kCount], uint16_t* to) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int place = 8 * (i * kThreads + threadIdx.x);
    const auto& [words, kept] = from[i];
    const auto pair = [](uint32_t bits) { return ((bits & 1U) | (bits & 2U) << 15) * 0xFFFFU; };
    *reinterpret_cast<uint4*>(to + place / kCols * (kCols + 8) + place % kCols) = {
        words.x & pair(kept), words.y & pair(kept >> 2), words.z & pair(kept >> 4),
        words.w & pair(kept >> 6)};
  }
}

/// A contiguous 16-bit matrix.
struct Plain {
  const void* data;
  int cols;

  __device__ __forceinline__ Eight operator()(int row, int col) const {
    return {static_cast<const uint4*>(data)[(row * cols + col) / 8]};
  }
};

/// Leaves in `shared.sums` the square at (top, left) of grad B, or if kTurned of grad^T B.
template <class T, bool kTurned, class Load>
__device__ __forceinline__ void multiply(const SmallGradients& call, const Load& b, int top,
                                         int left, Shared& shared) {
  using Element = std::conditional_t<std::is_same_v<T, Half>, __half, __nv_bfloat16>;
  using Order = std::conditional_t<kTurned, wmma::col_major, wmma::row_major>;
  const int tokens = static_cast<int>(call.grad.rows);
  const int rows = static_cast<int>(call.grad.cols);
  const int depth = kTurned ? tokens : rows;
  const Plain grad = {call.grad.data, rows};
  const int down = threadIdx.x / 64 * 16;
  const int across = threadIdx.x / 32 % 2 * 32;
  const auto* a_tile = reinterpret_cast<const Element*>(shared.operands[0]);
  const auto* b_tile = reinterpret_cast<const Element*>(shared.operands[1]);

  wmma::fragment<wmma::accumulator, 16, 16, 16, float> sums[2];
  wmma::fill_fragment(sums[0], 0.0F);
  wmma::fill_fragment(sums[1], 0.0F);
  for (int start = 0; start < depth; start += kStep) {
    Eight of_a[kSide * kStep / 8 / kThreads];
    Eight of_b[kSide * kStep / 8 / kThreads];
    if constexpr (kTurned) {
      fetch<kStep, kSide>(of_a, grad, start, top, tokens, rows);
    } else {
      fetch<kSide, kStep>(of_a, grad, top, start, tokens, rows);
    }
    fetch<kStep, kSide>(of_b, b, start, left, depth, static_cast<int>(call.cols));
    stage<kTurned ? kSide : kStep>(of_a, shared.operands[0]);
    stage<kSide>(of_b, shared.operands[1]);
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kStep; k += 16) {
      wmma::fragment<wmma::matrix_a, 16, 16, 16, Element, Order> a_part;
      wmma::load_matrix_sync(a_part, a_tile + (kTurned ? k * kPitch + down : down * kStepPitch + k),
                             kTurned ? kPitch : kStepPitch);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        wmma::fragment<wmma::matrix_b, 16, 16, 16, Element, wmma::row_major> b_part;
        wmma::load_matrix_sync(b_part, b_tile + k * kPitch + across + 16 * i, kPitch);
        wmma::mma_sync(sums[i], a_part, b_part, sums[i]);
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    wmma::store_matrix_sync(&shared.sums[down][across + 16 * i], sums[i], kPitch,
                            wmma::mem_row_major);
  }
  __syncthreads();
}

template <class T>
__device__ __forceinline__ void multiply_by_weight(const SmallGradients& call, int top, int left,
                                                   Shared& shared) {
  const int cols = static_cast<int>(call.cols);
  const void* weight = call.weight.data;
  const auto of_tiles = [&](int row, int col) {
    const uint64_t word = reinterpret_cast<const uint64_t*>(call.mask)[(row / 8 * cols + col) / 8];
    return static_cast<uint32_t>(thinly::two_four::from_tile_mask(word) >> row % 8 * 8) & 0xFFU;
  };
  const auto fixed = [&](int row, int col) {
    const int place = (row * cols + col) / 8;
    const uint32_t bits = call.mask[place];
    const uint2 groups = static_cast<const uint2*>(weight)[place];
    const auto second = static_cast<uint32_t>(sparse::in_second_slot(bits));
    // Each of two columns takes one of its group's two slots.
    const auto pair = [](uint32_t group, uint32_t later) {
      return __byte_perm(group, 0, 0x1010U + (later & 1U) * 0x22U + (later & 2U) * 0x1100U);
    };
    return Eight{{pair(groups.x, second), pair(groups.x, second >> 2), pair(groups.y, second >> 4),
                  pair(groups.y, second >> 6)},
                 bits};
  };
  const auto narrow = [&](int row, int col) {
    return Eight{Plain{weight, cols}(row, col).words, of_tiles(row, col)};
  };
  const auto wide = [&](int row, int col) {
    const float4* fours = static_cast<const float4*>(weight) + (row * cols + col) / 4;
    const float4 a = fours[0];
    const float4 b = fours[1];
    return Eight{{ptx::pack_pair<T>(a.x, a.y), ptx::pack_pair<T>(a.z, a.w),
                  ptx::pack_pair<T>(b.x, b.y), ptx::pack_pair<T>(b.z, b.w)},
                 of_tiles(row, col)};
  };
  if (call.is_fixed) {
    multiply<T, false>(call, fixed, top, left, shared);
  } else if (call.weight.dtype == DType::kFloat32) {
    multiply<T, false>(call, wide, top, left, shared);
  } else {
    multiply<T, false>(call, narrow, top, left, shared);
  }
}

/// Writes the square at (top, left) of a result of rows by cols, or what `bitmask` keeps of it.
__device__ __forceinline__ void store(const Shared& shared, const MutableVectorView& result,
                                      const uint8_t* bitmask, int top, int left, int rows,
                                      int cols) {
  for (int i = 8 * threadIdx.x; i < kSide * kSide; i += 8 * kThreads) {
    const int row = top + i / kSide;
    const int col = left + i % kSide;
    if (row >= rows || col >= cols) continue;
    const int place = row * cols + col;
    const float* sums = &shared.sums[i / kSide][i % kSide];
    if (bitmask == nullptr) {
      for (int c = 0; c < 8; ++c) write(result, place + c, sums[c]);
      continue;
    }
    const uint32_t bits = bitmask[place / 8];
    for (int slot = 0; slot < 4; ++slot) {
      const int first = slot / 2 * 4;
      const int c = sparse::column_of_slot(bits >> first & 15U, slot % 2 != 0);
      write(result, place / 2 + slot, c < 0 ? 0.0F : sums[first + c]);
    }
  }
}

template <class T>
__global__ __launch_bounds__(kThreads, 1) void small_gradients_kernel(
    const __grid_constant__ Arguments args) {
  __shared__ Shared shared;
  const SmallGradients& call = args.call;
  const int rows = static_cast<int>(call.grad.cols);
  const int cols = static_cast<int>(call.cols);
  const int across = ceil_div(cols, kSide);
  int block = blockIdx.x;
  ptx::wait_for_previous_kernel();

  if (block < args.input_blocks) {
    const int top = block / across * kSide;
    const int left = block % across * kSide;
    multiply_by_weight<T>(call, top, left, shared);
    store(shared, call.of_x, nullptr, top, left, static_cast<int>(call.grad.rows), cols);
  } else if ((block -= args.input_blocks) < args.weight_blocks) {
    const int top = block / across * kSide;
    const int left = block % across * kSide;
    multiply<T, true>(call, Plain{call.x.data, cols}, top, left, shared);
    store(shared, call.of_weight, call.is_fixed ? call.mask : nullptr, top, left, rows, cols);
  } else {
    const int top = (block - args.weight_blocks) * kSide;
    const uint32_t two = ptx::pack_pair<T>(1, 1);
    const auto ones = [&](int, int) { return Eight{{two, two, two, two}}; };
    multiply<T, true>(call, ones, top, 0, shared);
    if (const int i = threadIdx.x; i < kSide && top + i < rows) {
      write(call.of_bias, top + i, shared.sums[i][0]);
    }
  }
}

}  // namespace

void small_gradients(const Context& context, const SmallGradients& call) {
  const auto blocks = [](const MutableVectorView& result, int64_t rows, int64_t cols) {
    const int64_t tiles = ceil_div(rows, kSide) * ceil_div(cols, kSide);
    return result.data == nullptr ? 0 : static_cast<int>(tiles);
  };
  const Arguments arguments = {call, blocks(call.of_x, call.grad.rows, call.cols),
                               blocks(call.of_weight, call.grad.cols, call.cols)};
  const int all =
      arguments.input_blocks + arguments.weight_blocks + blocks(call.of_bias, call.grad.cols, 1);
  visit_narrow(call.grad.dtype, [&]<class T>(T) {
    launch<small_gradients_kernel<T>>(context, {all, kThreads}, arguments);
  });
}

}  // namespace thinly::cuda
