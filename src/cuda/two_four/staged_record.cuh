// One record of a packed matrix, assembled in shared memory so that it goes out in whole lines.
#pragma once

#include "formats/fp8_layout.h"

namespace thinly::cuda::two_four {

template <class T>
class StagedRecord {
  static constexpr bool kFp8 = std::is_same_v<T, fp8::E4m3>;
  static constexpr int kValueBytes =
      kFp8 ? fp8::kRecordValueBytes : thinly::two_four::kRecordValues * sizeof(T);
  static constexpr int kMetadataBytes =
      kFp8 ? fp8::kRecordMetadataBytes : thinly::two_four::kRecordMetadataBytes;

  /// Gaps spread threads that are 128 or 512 bytes apart over the banks.
  __host__ __device__ static constexpr int spread(int offset) {
    return offset + (offset / 128 + offset / 512) * 16;
  }

  __device__ static constexpr int value_offset(int row, int col) {
    return spread(kFp8 ? fp8::value_index(row, col)
                       : thinly::two_four::value_index(row, col) * sizeof(T));
  }

  __device__ static constexpr int metadata_offset(int row, int col) {
    return spread(kFp8 ? fp8::metadata_index(row, col)
                       : thinly::two_four::metadata_index(row, col));
  }

 public:
  static constexpr int kCols = kFp8 ? fp8::kRecordCols : thinly::two_four::kRecordSide;

  /// Row `r` of the 8x8 block at (row, col): its four kept values and the low byte of `positions`.
  template <class Four>
  __device__ __forceinline__ void put(int row, int col, int r, Four values, uint32_t positions) {
    static_assert(sizeof(Four) == 4 * sizeof(T));
    *reinterpret_cast<Four*>(values_ + value_offset(row, col) + value_offset(r, 0)) = values;
    metadata_[metadata_offset(row, col) + metadata_offset(r, 0)] = static_cast<uint8_t>(positions);
  }

  /// Called by all kThreads threads of the block, after a barrier.
  template <int kThreads, class AnyPacked>
  __device__ __forceinline__ void write(const AnyPacked& packed, int64_t record) const {
    static_assert(kValueBytes % (kThreads * 16) == 0 && kThreads * 4 >= kMetadataBytes);
    const int thread = threadIdx.x % kThreads;
    const int first = thread * 16;
    auto* to_values = static_cast<uint8_t*>(packed.values) + record * kValueBytes + first;
#pragma unroll
    for (int offset = 0; offset < kValueBytes; offset += kThreads * 16) {
      *reinterpret_cast<uint4*>(to_values + offset) =
          *reinterpret_cast<const uint4*>(values_ + spread(first) + spread(offset));
    }
    const int word = thread * 4;
    if (kThreads * 4 > kMetadataBytes && word >= kMetadataBytes) return;
    auto* to_metadata = static_cast<uint8_t*>(packed.metadata) + record * kMetadataBytes;
    *reinterpret_cast<uint32_t*>(to_metadata + word) =
        *reinterpret_cast<const uint32_t*>(metadata_ + spread(word));
  }

 private:
  alignas(16) uint8_t values_[spread(kValueBytes) + 64];
  alignas(16) uint8_t metadata_[spread(kMetadataBytes)];
};

}  // namespace thinly::cuda::two_four
