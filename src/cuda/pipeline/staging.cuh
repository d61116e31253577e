// A consumer's finished sums on their way out: rounded, laid out for the TMA, and stored.
//
// Sums arrive as slabs of 64 features by kTokens tokens. A slab is cut along the tokens into
// pieces, each of which is one TMA box. The pieces go into a ring slot that the producer lends for
// the purpose, and those that do not fit there into a small spare buffer. So the whole tile leaves
// in the background, at almost no cost in pipeline depth.
#pragma once

#include "cuda/pipeline/tma.cuh"

namespace thinly::cuda {

template <int kSlabs, int kTokens, int kSlotBytes>
struct Staging {
  static constexpr int kPieceTokens = kTokens % 64 == 0 ? 64 : 16;
  static constexpr int kPieceBytes = kPieceTokens * kBoxRowBytes;
  static constexpr int kSlabPieces = kTokens / kPieceTokens;
  static constexpr int kSlotPieces = smaller(kSlotBytes / kPieceBytes, kSlabs* kSlabPieces);
  static constexpr int kSpareBytes = (kSlabs * kSlabPieces - kSlotPieces) * kPieceBytes;

  /// A column-major result has tokens along the box's 128 bytes.
  static constexpr bool kAllowsColumnMajor = kPieceTokens == 64;

  std::byte* slot;
  std::byte* spare;

  __device__ __forceinline__ std::byte* piece(int slab, int part) const {
    const int index = slab * kSlabPieces + part;
    return index < kSlotPieces ? slot + index * kPieceBytes
                               : spare + (index - kSlotPieces) * kPieceBytes;
  }

  /// Called by the whole warpgroup. `bias` is for this thread's two features, eight apart.
  template <class T, bool kRowMajor>
  __device__ __forceinline__ void write(int slab, const float (&sums)[kTokens / 2], float scale,
                                        const float (&bias)[2]) const {
    const int warp = threadIdx.x % kGroupThreads / kWarpThreads;
    const int lane = threadIdx.x % kWarpThreads;
    const int line = lane % 8;
    const int lower_features = lane / 8 % 2;
    const int later_tokens = lane / 16;
#pragma unroll
    for (int token = 0; token < kTokens; token += 16) {
      uint32_t matrices[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = sums + token / 2 + 2 * i;
        matrices[i] =
            ptx::pack_pair<T>(pair[0] * scale + bias[i % 2], pair[1] * scale + bias[i % 2]);
      }
      const int first = token % kPieceTokens;
      const int row =
          line + (kRowMajor ? first + 8 * later_tokens : 16 * warp + 8 * lower_features);
      const int chunk = kRowMajor ? 2 * warp + lower_features : first / 8 + later_tokens;
      const uint32_t start = ptx::shared_address(piece(slab, token / kPieceTokens));
      ptx::store_matrices<kRowMajor>(start + row * kBoxRowBytes + (chunk ^ line) * 16, matrices);
    }
  }

  /// Called by one thread. `feature` and `token` are the slab's corner in the result.
  __device__ __forceinline__ void store(int slab, const CUtensorMap& result, bool row_major,
                                        int feature, int token) const {
#pragma unroll
    for (int part = 0; part < kSlabPieces; ++part, token += kPieceTokens) {
      store_box(result, row_major ? token : feature, row_major ? feature : token,
                piece(slab, part));
    }
  }

  /// The same for a row-major result, whose tokens from `end` on are left alone.
  __device__ __forceinline__ void store_before(int end, int slab, const CUtensorMap& cut_result,
                                               int feature, int token) const {
#pragma unroll
    for (int part = 0; part < kSlabPieces; ++part, token += kPieceTokens) {
      if (token < end) {
        store_cut_box<kPieceTokens>(cut_result, token, feature, smaller(end - token, kPieceTokens),
                                    piece(slab, part));
      }
    }
  }
};

}  // namespace thinly::cuda
