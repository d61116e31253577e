// Asynchronous loads into shared memory, for this block alone or for both blocks of its cluster.
#pragma once

#include <cuda.h>

#include "cuda/pipeline/ring.cuh"

namespace thinly::cuda {

inline constexpr uint16_t kBothBlocks = 0b11;

/// The bytes in one row of a swizzled box.
inline constexpr int kBoxRowBytes = 128;

__device__ __forceinline__ void load_box(void* to, const CUtensorMap& map, int row, int col,
                                         Barrier& landed, bool multicast) {
  const int32_t corner[2] = {col, row};
  if (multicast) {
    ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, to, &map, corner,
                              landed.word(), uint16_t{kBothBlocks});
  } else {
    ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, to, &map, corner,
                              landed.word());
  }
}

/// The L2 policies that `createpolicy` gives for all of an access.
inline constexpr uint64_t kEvictNormal = 0x1000000000000000;
inline constexpr uint64_t kEvictFirst = 0x12F0000000000000;

/// The same under an L2 policy, for the cluster's `blocks`, or for this one if that is zero.
__device__ __forceinline__ void load_box(void* to, const CUtensorMap& map, int row, int col,
                                         Barrier& landed, uint16_t blocks, uint64_t policy) {
  asm volatile(
      "{.reg .pred shared; setp.ne.b16 shared, %5, 0; "
      "@shared cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6; "
      "@!shared cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %6;}"
      :
      : "r"(ptx::shared_address(to)), "l"(&map), "r"(col), "r"(row),
        "r"(ptx::shared_address(landed.word())), "h"(blocks), "l"(policy)
      : "memory");
}

/// Only as far as L2.
__device__ __forceinline__ void prefetch_box(const CUtensorMap& map, int row, int col) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];"
               :
               : "l"(&map), "r"(col), "r"(row)
               : "memory");
}

__device__ __forceinline__ void load_bytes(void* to, const void* from, uint32_t bytes,
                                           Barrier& landed, bool multicast) {
  if (multicast) {
    ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, to, from, bytes, landed.word(),
                       uint16_t{kBothBlocks});
  } else {
    ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, to, from, bytes, landed.word());
  }
}

__device__ __forceinline__ void store_box(const CUtensorMap& map, int row, int col,
                                          const void* from) {
  const int32_t corner[2] = {col, row};
  ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &map, corner, from);
}

/// Stores the first `count` rows of a box through a `cut_tensor_map`.
template <int kBoxRows>
__device__ __forceinline__ void store_cut_box(const CUtensorMap& map, int row, int col, int count,
                                              const void* from) {
  const int32_t corner[3] = {col, kBoxRows - count, row + count};
  ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &map, corner, from);
}

/// Waits until this thread's stores have read their shared memory.
__device__ __forceinline__ void drain_stores() {
  ptx::cp_async_bulk_commit_group();
  ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
}

__device__ __forceinline__ void prefetch(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

}  // namespace thinly::cuda
