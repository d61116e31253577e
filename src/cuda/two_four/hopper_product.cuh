// The persistent 2:4 product on Hopper: y = x w^T + bias. Its main loop is that of
// hopper_mainloop.cuh for a packed weight, or of in_place_mainloop.cuh for a fixed one.
//
// Roles. Warpgroups 0 and 1 are the consumers. In warpgroup 2, one thread of warp 0 produces, and
// one each of warps 1 and 2 stores for a consumer.
//
// Barriers. After a tile's steps, the producer passes two more slots on without filling them, one
// for each consumer to stage its sums in. The consumer completes `staged` for each slab. Its storer
// sends the slabs out, releases the slot in both consumers' place, and completes `drained`, which
// frees the spare buffer. Meanwhile the rest of the ring feeds the next tile.
#pragma once

#include "cuda/pipeline/staging.cuh"
#include "cuda/pipeline/tensor_map.h"
#include "cuda/runtime.h"
#include "cuda/two_four/hopper_mainloop.cuh"

namespace thinly::cuda::two_four::hopper {

template <class LoopOperands>
struct ProductArguments {
  LoopOperands operands;
  CUtensorMap y;
  bool y_row_major;
  bool y_is_cut;  ///< A tile may reach into the next group's tokens, so y is a `cut_tensor_map`.
};

template <class S>
constexpr int most_slots(int bytes) {
  int slots = 0;
  while (S::loop_bytes(slots + 1) <= bytes) ++slots;
  return slots;
}

template <class S>
struct ProductConfig : S {
  using Stager = Staging<S::kSlabs, S::kTokens, S::kSlotBytes>;
  static constexpr int kThreads = (kConsumers + 1) * kGroupThreads;
  static constexpr int kOtherBytes = kConsumers * Stager::kSpareBytes + kBarrierBytes;
  static constexpr int kSlots = most_slots<S>(kBlockSharedBytes - kOtherBytes);
  static constexpr int kSharedBytes = S::loop_bytes(kSlots) + kOtherBytes;

  static_assert(kSlots > kConsumers, "loads must go on while slots are lent");
};

/// One block's state, and what each role does with it.
template <class C>
class ProductBlock {
  using Loop = typename C::template Loop<C>;
  using Position = typename Loop::Position;
  using Result = typename Loop::Result;
  using Arguments = ProductArguments<typename C::Arguments>;

  struct Barriers {
    Ring<C::kSlots> ring;
    Barrier staged[kConsumers][C::kSlabs];
    Barrier drained[kConsumers];
  };
  static_assert(sizeof(Barriers) <= kBarrierBytes);

 public:
  __device__ __forceinline__ ProductBlock(const Arguments& arguments, std::byte* shared)
      : args_(arguments),
        spare_(shared + C::loop_bytes(C::kSlots)),
        barriers_(*reinterpret_cast<Barriers*>(shared + C::kSharedBytes - kBarrierBytes)),
        loop_(arguments.operands, shared, barriers_.ring) {
    if (threadIdx.x == 0) {
      prefetch(args_.y);
      for (int consumer = 0; consumer < kConsumers; ++consumer) {
        for (Barrier& staged : barriers_.staged[consumer]) staged.init(kGroupWarps);
        barriers_.drained[consumer].init(1);
      }
    }
    loop_.start();
  }

  __device__ __forceinline__ void produce() {
    Position position;
    loop_.for_each_job([&](int job, uint32_t) {
      loop_.load(job, position);
      for (int consumer = 0; consumer < kConsumers; ++consumer, position.advance()) {
        barriers_.ring.claim(position, 0);
      }
    });
    barriers_.ring.finish(position);
  }

  __device__ __forceinline__ void consume(int consumer) {
    Position position;
    loop_.for_each_job([&](int job, uint32_t parity) {
      Result result;
      loop_.multiply(consumer, job, position, result);

      position.advance(consumer);
      barriers_.ring.wait(position);
      barriers_.drained[consumer].wait(parity ^ 1);
      if (!C::Stager::kAllowsColumnMajor || args_.y_row_major) {
        stage<true>(consumer, position, result);
      } else {
        stage<false>(consumer, position, result);
      }
      position.advance(kConsumers - consumer);
    });
  }

  __device__ __forceinline__ void store(int consumer) {
    Position position;
    loop_.for_each_job([&](int job, uint32_t parity) {
      const auto corner = loop_.corner(job);
      position.skip(loop_.steps() + consumer);
#pragma unroll
      for (int i = 0; i < C::kSlabs; ++i) {
        barriers_.staged[consumer][i].wait(parity);
        const int feature = (corner.slab + consumer * C::kSlabs + i) * kRecordSide;
        if constexpr (requires { corner.end; }) {
          if (args_.y_is_cut) {
            stager(consumer, position).store_before(corner.end, i, args_.y, feature, corner.token);
            continue;
          }
        }
        stager(consumer, position).store(i, args_.y, args_.y_row_major, feature, corner.token);
      }
      drain_stores();
      for (int rank = 0; rank < loop_.sharers(); ++rank) {
        barriers_.ring.release(position.slot, rank, kConsumers);
      }
      barriers_.drained[consumer].arrive();
      position.advance(kConsumers - consumer);
    });
  }

 private:
  __device__ __forceinline__ typename C::Stager stager(int consumer, Position position) const {
    return {loop_.slot(position), spare_ + consumer * C::Stager::kSpareBytes};
  }

  template <bool kRowMajor>
  __device__ __forceinline__ void stage(int consumer, Position position, const Result& result) {
#pragma unroll
    for (int i = 0; i < C::kSlabs; ++i) {
      stager(consumer, position)
          .template write<typename C::Element, kRowMajor>(i, result.sums[i], result.scale,
                                                          result.bias[i]);
      // The TMA reads through another proxy than the one that these stores took.
      ptx::fence_proxy_async(ptx::space_shared);
      barriers_.staged[consumer][i].arrive_for_warp();
    }
  }

  const Arguments& args_;
  std::byte* spare_;
  Barriers& barriers_;
  Loop loop_;
};

template <class C>
__global__ __launch_bounds__(C::kThreads, 1) void product(
    const __grid_constant__ ProductArguments<typename C::Arguments> args) {
  ProductBlock<C> block(args, ptx::shared_memory());
  const int warp = ptx::uniform(threadIdx.x / kWarpThreads);
  if (warp / kGroupWarps == kConsumers) {
    ptx::shrink_registers<40>();
    if (threadIdx.x % kWarpThreads != 0) return;
    if (warp % kGroupWarps == 0) {
      block.produce();
    } else if (warp % kGroupWarps <= kConsumers) {
      block.store(warp % kGroupWarps - 1);
    }
  } else {
    ptx::grow_registers<232>();
    block.consume(warp / kGroupWarps);
  }
}

template <class S>
void launch_shape(const Context& context, const typename S::Arguments& operands,
                  const MutableMatrixView& y, bool cut = false) {
  using C = ProductConfig<S>;
  const bool row_major = storage_of(y) == Storage::kRowMajor;
  const CUtensorMap map = cut         ? cut_tensor_map(y, C::Stager::kPieceTokens)
                          : row_major ? tensor_map(y, C::Stager::kPieceTokens)
                                      : tensor_map(y.t(), kRecordSide);
  const LaunchShape shape = {persistent_blocks(operands.schedule), C::kThreads, C::kSharedBytes,
                             operands.schedule.cluster()};
  launch<product<C>>(context, shape,
                     ProductArguments<typename S::Arguments>{operands, map, row_major, cut});
}

template <class T, bool kFp8, int kTile = 0>
void launch_tile(const Context& context, const Operands& operands, int tile, bool x_row_major,
                 const MutableMatrixView& y) {
  if constexpr (kTile < kTiles.size()) {
    if (tile != kTile) {
      launch_tile<T, kFp8, kTile + 1>(context, operands, tile, x_row_major, y);
    } else if (x_row_major) {
      launch_shape<Shape<T, kFp8, kTile, true>>(context, operands, y);
    } else if constexpr (!kFp8 && kTiles[kTile].takes_column_major()) {
      launch_shape<Shape<T, kFp8, kTile, false>>(context, operands, y);
    }
  }
}

template <class T, bool kFp8>
void launch_product(const Context& context, const Operands& operands, int tile, bool x_row_major,
                    const MutableMatrixView& y) {
  launch_tile<T, kFp8>(context, operands, tile, x_row_major, y);
}

}  // namespace thinly::cuda::two_four::hopper
