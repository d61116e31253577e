// A fixed 2:4 pattern's bitmask in shared memory, as the sparse MMAs need it.
//
// A warp's bits for one chunk are 16 rows of 32 bytes. Turning them into metadata inside the
// product spares a layer any second form of its pattern, which would add a fifth to its bytes in
// FP8.
#pragma once

#include "cuda/pipeline/ring.cuh"
#include "cuda/two_four/slots.cuh"
#include "formats/two_four_layout.h"
#include "formats/two_four_mask.h"
#include "plan/in_place.h"

namespace thinly::cuda::two_four::in_place {

using thinly::two_four::kRecordSide;

inline constexpr int kChunkBitsBytes = kChunkCols / 8;

/// The bits from which this thread makes its metadata. In FP8, word j serves the chunk's MMA j. In
/// 16 bits it serves MMA j under selector 0, and MMA j + 4 under selector 1.
template <bool kFp8>
__device__ __forceinline__ uint4 thread_bits(const std::byte* warp_rows) {
  const int g = threadIdx.x % kWarpThreads / 4;
  const bool odd = threadIdx.x % 2 != 0;
  const bool later = threadIdx.x % 4 >= 2;
  const auto half_row = [&](int row, bool second) {
    return reinterpret_cast<const uint4*>(warp_rows)[2 * row + (second ? 1 : 0)];
  };
  if constexpr (kFp8) {
    // Rows eight apart share their banks, so the odd lanes begin with the other half.
    const int row = g + (odd ? 8 : 0);
    const uint4 a = half_row(row, odd);
    const uint4 b = half_row(row, !odd);
    const uint2 of_a = later ? uint2{a.y, a.w} : uint2{a.x, a.z};
    const uint2 of_b = later ? uint2{b.y, b.w} : uint2{b.x, b.z};
    return odd ? uint4{of_b.x, of_b.y, of_a.x, of_a.y} : uint4{of_a.x, of_a.y, of_b.x, of_b.y};
  } else {
    const uint4 upper = half_row(g, later);
    const uint4 lower = half_row(g + 8, later);
    const uint32_t halves = odd ? 0x7632 : 0x5410;
    return {__byte_perm(upper.x, lower.x, halves), __byte_perm(upper.y, lower.y, halves),
            __byte_perm(upper.z, lower.z, halves), __byte_perm(upper.w, lower.w, halves)};
  }
}

/// A thread's metadata for one chunk.
struct Metadata {
  uint32_t words[4];
  bool has_spare;  ///< Somewhere in the warp's rows. The words are then wrong.

  __device__ __forceinline__ static Metadata hoping_for_full(const uint4& bits, uint32_t filler) {
    using thinly::two_four::metadata_of_full;
    const int kept = __popc(bits.x) + __popc(bits.y) + __popc(bits.z) + __popc(bits.w);
    return {{metadata_of_full(bits.x | filler), metadata_of_full(bits.y | filler),
             metadata_of_full(bits.z | filler), metadata_of_full(bits.w | filler)},
            __any_sync(~0U, kept != 64 && filler == 0) != 0};
  }

  __device__ __forceinline__ static Metadata of_any(const uint4& bits) {
    const auto of = [](uint32_t word) {
      return static_cast<uint32_t>(thinly::two_four::metadata_of(word));
    };
    return {{of(bits.x), of(bits.y), of(bits.z), of(bits.w)}, false};
  }
};

/// Zeroes the spare slots among a warp's 16 rows of kRowBytes in 16 bits, which are swizzled over
/// that width. `bits` is where the first row's bits for these columns begin.
template <int kRowBytes>
__device__ __forceinline__ void clear_spare_slots(std::byte* values, const std::byte* bits) {
  constexpr int kVectors = kRowBytes / kVectorBytes;
#pragma unroll 1
  for (int i = threadIdx.x % kWarpThreads; i < 16 * kVectors; i += kWarpThreads) {
    const int vector = (i ^ i / 8) % kVectors;
    const std::byte* row_bits = bits + i / kVectors * kChunkBitsBytes;
    uint4& groups = reinterpret_cast<uint4*>(values)[i];
    two_four::clear_spare_slots(groups, reinterpret_cast<const uint16_t*>(row_bits)[vector]);
  }
}

}  // namespace thinly::cuda::two_four::in_place
