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

/// Waits until this thread's stores have read their shared memory.
__device__ __forceinline__ void drain_stores() {
  ptx::cp_async_bulk_commit_group();
  ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
}

__device__ __forceinline__ void prefetch(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

}  // namespace thinly::cuda
