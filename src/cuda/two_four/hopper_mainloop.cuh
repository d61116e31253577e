// What the Hopper 2:4 kernels share: loading a tile's operands and multiplying them.
//
// Only wgmma's first operand may be sparse, so a block computes a tile of w x^T, which the kernel
// transposes on the way out. Blocks are persistent and take tiles in the Schedule's order.
//
// A ring slot holds one step of 128 bytes of each token: the tile's part of x, swizzled, and then
// the values and the metadata of its weight rows as they lie in the packed matrix. One producer
// thread fills the slots. Each of two consumer warpgroups multiplies its own weight rows by all the
// tokens.
#pragma once

#include "cuda/limits.h"
#include "cuda/pipeline/bias.cuh"
#include "cuda/pipeline/carry.cuh"
#include "cuda/pipeline/tma.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/two_four/hopper_launch.h"

namespace thinly::cuda::two_four::hopper {

inline constexpr int kBlockSharedBytes = shared_bytes_of(Backend::kHopper);
inline constexpr int kBarrierBytes = 1024;

template <class C>
class Mainloop;

/// T is the result's type.
template <class T, bool kIsFp8, int kTileIndex, bool kRowMajorX>
struct Shape {
  using Element = T;
  using Operand = std::conditional_t<kIsFp8, fp8::E4m3, T>;
  using Arguments = Operands;
  template <class C>
  using Loop = Mainloop<C>;

  static constexpr bool kFp8 = kIsFp8;
  static constexpr bool kXRowMajor = kRowMajorX;
  static constexpr int kSlabs = kTiles[kTileIndex].slabs;
  static constexpr int kTokens = kTiles[kTileIndex].tokens;
  static constexpr int kTileSlabs = kConsumers * kSlabs;
  static constexpr bool kCarries = kFp8 && kTiles[kTileIndex].carries();

  static constexpr int kRecordBytes = fp8::kRecordValueBytes;
  static constexpr int kMetadataBytes =
      kFp8 ? fp8::kRecordMetadataBytes : thinly::two_four::kRecordMetadataBytes;
  static constexpr int kXBytes = kTokens * kBoxRowBytes;
  static constexpr int kMetadataOffset = kXBytes + kTileSlabs * kRecordBytes;
  static constexpr int kSlotBytes = kMetadataOffset + kTileSlabs * kMetadataBytes;

  static constexpr int loop_bytes(int slots) { return slots * kSlotBytes; }

  static_assert(kSlotBytes % 1024 == 0, "the swizzle repeats every 1024 bytes");
  static_assert(kXRowMajor || !kFp8, "wgmma cannot transpose 8-bit operands");
};

/// C is a Shape with a number of slots, kSlots, which lie at the start of shared memory.
template <class C>
class Mainloop {
  static constexpr int kWords = C::kMetadataBytes / 4 / kGroupThreads;
  using Metadata = uint32_t[C::kSlabs][kWords];
  using Sums = float[C::kSlabs][C::kTokens / 2];

 public:
  using Position = Cursor<C::kSlots>;

  /// One consumer thread's part of a tile: sums * scale + bias.
  struct Result {
    Sums sums;
    float scale;
    float bias[C::kSlabs][2];
  };

  struct Corner {
    int slab;
    int token;
  };

  __device__ __forceinline__ Mainloop(const Operands& operands, std::byte* shared,
                                      Ring<C::kSlots>& ring)
      : args_(operands), shared_(shared), ring_(ring) {}

  /// Called by all threads, once thread 0 has initialised the kernel's own barriers.
  __device__ __forceinline__ void start() {
    if (threadIdx.x == 0) {
      prefetch(args_.x);
      ring_.init(sharers());
      ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    }
    cluster_sync();
    ptx::wait_for_previous_kernel();
  }

  __device__ __forceinline__ int sharers() const { return args_.schedule.sharers(); }
  __device__ __forceinline__ int steps() const { return args_.steps; }

  __device__ __forceinline__ std::byte* slot(Position position) const {
    return shared_ + position.slot * C::kSlotBytes;
  }

  template <class Body>
  __device__ __forceinline__ void for_each_job(const Body& body) const {
    for_each_job_of(args_.schedule, args_.schedule.jobs(), body);
  }

  __device__ __forceinline__ Corner corner(int job) const {
    const TileIndex tile = args_.schedule.tile(job, rank());
    return {tile.row * C::kTileSlabs, tile.column * C::kTokens};
  }

  /// The producer's part of a job.
  __device__ __forceinline__ void load(int job, Position& position) {
    const auto [slab, token] = corner(job);
    for (int step = 0; step < args_.steps; ++step, position.advance()) {
      Barrier& landed = ring_.claim(position, C::kSlotBytes);
      load_x(slot(position), token, step, landed);
      load_weights(slot(position), slab, step, landed);
    }
  }

  /// A consumer's part. A step is issued while the one before it runs, so two sets of metadata take
  /// turns.
  __device__ __forceinline__ void multiply(int consumer, int job, Position& position,
                                           Result& result) {
    Sums& sums = result.sums;
    Metadata even;
    Metadata odd;
    Carry<C::kSlabs, C::kTokens / 2> carry;
    const auto next_step = [&](Metadata& metadata, bool carries) {
      const int previous = position.slot;
      position.advance();
      if constexpr (C::kFp8) {
        // ptxas runs 8-bit MMAs one at a time if their metadata loads while others are in flight.
        ptx::wgmma_wait<0>();
        release(previous);
        if (carries) carry.take_from(sums);
        issue(consumer, position, true, metadata, sums);
      } else {
        issue(consumer, position, true, metadata, sums);
        ptx::wgmma_wait<1>();
        release(previous);
      }
    };
    issue(consumer, position, false, even, sums);

    // The epilogue's constants load behind the first MMAs.
    ThreadBias<C::kSlabs> bias = {};
    if (args_.bias.data != nullptr) {
      bias.load(args_.bias, (corner(job).slab + consumer * C::kSlabs) * kRecordSide);
    }
    const float x_scale = C::kFp8 ? *args_.x_scale : 1;
    const float w_scale = C::kFp8 ? *args_.w_scale : 1;
    const bool long_sum = C::kCarries && args_.steps * fp8::kRecordCols > fp8::kLongestPlainSum;

#pragma unroll 1
    for (int step = 2; step <= args_.steps; step += 2) {
      next_step(odd, false);
      if (step == args_.steps) break;
      next_step(even, long_sum && carry_is_due<fp8::kRecordCols>(step));
    }
    ptx::wgmma_wait<0>();
    release(position.slot);
    position.advance();
#pragma unroll
    for (auto& slab : sums) ptx::pin(slab);
    if (long_sum) carry.give_back(sums);
    result.scale = x_scale * w_scale;
    if (C::kFp8 && (args_.last_x_scale | args_.last_w_scale) != 0) {
      scale_each_row(consumer, job, sums);
      result.scale = 1;
    }
    bias.widen_into(args_.bias.dtype, result.bias);
  }

 private:
  __device__ __forceinline__ int rank() const { return blockIdx.x & (sharers() - 1); }

  /// A thread holds two of every eight tokens, for two rows of each slab.
  __device__ __forceinline__ void scale_each_row(int consumer, int job, Sums& sums) const {
    const auto [slab, token] = corner(job);
    const int thread = threadIdx.x % kGroupThreads;
    const int top = (slab + consumer * C::kSlabs) * kRecordSide + thread / kWarpThreads * 16 +
                    thread % kWarpThreads / 4;
    float of_rows[C::kSlabs][2];
#pragma unroll
    for (int i = 0; i < 2 * C::kSlabs; ++i) {
      const int row = top + i / 2 * kRecordSide + i % 2 * 8;
      of_rows[i / 2][i % 2] = args_.w_scale[smaller(row, args_.last_w_scale)];
    }
#pragma unroll
    for (int t = 0; t < C::kTokens / 4; ++t) {
      const int column = token + thread % 4 * 2 + t / 2 * 8 + t % 2;
      const float of_token = args_.x_scale[smaller(column, args_.last_x_scale)];
#pragma unroll
      for (int i = 0; i < 2 * C::kSlabs; ++i) {
        sums[i / 2][t / 2 * 4 + i % 2 * 2 + t % 2] *= of_token * of_rows[i / 2][i % 2];
      }
    }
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
      load_bytes(to + C::kMetadataOffset + place * C::kMetadataBytes,
                 args_.metadata + record * C::kMetadataBytes, count * C::kMetadataBytes, landed,
                 shared);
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
                                        Metadata& metadata, Sums& sums) {
    const int first = consumer * C::kSlabs;
    ring_.wait(position);
    const auto* words = reinterpret_cast<const uint32_t*>(slot(position) + C::kMetadataOffset);
#pragma unroll
    for (int i = 0; i < C::kSlabs * kWords; ++i) {
      metadata[i / kWords][i % kWords] =
          words[(first * kWords + i) * kGroupThreads + threadIdx.x % kGroupThreads];
    }

    const uint32_t offset = position.slot * C::kSlotBytes;
    const auto w = ptx::Descriptor::of(shared_ + C::kXBytes, 128, 512, ptx::Swizzle::kNone) +
                   (offset + first * C::kRecordBytes);
    const auto x = ptx::Descriptor::of(shared_, C::kXRowMajor ? 16 : kRecordSide * kBoxRowBytes,
                                       8 * kBoxRowBytes, ptx::Swizzle::k128Bytes) +
                   offset;
    // Where the second half of the step begins.
    constexpr uint32_t kLaterW = 256;
    constexpr uint32_t kLaterX = C::kXRowMajor ? 64 : 32 * kBoxRowBytes;
    using T = typename C::Operand;
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < C::kSlabs; ++i) {
      ptx::sparse_wgmma<T, 0, !C::kXRowMajor>(sums[i], w + i * C::kRecordBytes, x, metadata[i][0],
                                              accumulate);
    }
#pragma unroll
    for (int i = 0; i < C::kSlabs; ++i) {
      ptx::sparse_wgmma<T, C::kFp8 ? 0 : 1, !C::kXRowMajor>(
          sums[i], w + (i * C::kRecordBytes + kLaterW), x + kLaterX, metadata[i][kWords - 1], true);
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void release(int slot) {
    const int thread = threadIdx.x % kGroupThreads;
    if (thread < sharers()) ring_.release(slot, thread);
  }

  const Operands& args_;
  std::byte* shared_;
  Ring<C::kSlots>& ring_;
};

}  // namespace thinly::cuda::two_four::hopper
