// The passes around a grouped product. A thread takes one run of eight columns, and a warp one of
// the weights' gradients. There are no barriers.
#include "cuda/backend.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/vectors.cuh"
#include "cuda/routing/launchers.h"
#include "cuda/runtime.h"
#include "formats/routing_rule.h"

namespace thinly::cuda {
namespace {

using namespace routing;

/// With fewer, a long pass waits for its blocks to start, not for memory.
constexpr int kThreads = 256;

/// For a call that is `in_vectors`.
template <class T>
struct VectorIo {
  using W = float;

  __device__ __forceinline__ static Numbers<W> load(const MatrixView& matrix, int row, int col) {
    const auto stored =
        Run<T, kRun>::at(static_cast<const T*>(matrix.data) + row * matrix.row_stride + col);
    Numbers<W> run;
#pragma unroll
    for (int i = 0; i < kRun; ++i) run.at[i] = stored[i];
    return run;
  }

  __device__ __forceinline__ static void store(const MutableMatrixView& matrix, int row, int col,
                                               const Numbers<W>& run) {
    const auto word = [&](int i) {
      if constexpr (sizeof(T) == 2) {
        return ptx::pack_pair<T>(run.at[2 * i], run.at[2 * i + 1]);
      } else {
        return __float_as_uint(run.at[i]);
      }
    };
    auto* to =
        reinterpret_cast<uint4*>(static_cast<T*>(matrix.data) + row * matrix.row_stride + col);
#pragma unroll
    for (int i = 0; i < kRun / kVectorElements<T>; ++i) {
      to[i] = {word(4 * i), word(4 * i + 1), word(4 * i + 2), word(4 * i + 3)};
    }
  }
};

struct Arguments {
  PassCall call;
  unsigned runs;    ///< In a row.
  unsigned pieces;  ///< The blocks that share a row, each a `width` of runs.
  int width_bits;   ///< A block is 2^width_bits runs wide, and as many rows high as that leaves.
};

template <class Io, Pass kPass>
__global__ __launch_bounds__(kThreads) void pass_kernel(const __grid_constant__ Arguments args) {
  const PassCall& call = args.call;
  ptx::wait_for_previous_kernel();
  if constexpr (kPass == Pass::kWeightsGradient) {
    const int pair = blockIdx.x * (kThreads / kWarpThreads) + threadIdx.x / kWarpThreads;
    const int lane = threadIdx.x % kWarpThreads;
    if (pair >= call.rows) return;
    const float sum = ptx::warp_sum(weight_gradient_part<Io>(call, pair, lane, kWarpThreads));
    if (lane == 0) write(call.of_weights, pair, sum);
  } else if constexpr (kPass == Pass::kClear) {
    // There is seldom anything to clear, so a few blocks take it all.
    for (int64_t row = first_ungrouped(call) + blockIdx.x; row < call.rows; row += gridDim.x) {
      for (unsigned run = threadIdx.x; run < args.runs; run += kThreads) {
        pass_run<Io, kPass>(call, static_cast<int>(row), run * kRun);
      }
    }
  } else {
    const unsigned row =
        blockIdx.x / args.pieces * (kThreads >> args.width_bits) + (threadIdx.x >> args.width_bits);
    const unsigned run = (blockIdx.x % args.pieces << args.width_bits) +
                         (threadIdx.x & ((1U << args.width_bits) - 1));
    if (row < call.rows && run < args.runs) pass_run<Io, kPass>(call, row, run * kRun);
  }
}

}  // namespace

void routing_pass(const Context& context, const PassCall& call) {
  const int64_t runs = ceil_div(call.cols, kRun);
  // The widest block that idles no more than a warp's width would.
  int width_bits = 5;
  while ((2 << width_bits) <= kThreads && round_up(runs, kWarpThreads) % (2 << width_bits) == 0) {
    ++width_bits;
  }
  const int64_t pieces = ceil_div(runs, 1 << width_bits);
  const Arguments args = {call, static_cast<unsigned>(runs), static_cast<unsigned>(pieces),
                          width_bits};
  const int64_t blocks =
      call.pass == Pass::kWeightsGradient ? ceil_div(call.rows, kThreads / kWarpThreads)
      : call.pass == Pass::kClear         ? smaller(call.rows, 4 * current_target().multiprocessors)
                                          : ceil_div(call.rows, kThreads >> width_bits) * pieces;
  visit_on_gpu(call.dtype, [&]<class T>(T) {
    visit_pass(call.pass, [&](auto pass) {
      constexpr Pass kPass = decltype(pass)::value;
      if (call.in_vectors) {
        launch<pass_kernel<VectorIo<T>, kPass>>(context, {blocks, kThreads}, args);
      } else {
        launch<pass_kernel<ElementIo<T>, kPass>>(context, {blocks, kThreads}, args);
      }
    });
  });
}

}  // namespace thinly::cuda
