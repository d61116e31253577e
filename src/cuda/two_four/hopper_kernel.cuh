// The 2:4 product on Hopper: y = x w^T + bias.
//
// Only wgmma's first operand may be sparse, so a block computes a tile of w x^T and transposes it
// on the way out. Blocks are persistent and take tiles in the Schedule's order.
//
// Data. A ring slot holds one step of 64 input features: the tile's tokens of x, swizzled, and then
// the values and the metadata of its weight rows as they lie in the packed matrix.
//
// Roles. Warpgroups 0 and 1 are consumers: each multiplies its own weight rows by all the tokens.
// In warpgroup 2, one thread of warp 0 produces, and one each of warps 1 and 2 stores for a
// consumer.
//
// Barriers. After a tile's steps, the producer passes two more slots on without filling them, one
// for each consumer to stage its sums in. The consumer completes `staged` for each slab. Its storer
// sends the slabs out, releases the slot in both consumers' place, and completes `drained`, which
// frees the spare buffer. Meanwhile the rest of the ring feeds the next tile.
#pragma once

#include "cuda/pipeline/bias.cuh"
#include "cuda/pipeline/staging.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/two_four/hopper_plan.h"

namespace thinly::cuda::two_four::hopper {

using thinly::two_four::kRecordMetadataBytes;
using thinly::two_four::kRecordValues;

struct Arguments {
  CUtensorMap x;
  CUtensorMap y;
  const std::byte* values;
  const std::byte* metadata;
  VectorView bias;
  Schedule schedule;
  int slabs;
  int steps;
  bool y_row_major;
};

template <class T, int kTileIndex, bool kRowMajorX>
struct Config {
  using Element = T;
  static constexpr bool kXRowMajor = kRowMajorX;
  static constexpr int kSlabs = kTiles[kTileIndex].slabs;
  static constexpr int kTokens = kTiles[kTileIndex].tokens;
  static constexpr int kTileSlabs = kConsumers * kSlabs;
  static constexpr int kThreads = (kConsumers + 1) * kGroupThreads;

  static constexpr int kRecordBytes = kRecordValues * sizeof(T);
  static constexpr int kXBytes = kTokens * kBoxRowBytes;
  static constexpr int kMetadataOffset = kXBytes + kTileSlabs * kRecordBytes;
  static constexpr int kSlotBytes = kMetadataOffset + kTileSlabs * kRecordMetadataBytes;
  using Stager = Staging<kSlabs, kTokens, kSlotBytes>;

  static constexpr int kBlockLimit = 227 * 1024;
  static constexpr int kBarrierBytes = 1024;
  static constexpr int kOtherBytes = kConsumers * Stager::kSpareBytes + kBarrierBytes;
  static constexpr int kSlots = (kBlockLimit - kOtherBytes) / kSlotBytes;
  static constexpr int kSharedBytes = kSlots * kSlotBytes + kOtherBytes;

  static_assert(kSlotBytes % 1024 == 0, "the swizzle repeats every 1024 bytes");
  static_assert(kSlots > kConsumers + 1, "loads must go on while slots are lent");
};

/// One block's state, and what each role does with it.
template <class C>
class Block {
  using Position = Cursor<C::kSlots>;
  using Sums = float[C::kSlabs][C::kTokens / 2];

  struct Barriers {
    Ring<C::kSlots> ring;
    Barrier staged[kConsumers][C::kSlabs];
    Barrier drained[kConsumers];
  };
  static_assert(sizeof(Barriers) <= C::kBarrierBytes);

 public:
  __device__ __forceinline__ Block(const Arguments& arguments, std::byte* shared)
      : args_(arguments),
        shared_(shared),
        barriers_(*reinterpret_cast<Barriers*>(shared + C::kSharedBytes - C::kBarrierBytes)) {}

  __device__ __forceinline__ void init() {
    prefetch(args_.x);
    prefetch(args_.y);
    barriers_.ring.init(cluster());
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      for (Barrier& staged : barriers_.staged[consumer]) staged.init(kGroupThreads / kWarpThreads);
      barriers_.drained[consumer].init(1);
    }
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  }

  __device__ __forceinline__ void produce() {
    Position position;
    for_each_job([&](int job, uint32_t) {
      const auto [slab, token] = corner(job);
      for (int step = 0; step < args_.steps; ++step, position.advance()) {
        Barrier& landed = barriers_.ring.claim(position, C::kSlotBytes);
        load_x(slot(position), token, step, landed);
        load_weights(slot(position), slab, step, landed);
      }
      for (int consumer = 0; consumer < kConsumers; ++consumer, position.advance()) {
        barriers_.ring.claim(position, 0);
      }
    });
    barriers_.ring.finish(position);
  }

  __device__ __forceinline__ void consume(int consumer) {
    Position position;
    for_each_job([&](int job, uint32_t parity) {
      ThreadBias<C::kSlabs> loaded = {};
      Sums sums;
      multiply(consumer, position, sums, [&] {
        if (args_.bias.data == nullptr) return;
        loaded.load(args_.bias, (corner(job).slab + consumer * C::kSlabs) * kRecordSide);
      });
      float bias[C::kSlabs][2];
      loaded.widen_into(args_.bias.dtype, bias);

      position.advance(consumer);
      barriers_.ring.wait(position);
      barriers_.drained[consumer].wait(parity ^ 1);
      if (!C::Stager::kAllowsColumnMajor || args_.y_row_major) {
        stage<true>(consumer, position, sums, bias);
      } else {
        stage<false>(consumer, position, sums, bias);
      }
      position.advance(kConsumers - consumer);
    });
  }

  __device__ __forceinline__ void store(int consumer) {
    Position position;
    for_each_job([&](int job, uint32_t parity) {
      const auto [slab, token] = corner(job);
      position.skip(args_.steps + consumer);
#pragma unroll
      for (int i = 0; i < C::kSlabs; ++i) {
        barriers_.staged[consumer][i].wait(parity);
        const int feature = (slab + consumer * C::kSlabs + i) * kRecordSide;
        stager(consumer, position).store(i, args_.y, args_.y_row_major, feature, token);
      }
      drain_stores();
      for (int rank = 0; rank < cluster(); ++rank) {
        barriers_.ring.release(position.slot, rank, kConsumers);
      }
      barriers_.drained[consumer].arrive();
      position.advance(kConsumers - consumer);
    });
  }

 private:
  __device__ __forceinline__ int cluster() const { return args_.schedule.cluster(); }
  __device__ __forceinline__ int rank() const { return blockIdx.x & (cluster() - 1); }

  __device__ __forceinline__ std::byte* slot(Position position) const {
    return shared_ + position.slot * C::kSlotBytes;
  }

  __device__ __forceinline__ typename C::Stager stager(int consumer, Position position) const {
    return {slot(position),
            shared_ + C::kSlots * C::kSlotBytes + consumer * C::Stager::kSpareBytes};
  }

  /// Calls `body(job, parity of the count of this block's jobs so far)`.
  template <class Body>
  __device__ __forceinline__ void for_each_job(const Body& body) const {
    const int shift = cluster() - 1;
    uint32_t parity = 0;
    for (int job = blockIdx.x >> shift; job < args_.schedule.jobs();
         job += gridDim.x >> shift, parity ^= 1) {
      body(job, parity);
    }
  }

  struct Corner {
    int slab;
    int token;
  };

  __device__ __forceinline__ Corner corner(int job) const {
    const TileIndex tile = args_.schedule.tile(job, rank());
    return {tile.row * C::kTileSlabs, tile.column * C::kTokens};
  }

  /// When x is shared, each block loads half of every box's rows for both.
  __device__ __forceinline__ void load_x(std::byte* to, int token, int step, Barrier& landed) {
    const bool shared = args_.schedule.sharing == Sharing::kX;
    const int feature = step * kRecordSide;
    const int skipped = shared ? rank() * (C::kXRowMajor ? C::kTokens : kRecordSide) / 2 : 0;
    to += skipped * kBoxRowBytes;
    if constexpr (C::kXRowMajor) {
      load_box(to, args_.x, token + skipped, feature, landed, shared);
    } else {
#pragma unroll
      for (int first = 0; first < C::kTokens; first += 64) {
        load_box(to + first * kBoxRowBytes, args_.x, feature + skipped, token + first, landed,
                 shared);
      }
    }
  }

  __device__ __forceinline__ void load_weights(std::byte* to, int slab, int step, Barrier& landed) {
    const bool shared = args_.schedule.sharing == Sharing::kWeights;
    const auto load = [&](int place, int source, int count) {
      const int64_t record = int64_t{step} * args_.slabs + source;
      load_bytes(to + C::kXBytes + place * C::kRecordBytes, args_.values + record * C::kRecordBytes,
                 count * C::kRecordBytes, landed, shared);
      load_bytes(to + C::kMetadataOffset + place * kRecordMetadataBytes,
                 args_.metadata + record * kRecordMetadataBytes, count * kRecordMetadataBytes,
                 landed, shared);
    };
    const int count = shared ? C::kSlabs : C::kTileSlabs;
    const int first = shared ? rank() * count : 0;
    if (slab + first + count <= args_.slabs) {
      load(first, slab + first, count);
    } else {
      // Slabs past the edge repeat the last one: their sums are dropped, but metadata must be
      // valid.
#pragma unroll 1
      for (int i = first; i < first + count; ++i) load(i, smaller(slab + i, args_.slabs - 1), 1);
    }
  }

  /// Waits for a slot and starts its MMAs. `metadata` is in use until they finish.
  __device__ __forceinline__ void issue(int consumer, Position position, bool accumulate,
                                        uint32_t (&metadata)[C::kSlabs], Sums& sums) {
    const int first = consumer * C::kSlabs;
    barriers_.ring.wait(position);
    const auto* words = reinterpret_cast<const uint32_t*>(slot(position) + C::kMetadataOffset);
#pragma unroll
    for (int i = 0; i < C::kSlabs; ++i) {
      metadata[i] = words[(first + i) * kGroupThreads + threadIdx.x % kGroupThreads];
    }

    const uint32_t offset = position.slot * C::kSlotBytes;
    const auto w = ptx::Descriptor::of(shared_ + C::kXBytes, 128, 512, ptx::Swizzle::kNone) +
                   (offset + first * C::kRecordBytes);
    const auto x = ptx::Descriptor::of(shared_, C::kXRowMajor ? 16 : kRecordSide * kBoxRowBytes,
                                       8 * kBoxRowBytes, ptx::Swizzle::k128Bytes) +
                   offset;
    // Where the second 32 input features of the step begin.
    constexpr uint32_t kLaterW = 256;
    constexpr uint32_t kLaterX = C::kXRowMajor ? 64 : 32 * kBoxRowBytes;
    using T = typename C::Element;
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < C::kSlabs; ++i) {
      ptx::sparse_wgmma<T, 0, !C::kXRowMajor>(sums[i], w + i * C::kRecordBytes, x, metadata[i],
                                              accumulate);
    }
#pragma unroll
    for (int i = 0; i < C::kSlabs; ++i) {
      ptx::sparse_wgmma<T, 1, !C::kXRowMajor>(sums[i], w + (i * C::kRecordBytes + kLaterW),
                                              x + kLaterX, metadata[i], true);
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void release(int slot) {
    const int thread = threadIdx.x % kGroupThreads;
    if (thread < cluster()) barriers_.ring.release(slot, thread);
  }

  /// The main loop. A step is issued while the one before it runs, so two sets of metadata take
  /// turns. `meanwhile` runs once, behind the first step.
  template <class Meanwhile>
  __device__ __forceinline__ void multiply(int consumer, Position& position, Sums& sums,
                                           const Meanwhile& meanwhile) {
    uint32_t even[C::kSlabs];
    uint32_t odd[C::kSlabs];
    const auto next_step = [&](uint32_t(&metadata)[C::kSlabs]) {
      const int previous = position.slot;
      position.advance();
      issue(consumer, position, true, metadata, sums);
      ptx::wgmma_wait<1>();
      release(previous);
    };
    issue(consumer, position, false, even, sums);
    meanwhile();
#pragma unroll 1
    for (int left = args_.steps - 1; left > 0; left -= 2) {
      next_step(odd);
      if (left > 1) next_step(even);
    }
    ptx::wgmma_wait<0>();
    release(position.slot);
    position.advance();
#pragma unroll
    for (auto& slab : sums) ptx::pin(slab);
  }

  template <bool kRowMajor>
  __device__ __forceinline__ void stage(int consumer, Position position, const Sums& sums,
                                        const float (&bias)[C::kSlabs][2]) {
#pragma unroll
    for (int i = 0; i < C::kSlabs; ++i) {
      stager(consumer, position)
          .template write<typename C::Element, kRowMajor>(i, sums[i], bias[i]);
      // The TMA reads through another proxy than the one that these stores took.
      ptx::fence_proxy_async(ptx::space_shared);
      __syncwarp();
      if (threadIdx.x % kWarpThreads == 0) barriers_.staged[consumer][i].arrive();
    }
  }

  const Arguments& args_;
  std::byte* shared_;
  Barriers& barriers_;
};

template <class C>
__global__ __launch_bounds__(C::kThreads, 1) void product(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) std::byte shared[];
  const uint32_t base = ptx::uniform(ptx::shared_address(shared));
  Block<C> block(args, static_cast<std::byte*>(__cvta_shared_to_generic(base)));
  if (threadIdx.x == 0) block.init();
  cluster_sync();
  ptx::wait_for_previous_kernel();

  const int warp = ptx::uniform(threadIdx.x / kWarpThreads);
  const int group = warp / 4;
  if (group == kConsumers) {
    ptx::shrink_registers<40>();
    if (threadIdx.x % kWarpThreads == 0) {
      if (warp % 4 == 0) {
        block.produce();
      } else if (warp % 4 <= kConsumers) {
        block.store(warp % 4 - 1);
      }
    }
  } else {
    ptx::grow_registers<232>();
    block.consume(group);
  }
}

}  // namespace thinly::cuda::two_four::hopper
