// Keeps a long FP8 sum from shrinking.
//
// The tensor core aligns each product to its running sum and keeps only about 13 bits, so a sum of
// one sign loses 2 to 3% for every 4096 of depth. Every so often, a carry takes the running sums
// into totals of its own, in fp32. Where those would not fit in the registers it takes only their
// leading bits, as a bfloat16, and the exact remainder stays behind as the running sum.
#pragma once

#include "cuda/ptx/wgmma.cuh"

namespace thinly::cuda {

inline constexpr int kCarryCols = 2048;

/// Whether to carry before a step of kCols.
template <int kCols>
__device__ __forceinline__ bool carry_is_due(unsigned step) {
  return step > 0 && step % (kCarryCols / kCols) == 0;
}

template <int kSlabs, int kCount, bool kWhole = kSlabs* kCount <= 64>
class Carry {
  using Sums = float[kSlabs][kCount];

 public:
  /// No MMA may be in flight, here or in `give_back`.
  __device__ __forceinline__ void take_from(Sums& sums) {
    give_back(sums);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        const int place = slab * kCount + i;
        if constexpr (kWhole) {
          words_[place] = bit_cast<uint32_t>(float{sums[slab][i]});
          words_[place + 1] = bit_cast<uint32_t>(float{sums[slab][i + 1]});
        } else {
          words_[place / 2] = ptx::pack_pair<BFloat16>(sums[slab][i], sums[slab][i + 1]);
        }
        sums[slab][i] = kWhole ? 0 : sums[slab][i] - total(place);
        sums[slab][i + 1] = kWhole ? 0 : sums[slab][i + 1] - total(place + 1);
      }
      ptx::pin(sums[slab]);
    }
  }

  __device__ __forceinline__ void give_back(Sums& sums) const {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      ptx::pin(sums[slab]);
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[slab][i] += total(slab * kCount + i);
    }
  }

 private:
  __device__ __forceinline__ float total(int i) const {
    if constexpr (kWhole) {
      return bit_cast<float>(uint32_t{words_[i]});
    } else {
      return bit_cast<float>(i % 2 == 0 ? words_[i / 2] << 16 : words_[i / 2] & 0xFFFF0000U);
    }
  }

  uint32_t words_[kSlabs * kCount / (kWhole ? 1 : 2)] = {};
};

}  // namespace thinly::cuda
