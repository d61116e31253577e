// Between a pattern's values and a dense matrix. Only bits are moved, so dtypes of one size share
// their code.
#include "cpu/kernels/lanes.h"
#include "cpu/kernels/panel.h"
#include "cpu/kernels/sparse.h"
#include "formats/number.h"
#include "formats/sparse_layout.h"

namespace thinly::cpu::THINLY_ISA {
namespace {

using namespace sparse;

template <class Visitor>
void visit_bits(DType dtype, const Visitor& visitor) {
  const int64_t size = size_of(dtype);
  size == 2 ? visitor(uint16_t{}) : size == 4 ? visitor(uint32_t{}) : visitor(uint64_t{});
}

/// Calls `visit(col, slot)` for each kept entry of a row.
template <class Visit>
THINLY_INLINE void for_each_entry(const Pattern& pattern, int64_t row, const Visit& visit) {
  if (pattern.has_bitmask()) {
    const int64_t first = pattern.format == Format::kBitmask ? pattern.row_offsets[row] : 0;
    return for_each_bit(pattern, row, first, visit);
  }
  const int64_t* offsets = pattern.row_offsets + row / pattern.block_rows;
  for (int64_t i = offsets[0], end = offsets[1]; i < end; ++i) {
    if (pattern.format == Format::kCsr) {
      visit(pattern.column_indices[i], source_of(pattern, i));
      continue;
    }
    const BlockPlace place = BlockPlace::of(pattern, i);
    const int64_t start = place.start + row % pattern.block_rows * place.row_stride;
    const int64_t left = pattern.column_indices[i] * pattern.block_cols;
    const int64_t cols = smaller(pattern.cols - left, pattern.block_cols);
    for (int64_t c = 0; c < cols; ++c) visit(left + c, start + c * place.col_stride);
  }
}

/// Expands a row of a kBitmask pattern a vector at a time, unless it lies too near an end of the
/// values.
template <class Bits>
bool spread_row(const Pattern& pattern, int64_t row, const Bits* values, Bits* to) {
  if constexpr (sizeof(Bits) == sizeof(float) && kCanSpread) {
    using W = std::conditional_t<sizeof(Bits) == sizeof(float), float, void>;
    if (pattern.format != Format::kBitmask || pattern.row_offsets[row] < kSpreadBehind ||
        pattern.slots < pattern.row_offsets[row + 1] + kLanes<W>) {
      return false;
    }
    const Bits* from = values + pattern.row_offsets[row];
    for (int64_t col = 0; col < pattern.cols; col += kWordCols) {
      const uint64_t word = word_at(pattern, row, col);
      Vector<W> vectors[kWordCols / kLanes<W>];
      THINLY_UNROLL
      for (int bit = 0; bit < kWordCols; bit += kLanes<W>) {
        Vector<W> packed;
        __builtin_memcpy(&packed, spread_start(from, word, bit), sizeof(packed));
        vectors[bit / kLanes<W>] = spread<W>(packed, word >> bit);
      }
      from += __builtin_popcountll(word);
      if (col + kWordCols <= pattern.cols) {
        __builtin_memcpy(to + col, vectors, sizeof(vectors));
      } else {
        __builtin_memcpy(to + col, vectors, (pattern.cols - col) * sizeof(Bits));
      }
    }
    return true;
  } else {
    return false;
  }
}

/// Gathers a row of a kBitmask pattern a vector at a time. Each store reaches past its values, so
/// the row's last ones go one by one: the next row may be another thread's.
template <class Bits>
bool squeeze_row(const Pattern& pattern, int64_t row, const Bits* from, Bits* values) {
  if constexpr (sizeof(Bits) == sizeof(float) && kCanSpread) {
    using W = std::conditional_t<sizeof(Bits) == sizeof(float), float, void>;
    if (pattern.format != Format::kBitmask) return false;
    Bits* to = values + pattern.row_offsets[row];
    const Bits* end = values + pattern.row_offsets[row + 1];
    for (int64_t col = 0; col < pattern.cols; col += kWordCols) {
      uint64_t word = word_at(pattern, row, col);
      if (col + kWordCols > pattern.cols || __builtin_popcountll(word) + kLanes < W >> end - to) {
        for (; word != 0; word &= word - 1) *to++ = from[col + __builtin_ctzll(word)];
        continue;
      }
      THINLY_UNROLL
      for (int bit = 0; bit < kWordCols; bit += kLanes<W>) {
        const uint64_t bits = word >> bit & ((1U << kLanes<W>)-1);
        Vector<W> vector;
        __builtin_memcpy(&vector, from + col + bit, sizeof(vector));
        vector = squeeze<W>(vector, bits);
        __builtin_memcpy(to, &vector, sizeof(vector));
        to += __builtin_popcountll(bits);
      }
    }
    return true;
  } else {
    return false;
  }
}

}  // namespace

void count_rows(const Context& context, const Pattern& pattern, int64_t* row_offsets) {
  parallel(context_for(context, pattern.rows * pattern.cols / kWordCols), pattern.rows,
           [&](int64_t row) {
             const int64_t whole = pattern.cols / kWordCols * kWordCols;
             int64_t kept = __builtin_popcountll(word_at(pattern, row, whole));

#pragma GCC unroll 4
             for (int64_t col = 0; col < whole; col += kWordCols) {
               kept += __builtin_popcountll(whole_word_at(pattern, row, col));
             }
             row_offsets[row + 1] = kept;
           });
  row_offsets[0] = 0;
  for (int64_t row = 0; row < pattern.rows; ++row) row_offsets[row + 1] += row_offsets[row];
}

void sparse_expand(const Context& context, const Pattern& pattern, const VectorView& values,
                   const MutableMatrixView& dense) {
  visit_bits(values.dtype, [&]<class Bits>(Bits) {
    parallel(context_for(context, dense.rows * dense.cols), dense.rows, [&](int64_t row) {
      const Bits* from = static_cast<const Bits*>(values.data);
      Bits* to = &at<Bits>(dense, row, 0);
      const int64_t stride = dense.col_stride;
      if (stride == 1) {
        if (spread_row(pattern, row, from, to)) return;
        __builtin_memset(to, 0, dense.cols * sizeof(Bits));
      } else {
        for (int64_t col = 0; col < dense.cols; ++col) to[col * stride] = 0;
      }
      for_each_entry(pattern, row, [=](int64_t col, int64_t i) { to[col * stride] = from[i]; });
    });
  });
}

void sparse_gather(const Context& context, const Pattern& pattern, const MatrixView& dense,
                   const MutableVectorView& values) {
  if (pattern.format == Format::kTwoFour || pattern.slots != pattern.kept) {
    __builtin_memset(values.data, 0, values.size * size_of(values.dtype));
  }
  visit_bits(values.dtype, [&]<class Bits>(Bits) {
    parallel(context_for(context, values.size), dense.rows, [&](int64_t row) {
      const Bits* from = &at<Bits>(dense, row, 0);
      Bits* to = static_cast<Bits*>(values.data);
      const int64_t stride = dense.col_stride;
      if (stride == 1 && squeeze_row(pattern, row, from, to)) return;
      for_each_entry(pattern, row, [=](int64_t col, int64_t i) { to[i] = from[col * stride]; });
    });
  });
}

}  // namespace thinly::cpu::THINLY_ISA
