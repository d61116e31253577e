// Masked decay in one pass. A thread chooses the mask of an 8x8 block in registers, as the tile
// kernel does, and adds what that prunes to the same block of the gradient.
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime.h"
#include "cuda/two_four/launchers.h"
#include "cuda/two_four/register_block.cuh"
#include "formats/tile_rule.h"

namespace thinly::cuda::two_four {
namespace {

constexpr int kThreads = 128;

struct Arguments {
  DecayCall call;
  Storage source;
  Storage grad;
};

template <class T>
__global__ __launch_bounds__(kThreads, sizeof(T) == 2 ? 4 : 2) void decay_kernel(
    const __grid_constant__ Arguments args) {
  const DecayCall& call = args.call;
  const int rows = static_cast<int>(call.matrix.rows);
  const int cols = static_cast<int>(call.matrix.cols);

  // Neighbouring threads read neighbouring memory.
  const bool down = args.source == Storage::kColumnMajor;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int line = ceil_div(down ? rows : cols, kBlock);
  const auto near = static_cast<int>(index % line) * kBlock;
  const auto far = static_cast<int>(index / line) * kBlock;
  const int row = down ? near : far;
  const int col = down ? far : near;
  const BlockMask present = inside(rows - row, cols - col);
  ptx::wait_for_previous_kernel();
  if (present == 0) return;

  const auto source = load<T>(call.matrix, args.source, row, col, present);
  // Few threads are resident, so the gradient must travel while the mask is chosen.
  if (~present == 0 && args.grad != Storage::kOther) {
    const bool across = args.grad == Storage::kRowMajor;
    const T* first = &at<T>(call.grad, row, col);
#pragma unroll
    for (int i = 0; i < kBlock; ++i) {
      ptx::prefetch_line(first + i * (across ? call.grad.row_stride : call.grad.col_stride));
    }
  }
  const auto pruned = source.masked(~choose_mask(source, present, call.algorithm));
  const float factor = static_cast<float>(call.rate) * (call.scale != nullptr ? *call.scale : 1);
  auto grad = load<T>(call.grad, args.grad, row, col, present);
  grad.for_each_word([&](int r, int w) {
    const auto sum = [&](int c) { return widen(grad(r, c)) + factor * widen(pruned(r, c)); };
    if constexpr (sizeof(T) == 2) {
      grad.words[r][w] = ptx::pack_pair<T>(sum(2 * w), sum(2 * w + 1));
    } else {
      grad.words[r][w] = bit_cast<uint32_t>(sum(w));
    }
  });
  store(grad, call.grad, args.grad, row, col, present);
}

}  // namespace

void add_pruned(const Context& context, const DecayCall& call) {
  const Arguments arguments = {call, storage_of(call.matrix), storage_of(call.grad)};
  const int64_t blocks = ceil_div(call.matrix.rows, kBlock) * ceil_div(call.matrix.cols, kBlock);
  visit_on_gpu(call.matrix.dtype, [&]<class T>(T) {
    launch<decay_kernel<T>>(context, {ceil_div(blocks, kThreads), kThreads}, arguments);
  });
}

}  // namespace thinly::cuda::two_four
