// An 8x8 block of a matrix in one thread's registers. 16-bit elements stay two to a register.
#pragma once

#include "cuda/ptx/warp.cuh"
#include "formats/two_four_layout.h"
#include "formats/two_four_mask.h"

namespace thinly::cuda::two_four {

using thinly::two_four::BlockMask;
using thinly::two_four::half_of;
using thinly::two_four::kBlock;

template <class T>
struct RegisterBlock {
  static constexpr bool kPaired = sizeof(T) == 2;
  static constexpr int kRowWords = kBlock * sizeof(T) / 4;

  /// A row's four kept values.
  using Kept = std::conditional_t<kPaired, uint2, uint4>;

  uint32_t words[kBlock][kRowWords];

  __device__ __forceinline__ T operator()(int row, int col) const {
    if constexpr (kPaired) {
      return {static_cast<uint16_t>(words[row][col / 2] >> (col % 2 * 16))};
    } else {
      return bit_cast<T>(words[row][col]);
    }
  }

  /// The block must lie wholly inside a row-major matrix.
  __device__ __forceinline__ static RegisterBlock load_rows(const MatrixView& matrix, int row,
                                                            int col) {
    RegisterBlock block;
    const T* from = static_cast<const T*>(matrix.data) + row * matrix.row_stride + col;
#pragma unroll
    for (int r = 0; r < kBlock; ++r, from += matrix.row_stride) {
#pragma unroll
      for (int w = 0; w < kRowWords; w += 4) {
        const uint4 four = reinterpret_cast<const uint4*>(from)[w / 4];
        memcpy(&block.words[r][w], &four, sizeof(four));
      }
    }
    return block;
  }

  __device__ __forceinline__ void store_rows(const MutableMatrixView& matrix, int row,
                                             int col) const {
    T* to = static_cast<T*>(matrix.data) + row * matrix.row_stride + col;
#pragma unroll
    for (int r = 0; r < kBlock; ++r, to += matrix.row_stride) {
#pragma unroll
      for (int w = 0; w < kRowWords; w += 4) {
        const uint32_t* four = &words[r][w];
        reinterpret_cast<uint4*>(to)[w / 4] = {four[0], four[1], four[2], four[3]};
      }
    }
  }

  /// For any strides, and for edges. What is not `present` is zero.
  __device__ __forceinline__ static RegisterBlock gather(const MatrixView& matrix, int row, int col,
                                                         BlockMask present) {
    RegisterBlock block = {};
    // A rolled loop that shifts rows in keeps this rare path short and light on registers.
#pragma unroll 1
    for (int r = 0; r < kBlock; ++r, present >>= kBlock) {
      BitsOf<T> line[kBlock] = {};
#pragma unroll
      for (int c = 0; c < kBlock; ++c) {
        if (present >> c & 1) line[c] = at<BitsOf<T>>(matrix, row + r, col + c);
      }
      block.shift_up();
      memcpy(block.words[kBlock - 1], line, sizeof(line));
    }
    return block;
  }

  __device__ __forceinline__ void scatter(const MutableMatrixView& matrix, int row, int col,
                                          BlockMask present) const {
    RegisterBlock rest = *this;
#pragma unroll 1
    for (int r = 0; r < kBlock; ++r, present >>= kBlock) {
#pragma unroll
      for (int c = 0; c < kBlock; ++c) {
        if (present >> c & 1) at<T>(matrix, row + r, col + c) = rest(0, c);
      }
      rest.shift_up();
    }
  }

  __device__ __forceinline__ RegisterBlock transposed() const {
    RegisterBlock result;
    for_each_word([&](int r, int w) {
      if constexpr (kPaired) {
        result.words[r][w] =
            __byte_perm(words[2 * w][r / 2], words[2 * w + 1][r / 2], r % 2 == 0 ? 0x5410 : 0x7632);
      } else {
        result.words[r][w] = words[w][r];
      }
    });
    return result;
  }

  template <class To>
  __device__ __forceinline__ RegisterBlock<To> converted() const {
    if constexpr (std::is_same_v<To, T>) {
      return *this;
    } else {
      RegisterBlock<To> result;
      result.for_each_word([&](int r, int w) {
        result.words[r][w] =
            ptx::pack_pair<To>(widen((*this)(r, 2 * w)), widen((*this)(r, 2 * w + 1)));
      });
      return result;
    }
  }

  __device__ __forceinline__ RegisterBlock masked(BlockMask mask) const {
    RegisterBlock result;
    for_each_word([&](int r, int w) {
      // A shift brings one column's bits to the tops of the bytes, which prmt can spread.
      const uint32_t half = half_of(mask, r / 4);
      const int col = kPaired ? 2 * w : w;
      const uint32_t selector = (kPaired ? 0xCC88 : 0x8888) + r % 4 * 0x1111;
      const uint32_t next = kPaired ? half << (6 - col) : 0;
      result.words[r][w] = words[r][w] & ptx::prmt(half << (7 - col), next, selector);
    });
    return result;
  }

  /// The values of one row at the positions that `metadata` names.
  __device__ __forceinline__ Kept kept(int row, BlockMask metadata) const {
    const uint32_t half = half_of(metadata, row / 4);
    if constexpr (kPaired) {
      // A position p becomes the selector of bytes 2p and 2p + 1, for four rows at once.
      const auto selectors = [&](int slot) {
        return (half >> (2 * slot) & 0x03030303U) * 0x22 + 0x10101010U;
      };
      const auto pair = [&](int group) {
        const uint32_t selector =
            __byte_perm(selectors(2 * group), selectors(2 * group + 1), 0x40 + row % 4 * 0x11);
        return ptx::prmt(words[row][2 * group], words[row][2 * group + 1], selector);
      };
      return {pair(0), pair(1)};
    } else {
      const auto value = [&](int slot) {
        const uint32_t position = half >> (row % 4 * 8 + 2 * slot);
        const uint32_t* group = &words[row][slot / 2 * 4];
        const uint32_t low = position & 1 ? group[1] : group[0];
        const uint32_t high = position & 1 ? group[3] : group[2];
        return position & 2 ? high : low;
      };
      return {value(0), value(1), value(2), value(3)};
    }
  }

  /// Makes the compiler widen each element again, where keeping it would cost a register.
  __device__ __forceinline__ void forget_widened() {
    for_each_word([&](int r, int w) { words[r][w] = ptx::settled(words[r][w]); });
  }

  __device__ __forceinline__ void drop_four_columns() {
    constexpr int kWords = kRowWords / 2;
    for_each_word([&](int r, int w) {
      if (w + kWords < kRowWords) words[r][w] = words[r][w + kWords];
    });
  }

  template <class Body>
  __device__ __forceinline__ static void for_each_word(const Body& body) {
#pragma unroll
    for (int i = 0; i < kBlock * kRowWords; ++i) body(i / kRowWords, i % kRowWords);
  }

 private:
  __device__ __forceinline__ void shift_up() {
    for_each_word([&](int r, int w) {
      if (r + 1 < kBlock) words[r][w] = words[r + 1][w];
    });
  }
};

/// The same block of a packed matrix: each row's four kept values and its byte of metadata.
template <class T>
struct PackedBlock {
  typename RegisterBlock<T>::Kept kept[kBlock];
  uint32_t positions[kBlock];

  /// `matrix` points to the values. Its records are padded with zeros.
  __device__ __forceinline__ static PackedBlock load(const MatrixView& matrix, const void* metadata,
                                                     unsigned row, unsigned col) {
    using namespace thinly::two_four;
    const bool inside = row < matrix.rows && col < matrix.cols;
    const int64_t record =
        Layout::of(matrix.rows, matrix.cols).record(row / kRecordSide, col / kRecordSide);
    const T* values = static_cast<const T*>(matrix.data) + record * kRecordValues +
                      value_index(row % kRecordSide, col % kRecordSide);
    const uint8_t* bytes = static_cast<const uint8_t*>(metadata) + record * kRecordMetadataBytes +
                           metadata_index(row % kRecordSide, col % kRecordSide);
    PackedBlock block = {};
#pragma unroll
    for (int r = 0; r < kBlock; ++r) {
      block.positions[r] = static_cast<uint8_t>(metadata_of(0));
      if (!inside) continue;
      block.kept[r] =
          *reinterpret_cast<const typename RegisterBlock<T>::Kept*>(values + value_index(r, 0));
      block.positions[r] = bytes[metadata_index(r, 0)];
    }
    return block;
  }

  /// Called by whole warps.
  __device__ __forceinline__ RegisterBlock<T> unpacked() const {
    // Lane l knows which bytes of a pair each column takes, in a group whose metadata is l % 16.
    [[maybe_unused]] const uint32_t selectors =
        0x44444444U ^ 0x54U << threadIdx.x % 4 * 8 ^ 0x76U << threadIdx.x / 4 % 4 * 8;
    RegisterBlock<T> block;
#pragma unroll
    for (int i = 0; i < 2 * kBlock; ++i) {
      const int r = i / 2;
      const int g = i % 2;
      const uint32_t group = positions[r] >> (4 * g);
      if constexpr (sizeof(T) == 2) {
        const uint32_t selector = __shfl_sync(~0U, selectors, static_cast<int>(group));
        const uint32_t pair = g == 0 ? kept[r].x : kept[r].y;
        block.words[r][2 * g] = ptx::prmt(pair, 0U, selector);
        block.words[r][2 * g + 1] = ptx::prmt(pair, 0U, selector >> 16);
      } else {
        const uint32_t first = g == 0 ? kept[r].x : kept[r].z;
        const uint32_t second = g == 0 ? kept[r].y : kept[r].w;
#pragma unroll
        for (unsigned c = 0; c < 4; ++c) {
          block.words[r][4 * g + c] = group % 4 == c ? first : group / 4 % 4 == c ? second : 0;
        }
      }
    }
    return block;
  }
};

/// The block in FP8, four elements to a word.
template <class T, class Scaling>
__device__ __forceinline__ void round_block(const RegisterBlock<T>& block, const Scaling& scaling,
                                            uint32_t (&rounded)[kBlock][2]) {
#pragma unroll
  for (int i = 0; i < 2 * kBlock; ++i) {
    const auto element = [&](int e) { return widen(block(i / 2, i % 2 * 4 + e)); };
    rounded[i / 2][i % 2] = scaling.round(element(0), element(1), element(2), element(3));
  }
}

/// Four rows of one column of a block of bytes. Two rounds of shuffles transpose 4x4 bytes, and
/// neighbouring columns share the first.
__device__ __forceinline__ uint32_t column_bytes(const uint32_t (&bytes)[kBlock][2], int c,
                                                 int half) {
  const auto mixed = [&](int r) {
    return __byte_perm(bytes[r][c / 4], bytes[r + 1][c / 4], c % 4 < 2 ? 0x5140 : 0x7362);
  };
  return __byte_perm(mixed(4 * half), mixed(4 * half + 2), c % 2 == 0 ? 0x5410 : 0x7632);
}

/// The block at (row, col), by the fastest way that the matrix allows.
template <class T>
__device__ __forceinline__ RegisterBlock<T> load(const MatrixView& matrix, Storage storage, int row,
                                                 int col, BlockMask present) {
  if (~present != 0 || storage == Storage::kOther) {
    return RegisterBlock<T>::gather(matrix, row, col, present);
  }
  if (storage == Storage::kRowMajor) return RegisterBlock<T>::load_rows(matrix, row, col);
  return RegisterBlock<T>::load_rows(matrix.t(), col, row).transposed();
}

template <class T>
__device__ __forceinline__ void store(const RegisterBlock<T>& block,
                                      const MutableMatrixView& matrix, Storage storage, int row,
                                      int col, BlockMask present) {
  if (~present != 0 || storage == Storage::kOther) {
    block.scatter(matrix, row, col, present);
  } else if (storage == Storage::kRowMajor) {
    block.store_rows(matrix, row, col);
  } else {
    block.transposed().store_rows(matrix.t(), col, row);
  }
}

}  // namespace thinly::cuda::two_four
