// Choosing 2:4 masks, packing and unpacking. A task is one record.
#include "cpu/kernels/parallel.h"
#include "cpu/kernels/two_four.h"
#include "formats/tile_rule.h"
#include "formats/two_four_layout.h"

namespace thinly::cpu::THINLY_ISA {
namespace {

using namespace two_four;

/// Packs the block at (row, col) of `packed`, whose elements are `entry(r, c)`.
template <class T, class Entry>
THINLY_INLINE void pack_block(const MutablePacked& packed, int64_t row, int64_t col, BlockMask mask,
                              const Entry& entry) {
  if (packed.values == nullptr) return;
  const int64_t record =
      Layout::of(packed.rows, packed.cols).record(row / kRecordSide, col / kRecordSide);
  const auto top = static_cast<int>(row % kRecordSide);
  const auto left = static_cast<int>(col % kRecordSide);
  T* values = static_cast<T*>(packed.values) + record * kRecordValues;
  uint8_t* metadata = static_cast<uint8_t*>(packed.metadata) + record * kRecordMetadataBytes;
  const BlockMask positions = metadata_of(mask);
  THINLY_UNROLL
  for (int r = 0; r < kBlock; ++r) {
    const auto byte = static_cast<uint8_t>(positions >> (8 * r));
    metadata[metadata_index(top + r, left)] = byte;
    THINLY_UNROLL
    for (int slot = 0; slot < 4; ++slot) {
      values[value_index(top + r, left) + slot] = entry(r, slot / 2 * 4 + (byte >> (2 * slot) & 3));
    }
  }
}

template <class Source, class T>
void tile_block(const TileCall& call, int64_t row, int64_t col) {
  const MatrixView& matrix = call.matrix;
  const Outputs& outputs = call.outputs;
  const int64_t rows = smaller(matrix.rows - row, kBlock);
  const int64_t cols = smaller(matrix.cols - col, kBlock);
  const BlockMask present = inside(rows, cols);

  Source source[kBlock][kBlock] = {};
  for (int r = 0; r < rows; ++r) {
    for (int c = 0; c < cols; ++c) source[r][c] = at<Source>(matrix, row + r, col + c);
  }

  BlockMask mask = 0;
  if (present != 0) {
    const int64_t offset = (row / kBlock * ceil_div(matrix.cols, kBlock) + col / kBlock) * 8;
    uint64_t word = 0;
    if (call.given != nullptr) __builtin_memcpy(&word, call.given + offset, sizeof(word));
    mask = call.given != nullptr
               ? from_bitmask(word) & present
               : choose_mask([&](int r, int c) { return source[r][c]; }, present, call.algorithm);
    word = to_bitmask(mask);
    if (outputs.bitmask != nullptr) __builtin_memcpy(outputs.bitmask + offset, &word, sizeof(word));
  }

  // Masks are random, so a branch on each bit would be mispredicted half the time.
  T kept[kBlock][kBlock];
  for (int e = 0; e < kBlock * kBlock; ++e) {
    const auto bits = bit_cast<BitsOf<T>>(convert<T>(source[e / kBlock][e % kBlock]));
    kept[e / kBlock][e % kBlock] = bit_cast<T>(static_cast<BitsOf<T>>(bits & -(mask >> e & 1)));
  }
  pack_block<T>(outputs.packed, row, col, mask, [&](int r, int c) { return kept[r][c]; });
  pack_block<T>(outputs.packed_t, col, row, transposed(mask),
                [&](int r, int c) { return kept[c][r]; });
  for (int r = 0; r < rows && outputs.dense.data != nullptr; ++r) {
    for (int c = 0; c < cols; ++c) at<T>(outputs.dense, row + r, col + c) = kept[r][c];
  }
}

template <class Source, class T>
void tile_records(const Context& context, const TileCall& call) {
  const Layout layout = Layout::of(call.matrix.rows, call.matrix.cols);
  parallel(context, layout.records(), [&](int64_t task) {
    const int64_t top = task / layout.steps * kRecordSide;
    const int64_t left = task % layout.steps * kRecordSide;
    for (int64_t row = top; row < top + kRecordSide; row += kBlock) {
      for (int64_t col = left; col < left + kRecordSide; col += kBlock) {
        tile_block<Source, T>(call, row, col);
      }
    }
  });
}

template <class T>
void unpack_record(const Packed& packed, int64_t slab, int64_t step,
                   const MutableMatrixView& dense) {
  const int64_t record = Layout::of(packed.rows, packed.cols).record(slab, step);
  const T* values = static_cast<const T*>(packed.values) + record * kRecordValues;
  const auto* metadata =
      static_cast<const uint8_t*>(packed.metadata) + record * kRecordMetadataBytes;
  const int64_t top = slab * kRecordSide;
  const int64_t left = step * kRecordSide;
  for (int row = 0; row < smaller(dense.rows - top, kRecordSide); ++row) {
    for (int col = 0; col < kRecordSide; col += kBlock) {
      T eight[kBlock];
      unpack_eight(values, metadata, row, col, eight);
      for (int i = 0; i < smaller(dense.cols - left - col, kBlock); ++i) {
        at<T>(dense, top + row, left + col + i) = eight[i];
      }
    }
  }
}

}  // namespace

void two_four_tile(const Context& context, const TileCall& call) {
  visit(call.matrix.dtype, [&]<class Source>(Source) {
    visit(call.dtype, [&]<class T>(T) {
      if constexpr (std::is_same_v<Source, T> || (sizeof(T) == 2 && sizeof(Source) < 8)) {
        tile_records<Source, T>(context, call);
      }
    });
  });
}

void two_four_unpack(const Context& context, const Packed& packed, const MutableMatrixView& dense) {
  const Layout layout = Layout::of(packed.rows, packed.cols);
  visit(packed.dtype, [&]<class T>(T) {
    parallel(context, layout.records(), [&](int64_t task) {
      unpack_record<T>(packed, task / layout.steps, task % layout.steps, dense);
    });
  });
}

}  // namespace thinly::cpu::THINLY_ISA
