// Ordering a block's rows by length, so that the longest start first.
#pragma once

#include "formats/portability.h"

namespace thinly::cuda {

/// Each of the first `count` threads gives a row's length, and learns how many rows go before it.
/// The whole block calls this. `keys` is shared memory for kMost words, on a 16-byte boundary.
template <int kMost>
__device__ __forceinline__ int rank_by_length(uint32_t* keys, int count, int64_t length) {
  static_assert(kMost % 4 == 0);
  const bool present = threadIdx.x < count;
  // The thread's number makes each key unique.
  const uint32_t key = smaller(length, UINT32_MAX / kMost - 1) * kMost + threadIdx.x;
  if (threadIdx.x < kMost) keys[threadIdx.x] = present ? key : 0;
  __syncthreads();
  int longer = 0;
#pragma unroll 8
  for (int other = 0; present && other < count; other += 4) {
    const uint4 four = *reinterpret_cast<const uint4*>(keys + other);
    longer += (four.x > key) + (four.y > key) + (four.z > key) + (four.w > key);
  }
  return longer;
}

}  // namespace thinly::cuda
