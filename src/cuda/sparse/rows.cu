// y = x w^T + bias for a few tokens, in any format but kBitmask and in any dtype and layout.
//
// A warp takes one row and four tokens. Its lanes take the row's slots in turn, and read x through
// the cache. Nothing is shared between warps.
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/runtime.h"
#include "cuda/sparse/few_tokens_plan.h"
#include "cuda/sparse/launchers.h"

namespace thinly::cuda::sparse {
namespace {

constexpr int kTokens = RowsShape::kTokens;
constexpr int kInFlight = 4;

/// A column of -1 marks a spare slot.
struct Slot {
  int col;
  int64_t place;
};

struct CsrRow {
  const Pattern& pattern;
  int64_t first;
  int count;

  __device__ CsrRow(const Pattern& of, int row)
      : pattern(of), first(of.row_offsets[row]), count(of.row_offsets[row + 1] - first) {}

  __device__ Slot operator[](unsigned i) const {
    return {pattern.column_indices[first + i], source_of(pattern, first + i)};
  }
};

struct TwoFourRow {
  const uint8_t* bits;
  int count;
  int64_t first;
  int cols;

  __device__ TwoFourRow(const Pattern& of, int row)
      : bits(of.bitmask + row * ceil_div(of.cols, 8)),
        count(two_four_row_slots(of.cols)),
        first(int64_t{row} * count),
        cols(of.cols) {}

  __device__ Slot operator[](unsigned i) const {
    const int within = column_of_slot(bits[i / 4] >> (i / 2 % 2 * 4) & 0xFU, i % 2 != 0);
    const int col = i / 2 * 4 + within;
    return {within >= 0 && col < cols ? col : -1, first + i};
  }
};

struct BlockRow {
  const Pattern& pattern;
  int shift;
  int within;
  int64_t first;
  int count;

  __device__ BlockRow(const Pattern& of, int row) : pattern(of), within(row & (of.block_rows - 1)) {
    shift = __ffs(of.block_cols) - 1;
    const int64_t* offsets = of.row_offsets + (row >> (__ffs(of.block_rows) - 1));
    first = offsets[0];
    count = (offsets[1] - first) << shift;
  }

  __device__ Slot operator[](unsigned i) const {
    const int64_t block = first + (i >> shift);
    const int inside = i & ((1 << shift) - 1);
    const int col = (pattern.column_indices[block] << shift) + inside;
    const auto place = BlockPlace::of(pattern, block);
    return {col < pattern.cols ? col : -1,
            place.start + within * int(place.row_stride) + inside * int(place.col_stride)};
  }
};

template <class T, class Row>
__global__ __launch_bounds__(RowsShape::kWarps* kWarpThreads) void rows_kernel(
    const __grid_constant__ LinearCall call) {
  const int lane = threadIdx.x % kWarpThreads;
  const unsigned passes = ceil_div(static_cast<int>(call.x.rows), kTokens);
  const int row = blockIdx.x / passes * RowsShape::kWarps + threadIdx.x / kWarpThreads;
  const int token = blockIdx.x % passes * kTokens;
  const int tokens = static_cast<int>(call.x.rows) - token;
  ptx::wait_for_previous_kernel();
  if (row >= call.pattern.rows) return;

  const Row slots(call.pattern, row);
  float sums[kTokens] = {};
  for (int first = lane; first < slots.count; first += kInFlight * kWarpThreads) {
    int cols[kInFlight];
    T values[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int index = first + i * kWarpThreads;
      const Slot slot = slots[smaller(index, slots.count - 1)];
      cols[i] = index < slots.count ? slot.col : -1;
      values[i] = static_cast<const T*>(call.values.data)[slot.place];
    }
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      if (t >= tokens) break;
      T x[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) x[i] = at<T>(call.x, token + t, max(cols[i], 0));
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (cols[i] >= 0) sums[t] += widen(values[i]) * widen(x[i]);
      }
    }
  }

  const float bias = row < call.bias.size ? read<float>(call.bias, row) : 0;
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    if (t >= tokens) break;
    const float sum = ptx::warp_sum(sums[t]);
    if (lane == 0) at<T>(call.y, token + t, row) = convert<T>(sum + bias);
  }
}

}  // namespace

void rows_linear(const Context& context, const Task&, const LinearCall& call) {
  const LaunchShape shape = {
      ceil_div(call.pattern.rows, RowsShape::kWarps) * ceil_div(call.x.rows, kTokens),
      RowsShape::kWarps * kWarpThreads};
  visit_on_gpu(call.x.dtype, [&]<class T>(T) {
    if (call.pattern.format == Format::kCsr) {
      launch<rows_kernel<T, CsrRow>>(context, shape, call);
    } else if (call.pattern.format == Format::kTwoFour) {
      launch<rows_kernel<T, TwoFourRow>>(context, shape, call);
    } else {
      launch<rows_kernel<T, BlockRow>>(context, shape, call);
    }
  });
}

}  // namespace thinly::cuda::sparse
