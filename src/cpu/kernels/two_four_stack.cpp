// The tile rule on a stack of matrices, written as fixed 2:4 patterns. A task is a band of 64 rows:
// `two_four_tile` chooses its mask, a piece at a time, and each block's kept entries are then
// moved.
#include "cpu/kernels/parallel.h"
#include "cpu/kernels/table.h"
#include "formats/full_groups.h"
#include "formats/number.h"
#include "formats/sparse_layout.h"

namespace thinly::cpu::THINLY_ISA {
namespace {

using namespace two_four;

constexpr int kSide = 64;

/// Writes the block at (top, left) of matrix `index`.
template <class Source, class T>
void store_block(const MatrixView& matrix, int64_t index, int64_t top, int64_t left, BlockMask mask,
                 const Stored& to) {
  const int64_t slots = sparse::two_four_row_slots(matrix.cols);
  BlockMask bits = covered(mask) & inside(kBlock, matrix.cols - left);
  for (int64_t row = top; row < smaller(top + kBlock, matrix.rows);
       ++row, mask >>= kBlock, bits >>= kBlock) {
    const int64_t stacked = index * matrix.rows + row;
    to.bitmask[stacked * ceil_div(matrix.cols, 8) + left / 8] = static_cast<uint8_t>(bits);
    T* values = static_cast<T*>(to.values) + stacked * slots + left / 2;
    for (int slot = 0; slot < smaller(slots - left / 2, 4); ++slot) {
      const int group = slot / 2 * 4;
      const int col = sparse::column_of_slot(mask >> group & 0xFU, slot % 2 != 0);
      values[slot] = col < 0 ? T{} : convert<T>(at<Source>(matrix, row, left + group + col));
    }
  }
}

template <class Source, class T>
void tile_band(const StackCall& call, int64_t index, int64_t top) {
  MatrixView matrix = call.stack.first;
  matrix.data = static_cast<const Source*>(matrix.data) + index * call.stack.stride;
  for (int64_t left = 0; left < matrix.cols; left += kSide) {
    MatrixView piece = matrix;
    piece.data = &at<Source>(matrix, top, left);
    piece.rows = smaller(matrix.rows - top, kSide);
    piece.cols = smaller(matrix.cols - left, kSide);
    uint64_t words[kSide / kBlock * kSide / kBlock];
    two_four_tile({}, {piece,
                       call.algorithm,
                       nullptr,
                       piece.dtype,
                       {.tile_mask = reinterpret_cast<uint8_t*>(words)}});
    const uint64_t* word = words;
    for (int64_t row = top; row < top + piece.rows; row += kBlock) {
      for (int64_t col = left; col < left + piece.cols; col += kBlock) {
        const BlockMask mask = from_tile_mask(*word++);
        store_block<Source, T>(matrix, index, row, col, mask, call.matrices);
        if (call.transposes.values == nullptr) continue;
        store_block<Source, T>(matrix.t(), index, col, row, transposed(mask), call.transposes);
      }
    }
  }
}

}  // namespace

void tile_stack(const Context& context, const StackCall& call) {
  const int64_t bands = ceil_div(call.stack.first.rows, kSide);
  visit(call.stack.first.dtype, [&]<class Source>(Source) {
    visit(call.dtype, [&]<class T>(T) {
      if constexpr (std::is_same_v<Source, T> || (sizeof(T) == 2 && sizeof(Source) < 8)) {
        parallel(context, call.stack.count * bands, [&](int64_t task) {
          tile_band<Source, T>(call, task / bands, task % bands * kSide);
        });
      }
    });
  });
}

}  // namespace thinly::cpu::THINLY_ISA
