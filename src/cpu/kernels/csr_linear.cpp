// Sparse times dense on CSR indices. A slab of rows keeps its sums as lines, and an entry is one
// broadcast and a line of multiply-adds from memory. So the speed is that of the cache that holds
// the panel's lines: the columns are taken in steps that fit L1 if rows are long enough to pay for
// that, and else in steps that fit L2. The order of each sum does not depend on the threads.
#include "cpu/kernels/operands.h"
#include "cpu/kernels/sparse.h"

namespace thinly::cpu::THINLY_ISA {
namespace {

using sparse::LinearCall;
using sparse::Pattern;

constexpr int kSlabRows = 256;
constexpr int kRowsAhead = 6;

template <class W, int kVectors>
THINLY_INLINE void add_entry(Line<W, kVectors>& sum, const Line<W, kVectors>& x, W value) {
  THINLY_UNROLL
  for (int v = 0; v < kVectors; ++v) sum.vectors[v] += x.vectors[v] * value;
}

/// A part of the pattern's entries, counted from its first.
template <class W>
struct Entries {
  int64_t first;
  const int32_t* columns;
  const W* values;
};

/// Adds whole rows. Several chains of sums hide the latency of the multiply-adds.
template <class W, int kVectors>
void add_rows(const int64_t* offsets, int64_t rows, const Entries<W>& entries,
              const Line<W, kVectors>* x, Line<W, kVectors>* sums) {
  const auto [first, columns, values] = entries;
  constexpr int kChains = kVectors == 1 ? 4 : 2;
  for (int64_t row = 0; row < rows; ++row) {
    Line<W, kVectors> chains[kChains] = {sums[row]};
    int64_t i = offsets[row] - first;
    const int64_t end = offsets[row + 1] - first;
    for (; i + kChains <= end; i += kChains) {
      THINLY_UNROLL
      for (int c = 0; c < kChains; ++c) add_entry(chains[c], x[columns[i + c]], values[i + c]);
    }
    for (; i < end; ++i) add_entry(chains[0], x[columns[i]], values[i]);
    THINLY_UNROLL
    for (int c = 1; c < kChains; ++c) add_entry(chains[0], chains[c], W{1});
    sums[row] = chains[0];
  }
}

/// Adds each row's entries from its cursor up to column `limit`.
template <class W, int kVectors>
void add_step(const int64_t* offsets, int64_t rows, const Entries<W>& entries,
              const Line<W, kVectors>* x, Line<W, kVectors>* sums, int64_t* cursors,
              int64_t limit) {
  const auto [first, columns, values] = entries;
  for (int64_t row = 0; row < rows; ++row) {
    // Each row is a stream of its own, and they are too many for the hardware to follow.
    const int64_t ahead = cursors[smaller(row + kRowsAhead, rows - 1)];
    for (const int64_t entry : {ahead, ahead + 16}) {
      __builtin_prefetch(columns + entry);
      __builtin_prefetch(values + entry);
    }
    Line<W, kVectors> even = sums[row];
    Line<W, kVectors> odd = {};
    int64_t i = cursors[row];
    for (const int64_t end = offsets[row + 1] - first; i < end && columns[i] < limit;) {
      add_entry(even, x[columns[i]], values[i]);
      if (++i == end || columns[i] >= limit) break;
      add_entry(odd, x[columns[i]], values[i]);
      ++i;
    }
    cursors[row] = i;
    add_entry(even, odd, W{1});
    sums[row] = even;
  }
}

/// Multiplies the rows of `shares`, whose values make one part.
template <class W, int kVectors>
void multiply(const Context& context, const LinearCall& call, const Room& room,
              const Shares& shares) {
  using L = Line<W, kVectors>;
  const Pattern& pattern = call.pattern;
  const Part part = {pattern.row_offsets[shares.top], pattern.row_offsets[shares.bottom]};
  const Entries<W> entries = {part.begin, pattern.column_indices + part.begin,
                              WideValues<W>::read(context, call, part)};
  const int64_t step = step_cols(pattern, sizeof(L));
  multiply_rounds<W, kVectors>(
      context, call, room, shares,
      [&](const L* x, const MutableMatrixView& y, int64_t token, int64_t first, int64_t last) {
        L sums[kSlabRows];
        int64_t cursors[kSlabRows];
        const int64_t slab_rows = step < pattern.cols ? kSlabRows : 32;
        for (int64_t top = first; top < last; top += slab_rows) {
          const int64_t rows = smaller(last - top, slab_rows);
          const int64_t* offsets = pattern.row_offsets + top;
          start_lines(call.bias, top, rows, sums);
          if (step >= pattern.cols) {
            add_rows(offsets, rows, entries, x, sums);
          } else {
            for (int64_t row = 0; row < rows; ++row) cursors[row] = offsets[row] - part.begin;
            for (int64_t col = 0; col < pattern.cols; col += step) {
              add_step(offsets, rows, entries, x, sums, cursors, col + step);
            }
          }
          Panels<W, kVectors>::store(sums, rows, y, token, top);
        }
      });
}

/// One token is its own panel, so x and the values are read in place.
template <class T>
void multiply_token(const Context& context, const LinearCall& call) {
  using W = Wide<T>;
  constexpr int kChains = 4;
  const Pattern& pattern = call.pattern;
  const T* values = static_cast<const T*>(call.values.data);
  W* x = reinterpret_cast<W*>(call.workspace.data());
  for (int64_t col = 0; col < pattern.cols; ++col) x[col] = widen(at<T>(call.x, 0, col));
  const Shares shares = {pattern.row_offsets, 0, pattern.rows, 4, 1};
  over_panels(context, 1, shares, [&](int64_t /*panel*/, int64_t first, int64_t last) {
    const int32_t* columns = pattern.column_indices;
    for (int64_t row = first; row < last; ++row) {
      W sums[kChains] = {call.bias.data == nullptr ? W{0} : read<W>(call.bias, row)};
      int64_t i = pattern.row_offsets[row];
      const int64_t end = pattern.row_offsets[row + 1];
      for (; i + kChains <= end; i += kChains) {
        for (int c = 0; c < kChains; ++c) sums[c] += widen(values[i + c]) * x[columns[i + c]];
      }
      for (; i < end; ++i) sums[0] += widen(values[i]) * x[columns[i]];
      at<T>(call.y, 0, row) = convert<T>((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
  });
}

}  // namespace

void csr_linear(const Context& any_context, const LinearCall& call) {
  const Context context = context_for(any_context, call.pattern, call.x.rows);
  if (call.x.rows == 1 && call.pattern.sources == nullptr) {
    return visit(call.x.dtype, [&]<class T>(T) { multiply_token<T>(context, call); });
  }
  const Pattern& pattern = call.pattern;
  const Room room = room_of(call);
  visit_line(call.x.dtype, room.rounds, [&]<class W, int kVectors>(const Line<W, kVectors>&) {
    for (int64_t top = 0, bottom = 0; top < pattern.rows; top = bottom) {
      bottom = row_of(pattern, pattern.row_offsets[top] + room.part);
      multiply<W, kVectors>(context, call, room, {pattern.row_offsets, top, bottom, 4, kLanes<W>});
    }
  });
}

}  // namespace thinly::cpu::THINLY_ISA
