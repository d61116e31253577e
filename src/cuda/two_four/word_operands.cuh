// The operands of mma.sp for one word of 64 columns of a kTwoFour weight, read in place.
//
// Values go from memory straight into the operands, 16 bytes a lane. That gives lane q the groups
// 4 q to 4 q + 3 of the word, where the instruction expects groups q and q + 4. So MMA m of the
// word's two has, as its group j, the word's group 4 (j % 4) + 2 m + j / 4, and the metadata and x
// are put into that order.
#pragma once

#include "cuda/two_four/slots.cuh"
#include "formats/two_four_mask.h"

namespace thinly::cuda::two_four {

/// This lane's part of one word of a tile: rows g and g + 8.
struct Weights {
  uint4 groups[2];
  uint2 bits[2];

  /// Lane q gives the metadata of the groups q, q + 4, q + 8 and q + 12.
  __device__ __forceinline__ uint32_t metadata(int q) const {
    const auto every_fourth = [&](uint2 word) {
      const uint32_t spread = __byte_perm(word.x >> 4 * q, word.y >> 4 * q, 0x6420) & 0x0F0F0F0FU;
      return spread | spread >> 4;
    };
    return static_cast<uint32_t>(thinly::two_four::metadata_of(
        __byte_perm(every_fourth(bits[0]), every_fourth(bits[1]), 0x6420)));
  }

  __device__ __forceinline__ void clear_spare(int q) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      clear_spare_slots(groups[i], __byte_perm(bits[i].x, bits[i].y, 0x10 + 0x22 * q) & 0xFFFFU);
    }
  }
};

/// Sixteen columns of one token.
struct Tokens {
  uint4 halves[2];

  /// Of a word's four parts, lanes 2 p and 2 p + 1 need p and p + 2: the even lane the first two
  /// columns of each group, and the odd lane the others. Each loads one part, and they trade.
  __device__ __forceinline__ static int part(int q) { return q / 2 + q % 2 * 2; }

  __device__ __forceinline__ void operand(int q, int mma, uint32_t (&b)[4]) const {
    const uint4 words = halves[mma];
    const bool odd = q % 2 != 0;
    const uint32_t first = __shfl_xor_sync(~0U, odd ? words.x : words.y, 1);
    const uint32_t second = __shfl_xor_sync(~0U, odd ? words.z : words.w, 1);
    b[0] = odd ? first : words.x;
    b[1] = odd ? words.y : first;
    b[2] = odd ? second : words.z;
    b[3] = odd ? words.w : second;
  }
};

}  // namespace thinly::cuda::two_four
