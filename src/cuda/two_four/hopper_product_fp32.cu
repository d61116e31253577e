// The FP8 product with an fp32 result, which is the gradient of an fp32 weight.
//
// Shared memory has no room to stage sums this wide, so the consumers store them from their
// registers, in whole sectors, while the ring fills for the next tile.
#include "cuda/runtime.h"
#include "cuda/two_four/hopper_mainloop.cuh"

namespace thinly::cuda::two_four::hopper {
namespace {

constexpr int kThreads = (kConsumers + 1) * kGroupThreads;

struct Arguments {
  Operands operands;
  MutableMatrixView y;
  bool in_pairs;  ///< Whether y is column-major, with an even number of tokens.
};

template <int kTile>
struct Config : Shape<float, true, kTile, true> {
  static constexpr int kSlots = (kBlockSharedBytes - kBarrierBytes) / Config::kSlotBytes;
  static constexpr int kSharedBytes = Config::loop_bytes(kSlots) + kBarrierBytes;
};

/// `feature` and `token` are the corner of a consumer's sums. A thread holds two of every eight
/// tokens, for two features of each slab.
template <class C>
__device__ __forceinline__ void store(const Arguments& args,
                                      const typename Mainloop<C>::Result& result, int feature,
                                      int token) {
  const MutableMatrixView& y = args.y;
  const int lane = threadIdx.x % kWarpThreads;
  feature += threadIdx.x % kGroupThreads / kWarpThreads * 16 + lane / 4;
  token += lane % 4 * 2;
  const int tokens = static_cast<int>(y.rows) - token;
#pragma unroll
  for (int i = 0; i < 2 * C::kSlabs; ++i) {
    const int own = feature + i / 2 * kRecordSide + i % 2 * 8;
    const auto sum = [&](int t) {
      return result.sums[i / 2][t / 8 * 4 + i % 2 * 2 + t % 2] * result.scale +
             result.bias[i / 2][i % 2];
    };
    const int count = own < y.cols ? tokens : 0;
    float* to = static_cast<float*>(y.data) + token * y.row_stride + own * y.col_stride;
    if (args.in_pairs) {
#pragma unroll
      for (int t = 0; t < C::kTokens; t += 8) {
        if (t < count) __stwb(reinterpret_cast<float2*>(to + t), {sum(t), sum(t + 1)});
      }
    } else {
#pragma unroll
      for (int t = 0; t < C::kTokens; t += 8, to += 8 * y.row_stride) {
        if (t < count) to[0] = sum(t);
        if (t + 1 < count) to[y.row_stride] = sum(t + 1);
      }
    }
  }
}

template <class C>
__global__ __launch_bounds__(kThreads,
                             1) void fp32_product(const __grid_constant__ Arguments args) {
  std::byte* shared = ptx::shared_memory();
  auto& ring = *reinterpret_cast<Ring<C::kSlots>*>(shared + C::loop_bytes(C::kSlots));
  Mainloop<C> loop(args.operands, shared, ring);
  loop.start();

  typename Mainloop<C>::Position position;
  const int group = ptx::uniform(threadIdx.x / kGroupThreads);
  if (group == kConsumers) {
    ptx::shrink_registers<40>();
    if (threadIdx.x % kGroupThreads != 0) return;
    loop.for_each_job([&](int job, uint32_t) { loop.load(job, position); });
    ring.finish(position);
  } else {
    ptx::grow_registers<232>();
    loop.for_each_job([&](int job, uint32_t) {
      typename Mainloop<C>::Result result;
      loop.multiply(group, job, position, result);
      const auto [slab, token] = loop.corner(job);
      store<C>(args, result, (slab + group * C::kSlabs) * kRecordSide, token);
    });
  }
}

template <int kTile = 0>
void launch_tile(const Context& context, int tile, const Arguments& arguments) {
  if constexpr (kTile < kTiles.size()) {
    if (tile != kTile) return launch_tile<kTile + 1>(context, tile, arguments);
    const Schedule& schedule = arguments.operands.schedule;
    const LaunchShape shape = {persistent_blocks(schedule), kThreads, Config<kTile>::kSharedBytes,
                               schedule.cluster()};
    launch<fp32_product<Config<kTile>>>(context, shape, arguments);
  }
}

}  // namespace

void launch_fp32_product(const Context& context, const Operands& operands, int tile,
                         const MutableMatrixView& y) {
  const bool in_pairs = storage_of(y) == Storage::kColumnMajor && y.rows % 2 == 0;
  launch_tile(context, tile, {operands, y, in_pairs});
}

}  // namespace thinly::cuda::two_four::hopper
