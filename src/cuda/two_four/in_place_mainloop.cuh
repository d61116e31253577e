// The main loop of the Hopper product that reads a fixed 2:4 weight where it lies.
//
// As in hopper_mainloop.cuh, a block computes a tile of w x^T. A ring slot holds one step: the
// tile's rows of values, swizzled, and then x in boxes of 128 bytes a token. A step's bits are too
// narrow for the TMA, so they come for a whole chunk of 256 columns, into buffers behind the slots.
//
// Roles. One producer thread fills the ring. Two or three consumer warpgroups multiply 64 rows each
// by all the tokens. On a wide tile two take turns, so that one's MMAs run while the other
// prepares.
//
// Barriers. The buffers have none of their own. A chunk's first step brings the next chunk's bits,
// so that they become metadata behind this chunk's MMAs. A job's first step brings its own too.
#pragma once

#include "cuda/pipeline/bias.cuh"
#include "cuda/pipeline/carry.cuh"
#include "cuda/pipeline/group_table.cuh"
#include "cuda/pipeline/tma.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/two_four/in_place_bits.cuh"
#include "cuda/two_four/in_place_launch.h"

namespace thinly::cuda::two_four::in_place {

template <class C>
class Mainloop;

/// T is the type of a result that the TMA stores.
template <class OperandType, int kTileIndex, class T = void>
struct Shape {
  using Element = T;
  using Operand = OperandType;
  using Arguments = Operands;
  template <class C>
  using Loop = Mainloop<C>;

  static constexpr Tile kTile = kTiles[kTileIndex];
  static constexpr bool kFp8 = std::is_same_v<Operand, fp8::E4m3>;
  static constexpr bool kNarrow = kTile.is_narrow();
  static constexpr bool kRounds = kTile.rounds;
  static constexpr int kSlabs = 1;
  static constexpr int kRows = kTile.rows();
  static constexpr int kWarpgroups = kTile.slabs;  ///< That consume.
  static constexpr int kConsumerThreads = kWarpgroups * kGroupThreads;
  static constexpr bool kTall = kTile.is_tall();
  static constexpr bool kTakesTurns = !kNarrow && !kTall;
  static constexpr int kTokens = kTile.tokens;
  static constexpr int kRowBytes = kTile.row_bytes;

  static constexpr int kChunkSteps = kChunkCols / 2 * sizeof(Operand) / kRowBytes;
  static constexpr int kStepMmas = kRowBytes / 32;
  static constexpr int kStepBoxes = kRounds ? 0 : kStepMmas / 2;
  static constexpr int kBoxBytes = kTokens * kBoxRowBytes;
  static constexpr int kValueBytes = kRows * kRowBytes;
  static constexpr int kSlotBytes = kValueBytes + kStepBoxes * kBoxBytes;
  static constexpr int kBufferBytes = kRows * kChunkBitsBytes;

  /// Behind the buffers lies all of an x that the block has rounded, or else the groups' table.
  static constexpr int kResidentBytes = kRounds ? kTokens * kMostRoundedCols : sizeof(GroupTable);

  /// Enough that a chunk's bits last until the slot of its first step is released.
  static constexpr int buffers(int slots) { return ceil_div(slots, kChunkSteps) + 1; }

  static constexpr int loop_bytes(int slots) {
    return slots * kSlotBytes + buffers(slots) * kBufferBytes + kResidentBytes;
  }

  static_assert(kSlotBytes % 1024 == 0, "the swizzle repeats every 1024 bytes");
};

/// C is a Shape with a number of slots, kSlots, which lie at the start of shared memory.
template <class C>
class Mainloop {
  static constexpr int kBuffers = C::buffers(C::kSlots);
  static constexpr int kWarpBitsBytes = 16 * kChunkBitsBytes;
  static_assert(C::kSlots >= C::kChunkSteps, "clearing spare slots takes a whole chunk at once");

 public:
  using Position = Cursor<C::kSlots>;
  using Sums = float[1][C::kTokens / 2];

  /// One consumer thread's part of a tile: sums * scale + bias.
  struct Result {
    Sums sums;
    static constexpr float scale = 1;
    float bias[1][2];
  };

  struct Corner {
    int slab;  ///< Of y's features.
    int token;
    int end;     ///< Of the tokens that the tile's weights apply to.
    int row;     ///< Of the weights, whose groups are stacked.
    bool alone;  ///< No other job reads these weights.
  };

  __device__ __forceinline__ Mainloop(const Operands& operands, std::byte* shared,
                                      Ring<C::kSlots>& ring)
      : args_(operands),
        shared_(shared),
        ring_(ring),
        rank_(blockIdx.x - first_job() * args_.schedule.cluster()) {}

  /// Called by all threads, once thread 0 has initialised the kernel's own barriers. Each role
  /// waits for the previous kernel as late as it can.
  __device__ __forceinline__ void start() {
    if (threadIdx.x == 0) {
      ring_.init(sharers(), C::kWarpgroups);
      ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    } else if (threadIdx.x == C::kConsumerThreads) {
      fetch_early();
    } else if (is_grouped() && threadIdx.x / kWarpThreads == 1) {
      ptx::wait_for_previous_kernel();
      fill<C::kTokens>(table(), args_.ends, args_.groups, args_.tokens);
    }
    sharers() > 1 ? cluster_sync() : __syncthreads();
    if (C::kTakesTurns && threadIdx.x / kGroupThreads == 1) pass_turn(1);
  }

  __device__ __forceinline__ int sharers() const { return args_.schedule.sharers(); }
  __device__ __forceinline__ int first_job() const { return args_.schedule.first_job(blockIdx.x); }
  __device__ __forceinline__ int jobs() const {
    return is_grouped() ? table().jobs(args_.schedule, args_.groups) : args_.schedule.jobs();
  }
  __device__ __forceinline__ int rank() const { return rank_; }
  __device__ __forceinline__ Span chunks() const {
    return args_.schedule.depth(rank_, args_.chunks);
  }
  __device__ __forceinline__ int steps() const { return args_.chunks * C::kChunkSteps; }
  __device__ __forceinline__ std::byte* resident_x() const { return buffer(kBuffers); }

  __device__ __forceinline__ std::byte* slot(Position position) const {
    return shared_ + position.slot * C::kSlotBytes;
  }

  template <class Body>
  __device__ __forceinline__ void for_each_job(const Body& body) const {
    for_each_job_of(args_.schedule, jobs(), body);
  }

  __device__ __forceinline__ Corner corner(int job) const {
    const auto [tile, group, tokens] =
        is_grouped() ? table().tile(args_.schedule, args_.groups, job, rank_)
                     : GroupTile{args_.schedule.tile(job, rank_), 0, {0, args_.tokens}};
    const int job_tokens =
        args_.schedule.sharing == Sharing::kWeights ? 2 * C::kTokens : C::kTokens;
    const int slab = smaller(tile.row * C::kWarpgroups, args_.last_slab);
    return {slab, smaller(tokens.first + tile.column * C::kTokens, args_.last_token), tokens.last,
            group * args_.features + slab * kRecordSide, tokens.size() <= job_tokens};
  }

  /// The producer's part of a job. Of an operand that is shared, each block loads half for both.
  __device__ __forceinline__ void load(int job, Position& position) {
    const Corner place = corner(job);
    const auto pair = static_cast<uint16_t>(kBothBlocks << (rank_ & ~1));
    const uint16_t w_blocks = args_.schedule.sharing == Sharing::kWeights ? pair : 0;
    const uint16_t x_blocks = args_.schedule.sharing == Sharing::kX ? pair : 0;
    const int skipped_tokens = x_blocks != 0 ? (rank_ & 1) * C::kTokens / 2 : 0;
    const int row = ptx::settled(place.row + skipped_rows());
    // Weights that are read once should be the first to leave L2.
    const uint64_t w_policy = place.alone ? kEvictFirst : kEvictNormal;
    const Span span = chunks();
    const int step_bytes = C::kValueBytes + C::kStepBoxes * kBoxRowBytes * args_.x_rows;
    ptx::wait_for_previous_kernel();
#pragma unroll 1
    for (unsigned step = span.first * C::kChunkSteps; step < span.last * C::kChunkSteps; ++step) {
      const int chunk = step / C::kChunkSteps;
      const bool opens = step % C::kChunkSteps == 0;
      const int from = chunk == span.first ? chunk : chunk + 1;
      const int count = opens ? smaller(chunk + 2, span.last) - from : 0;
      Barrier& landed = ring_.claim(position, step_bytes + count * C::kBufferBytes);
#pragma unroll 1
      for (int i = 0; i < count; ++i, chunk_.advance()) {
        load_box(buffer(chunk_.slot) + skipped_rows() * kChunkBitsBytes, args_.bits, row,
                 (from + i) * kChunkBitsBytes, landed, w_blocks, w_policy);
      }
      load_box(slot(position) + skipped_rows() * C::kRowBytes, args_.values, row,
               step * C::kRowBytes, landed, w_blocks, w_policy);
      std::byte* x = slot(position) + C::kValueBytes + skipped_tokens * kBoxRowBytes;
#pragma unroll
      for (int box = 0; box < C::kStepBoxes; ++box) {
        load_box(x + box * C::kBoxBytes, args_.x, place.token + skipped_tokens,
                 (step * C::kStepBoxes + box) * kBoxRowBytes, landed, x_blocks, kEvictNormal);
      }
      position.advance();
    }
  }

  /// A consumer's part, without scales or bias.
  __device__ __forceinline__ void accumulate(int consumer, const Corner& place, Position& position,
                                             Sums& sums) {
    const int warp = ptx::uniform(threadIdx.x / kWarpThreads);
    const int count = chunks().size();
    // Rows past the edge have no bits. They are given some, to spare them the clearing.
    const uint32_t filler = place.row + 16 * warp < args_.rows ? 0 : 0x33333333;
    Carry<1, C::kTokens / 2, !C::kTall && C::kTokens <= 128> carry;
#pragma unroll
    for (int i = 0; i < C::kTokens / 2; ++i) sums[0][i] = 0;
    ptx::pin(sums[0]);
    ring_.wait(position);
    // In FP8 spare slots hold zero.
    const auto convert = [&](const uint4& bits) {
      return C::kFp8 ? Metadata::of_any(bits) : Metadata::hoping_for_full(bits, filler);
    };
    Metadata next = convert(thread_bits<C::kFp8>(warp_bits(warp)));
    // A warp's own instructions bound a chunk's time, so what is rare stays out of the inner loop.
#pragma unroll 1
    for (int chunk = 0; chunk < count;) {
      if constexpr (C::kFp8) {
        if (chunk > 0) carry.take_from(sums);
      } else if (next.has_spare) {
        next = clear_chunk(position, warp);
      }
      const int end = C::kFp8 ? smaller(chunk + kCarryCols / kChunkCols, count) : count;
      uint32_t metadata[4];
#pragma unroll 1
      do {
#pragma unroll
        for (int i = 0; i < 4; ++i) metadata[i] = ptx::own_copy(next.words[i]);
        chunk_.advance();
        ring_.wait(position);
        // After the last chunk these are not bits, and go unused.
        const uint4 bits = thread_bits<C::kFp8>(warp_bits(warp));
        int busy_slot = 0;
        issue<0>(consumer, chunk, position, busy_slot, metadata, sums[0]);
        // The branch keeps this work out from between the MMAs, where it would hold them up.
        if (chunk + 1 < count) next = convert(bits);
        ptx::wgmma_wait<0>();
        release(busy_slot);
      } while (++chunk < end && !next.has_spare);
#pragma unroll
      for (const uint32_t word : metadata) ptx::keep_until_here(word);
    }
    ptx::pin(sums[0]);
    if (C::kFp8 && count > kCarryCols / kChunkCols) carry.give_back(sums);
  }

  /// The same for a job of the whole depth, with its scales and bias.
  __device__ __forceinline__ void multiply(int consumer, int job, Position& position,
                                           Result& result) {
    constexpr int kHeld = ceil_div(C::kTokens, 2 * kWarpThreads);
    const Corner place = corner(job);
    const int row = place.row + consumer * kRecordSide;
    ThreadBias<1> bias = {};
    ThreadBias<1> row_scales = {};
    float token_scales[kHeld][2] = {};
    ptx::wait_for_previous_kernel();
    if (args_.bias.data != nullptr) bias.load(args_.bias, row);
    if constexpr (C::kFp8) {
      row_scales.load({args_.row_scales, DType::kFloat32, args_.rows}, row);
#pragma unroll
      for (int i = 0; i < 2 * kHeld; ++i) {
        const int mine =
            place.token + 2 * (i / 2 * kWarpThreads + threadIdx.x % kWarpThreads) + i % 2;
        token_scales[i / 2][i % 2] = args_.token_scales[smaller(mine, args_.tokens - 1)];
      }
    }
    accumulate(consumer, place, position, result.sums);
    bias.widen_into(args_.bias.dtype, result.bias);
    if constexpr (C::kFp8) {
#pragma unroll
      for (int j = 0; j < C::kTokens / 4; ++j) {
        const int eighth = j / 2;
        const float scale =
            __shfl_sync(~0U, token_scales[eighth / 8][j % 2], eighth % 8 * 4 + threadIdx.x % 4);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          float& sum = result.sums[0][4 * eighth + 2 * i + j % 2];
          sum = sum * scale * bit_cast<float>(uint32_t{row_scales.bits[0][i]});
        }
      }
    }
  }

 private:
  __device__ __forceinline__ bool is_grouped() const { return !C::kRounds && args_.groups > 0; }

  __device__ __forceinline__ GroupTable& table() const {
    return *reinterpret_cast<GroupTable*>(buffer(kBuffers));
  }

  __device__ __forceinline__ std::byte* buffer(int index) const {
    return shared_ + C::kSlots * C::kSlotBytes + index * C::kBufferBytes;
  }

  __device__ __forceinline__ std::byte* warp_bits(int warp) const {
    return buffer(chunk_.slot) + warp * kWarpBitsBytes;
  }

  __device__ __forceinline__ int skipped_rows() const {
    return args_.schedule.sharing == Sharing::kWeights ? (rank_ & 1) * C::kRows / 2 : 0;
  }

  /// The kernel before this one may yet write the weights, so their first chunk goes only as far as
  /// L2. More would be evicted before its use, as it is where narrow 16-bit products overlap.
  __device__ __forceinline__ void fetch_early() const {
    prefetch(args_.bits);
    prefetch(args_.values);
    if constexpr (!C::kRounds) prefetch(args_.x);
    if ((C::kFp8 || !C::kNarrow) && !is_grouped()) {
      const int row = corner(first_job()).row + skipped_rows();
      const int chunk = chunks().first;
      prefetch_box(args_.bits, row, chunk * kChunkBitsBytes);
#pragma unroll
      for (int step = 0; step < C::kChunkSteps; ++step) {
        prefetch_box(args_.values, row, (chunk * C::kChunkSteps + step) * C::kRowBytes);
      }
    }
  }

  /// Spare slots may hold anything. A warp clears the rows that its own MMAs read, and returns
  /// their metadata.
  __device__ __forceinline__ Metadata clear_chunk(Position position, int warp) {
#pragma unroll 1
    for (int step = 0; step < C::kChunkSteps; ++step, position.advance()) {
      ring_.wait(position);
      clear_spare_slots<C::kRowBytes>(slot(position) + 16 * warp * C::kRowBytes,
                                      warp_bits(warp) + step * (kChunkBitsBytes / C::kChunkSteps));
    }
    ptx::fence_proxy_async(ptx::space_shared);
    __syncwarp();
    return Metadata::of_any(thread_bits<C::kFp8>(warp_bits(warp)));
  }

  /// Starts the chunk's steps from kStep on, and leaves the last in flight, in `busy_slot`.
  template <int kStep>
  __device__ __forceinline__ void issue(int consumer, int chunk, Position& position, int& busy_slot,
                                        const uint32_t (&metadata)[4],
                                        float (&sums)[C::kTokens / 2]) {
    // A turn of four steps would hold most of the ring.
    constexpr int kTurnSteps = C::kFp8 ? C::kChunkSteps : 1;
    constexpr int kFirst = kStep * C::kStepMmas;
    const uint32_t offset = position.slot * C::kSlotBytes;
    const auto w =
        ptx::Descriptor::of(shared_, 16, 8 * C::kRowBytes, ptx::swizzle_of(C::kRowBytes)) +
        (offset + consumer * kRecordSide * C::kRowBytes);
    const auto x = ptx::Descriptor::of(C::kRounds ? resident_x() : shared_ + C::kValueBytes, 16,
                                       8 * kBoxRowBytes, ptx::Swizzle::k128Bytes) +
                   (C::kRounds ? chunk * C::kTokens * kChunkCols : offset);
    if constexpr (kStep > 0) ring_.wait(position);
    if constexpr (C::kTakesTurns && kStep % kTurnSteps == 0) await_turn(consumer);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < C::kStepMmas; ++i) {
      ptx::sparse_wgmma<typename C::Operand, kFirst / 4, false>(
          sums, w + 32 * i, x + (i / 2 * C::kBoxBytes + i % 2 * 64), metadata[(kFirst + i) % 4],
          true);
    }
    ptx::wgmma_commit();
    if constexpr (C::kTakesTurns && (kStep + 1) % kTurnSteps == 0) pass_turn(consumer);
    if constexpr (kStep > 0) {
      ptx::wgmma_wait<1>();
      release(busy_slot);
    }
    busy_slot = position.slot;
    position.advance();
    if constexpr (kStep + 1 < C::kChunkSteps) {
      issue<kStep + 1>(consumer, chunk, position, busy_slot, metadata, sums);
    }
  }

  __device__ __forceinline__ static void await_turn(int consumer) {
    ptx::sync_at<C::kConsumerThreads>(2 + consumer);
  }

  __device__ __forceinline__ static void pass_turn(int consumer) {
    ptx::arrive_at<C::kConsumerThreads>(3 - consumer);
  }

  __device__ __forceinline__ void release(int slot) {
    const int thread = threadIdx.x % kGroupThreads;
    if (thread < sharers()) ring_.release(slot, rank_ ^ thread);
  }

  const Operands& args_;
  std::byte* shared_;
  Ring<C::kSlots>& ring_;
  int rank_;
  Cursor<kBuffers> chunk_;  ///< Every role walks all buffers in the same order.
};

}  // namespace thinly::cuda::two_four::in_place
