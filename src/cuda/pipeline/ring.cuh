// A ring of shared-memory slots between one producer and two consumer warpgroups in each block.
//
// A slot's `full` barrier completes when the producer has arrived and the bytes that it announced
// have landed. Its `empty` barrier completes when both consumers of every block in the cluster have
// released it, since either block's multicast overwrites the slot in both.
#pragma once

#include "cuda/pipeline/jobs.h"
#include "cuda/ptx/warp.cuh"

namespace thinly::cuda {

inline constexpr int kGroupThreads = 128;
inline constexpr int kGroupWarps = kGroupThreads / kWarpThreads;
inline constexpr int kConsumers = 2;

class Barrier {
 public:
  __device__ __forceinline__ void init(int arrivals) { ptx::mbarrier_init(&word_, arrivals); }

  /// Frees its memory for other uses. No thread may still wait on it.
  __device__ __forceinline__ void invalidate() {
    asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(ptx::shared_address(&word_))
                 : "memory");
  }

  __device__ __forceinline__ uint64_t* word() { return &word_; }

  /// Waits until the phase with this parity is over. The one before the first counts as over.
  __device__ __forceinline__ void wait(uint32_t parity) {
    while (!ptx::mbarrier_try_wait_parity(&word_, parity)) {
    }
  }

  __device__ __forceinline__ void arrive() { ptx::mbarrier_arrive(&word_); }

  /// One arrival that stands for the accesses of all the warp's threads.
  __device__ __forceinline__ void arrive_for_warp() {
    __syncwarp();
    if (threadIdx.x % kWarpThreads == 0) arrive();
  }

  __device__ __forceinline__ void arrive_expecting(uint32_t bytes) {
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &word_,
                                   bytes);
  }

  /// Says that reads are done. It publishes no writes, which across blocks would cost a fence.
  __device__ __forceinline__ void arrive_in_block(int rank, uint32_t count) {
    auto* remote = ptx::in_block(&word_, rank);
    ptx::mbarrier_arrive(ptx::sem_relaxed, ptx::scope_cluster, ptx::space_cluster, remote, count);
  }

 private:
  uint64_t word_;
};

/// A place in the ring. Every role walks all slots in the same order.
template <int kSlots>
struct Cursor {
  int slot = 0;
  uint32_t lap = 0;  ///< Only its parity is kept.

  /// `count` is at most kSlots.
  __device__ __forceinline__ void advance(int count = 1) {
    slot += count;
    if (slot >= kSlots) {
      slot -= kSlots;
      lap ^= 1;
    }
  }

  __device__ __forceinline__ void skip(int count) {
    lap ^= (slot + count) / kSlots % 2;
    slot = (slot + count) % kSlots;
  }
};

template <int kSlots>
struct Ring {
  Barrier full[kSlots];
  Barrier empty[kSlots];

  __device__ __forceinline__ void init(int cluster, int consumers = kConsumers) {
    for (int slot = 0; slot < kSlots; ++slot) {
      full[slot].init(1);
      empty[slot].init(consumers * cluster);
    }
  }

  /// Waits for a free slot and announces the bytes that will fill it.
  __device__ __forceinline__ Barrier& claim(Cursor<kSlots> cursor, uint32_t bytes) {
    empty[cursor.slot].wait(cursor.lap ^ 1);
    full[cursor.slot].arrive_expecting(bytes);
    return full[cursor.slot];
  }

  /// Waits for every release. A block must not exit while its partner may still arrive here.
  __device__ __forceinline__ void finish(Cursor<kSlots> cursor) {
    for (int i = 0; i < kSlots; ++i, cursor.advance()) empty[cursor.slot].wait(cursor.lap ^ 1);
  }

  __device__ __forceinline__ void wait(Cursor<kSlots> cursor) {
    full[cursor.slot].wait(cursor.lap);
  }

  /// Tells block `rank` of the cluster that `consumers` of this block are done with the slot.
  __device__ __forceinline__ void release(int slot, int rank, uint32_t consumers = 1) {
    empty[slot].arrive_in_block(rank, consumers);
  }
};

/// Calls `body(job, parity of the count of this block's jobs so far)`. Jobs have the whole depth.
template <class Body>
__device__ __forceinline__ void for_each_job_of(const Schedule& schedule, int jobs,
                                                const Body& body) {
  const int shift = schedule.sharers() - 1;
  uint32_t parity = 0;
  for (int job = blockIdx.x >> shift; job < jobs; job += gridDim.x >> shift, parity ^= 1) {
    body(job, parity);
  }
}

/// Orders memory within the block only, which spares a device-wide fence.
__device__ __forceinline__ void cluster_sync() {
  __syncthreads();
  ptx::barrier_cluster_arrive(ptx::sem_relaxed);
  ptx::barrier_cluster_wait();
}

/// A barrier across the cluster that publishes shared memory alone, which spares that fence too.
__device__ __forceinline__ void meet_cluster() {
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed; "
      "barrier.cluster.wait; fence.acquire.sync_restrict::shared::cluster.cluster;"
      :
      :
      : "memory");
}

}  // namespace thinly::cuda
