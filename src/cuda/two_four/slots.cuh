// Sixteen bytes of a fixed 2:4 weight's values, and the bits that go with them.
#pragma once

#include "cuda/ptx/vectors.cuh"
#include "formats/sparse_layout.h"

namespace thinly::cuda::two_four {

/// The bitmask's sixteen columns from `col`, a multiple of sixteen inside the row.
__device__ __forceinline__ uint32_t sixteen_bits(const uint8_t* bitmask, int cols, int row,
                                                 int col) {
  const int row_bytes = ceil_div(cols, 8);
  const uint8_t* bytes = bitmask + int64_t{row} * row_bytes + col / 8;
  if (row_bytes % 2 == 0) return *reinterpret_cast<const uint16_t*>(bytes);
  return bytes[0] | (col + 8 < cols ? uint32_t{bytes[1]} << 8 : 0);
}

/// Spare slots may hold anything, and the MMA would multiply it. `bits` are the groups' sixteen.
__device__ __forceinline__ void clear_spare_slots(uint4& groups, uint32_t bits) {
  if (__popc(bits) == 8) return;
  const auto second = static_cast<uint32_t>(thinly::sparse::in_second_slot(bits));
  const uint32_t first = bits ^ second;
  const auto filled = [&](int group) {
    const uint32_t nibble = 0xFU << 4 * group;
    return ((first & nibble) != 0 ? 0xFFFFU : 0) | ((second & nibble) != 0 ? 0xFFFF0000U : 0);
  };
  groups = {groups.x & filled(0), groups.y & filled(1), groups.z & filled(2), groups.w & filled(3)};
}

}  // namespace thinly::cuda::two_four
