// Sparse times dense on CSR indices. A slab of rows keeps its sums as lines, and an entry is one
// broadcast and a line of multiply-adds from memory. The order of each sum does not depend on the
// threads.
#include "cpu/kernels/csr_steps.h"
#include "cpu/kernels/sparse.h"

namespace thinly::cpu::THINLY_ISA {
namespace {

using sparse::LinearCall;
using sparse::Pattern;

/// One row's sums, in registers. Several chains of them hide the latency of the multiply-adds.
template <class W, int kVectors>
struct RowSums {
  using L = Line<W, kVectors>;
  static constexpr int kChains = smaller(8 / kVectors, 4);
  static constexpr int kGroup = larger(kChains, 2);

  THINLY_INLINE RowSums(const Entries<const W>& all, const L* lines, L& sums)
      : entries(all), x(lines), stored(sums) {
    THINLY_UNROLL
    for (int v = 0; v < kVectors; ++v) chains[0][v] = sums.vectors[v];
  }

  THINLY_INLINE void add(int chain, int64_t i) {
    const L& line = line_at(x, entries.columns[i]);
    THINLY_UNROLL
    for (int v = 0; v < kVectors; ++v) chains[chain][v] += line.vectors[v] * entries.numbers[i];
  }

  THINLY_INLINE void take(int64_t i) {
    THINLY_UNROLL
    for (int k = 0; k < kGroup; ++k) add(k % kChains, i + k);
  }

  THINLY_INLINE void take_last(int64_t i, int64_t count) {
    for (int64_t k = 0; k < smaller(count, kGroup - 1); ++k) add(0, i + k);
  }

  THINLY_INLINE void close() {
    THINLY_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      THINLY_UNROLL
      for (int c = 1; c < kChains; ++c) chains[0][v] += chains[c][v];
      stored.vectors[v] = chains[0][v];
    }
  }

  Entries<const W> entries;
  const L* x;
  L& stored;
  Vector<W> chains[kChains][kVectors] = {};
};

/// Multiplies the rows of `shares`, whose values make one part.
template <class W, int kVectors>
void multiply(const Context& context, const LinearCall& call, const Room& room,
              const Shares& shares) {
  using L = Line<W, kVectors>;
  const Pattern& pattern = call.pattern;
  const Part part = {pattern.row_offsets[shares.top], pattern.row_offsets[shares.bottom]};
  const Entries<const W> entries = {part.begin, pattern.column_indices + part.begin,
                                    WideValues<W>::read(context, call, part)};
  const int64_t step = step_cols(pattern, sizeof(L));
  multiply_rounds<W, kVectors>(
      context, call, room, shares,
      [&](const L* x, const MutableMatrixView& y, int64_t token, int64_t first, int64_t last) {
        L sums[kSlabRows];
        const int64_t slab_rows = step < pattern.cols ? kSlabRows : 32;
        for (int64_t top = first; top < last; top += slab_rows) {
          const int64_t rows = smaller(last - top, slab_rows);
          start_lines(call.bias, top, rows, sums);
          walk_slab(pattern.row_offsets + top, rows, pattern.cols, step, entries,
                    [&, entries, x](int64_t row) { return RowSums(entries, x, sums[row]); });
          Panels<W, kVectors>::store(sums, rows, y, token, top);
        }
      });
}

/// One token is its own panel, so x and the values are read in place.
template <class T>
void multiply_token(const Context& context, const LinearCall& call) {
  using W = Wide<T>;
  constexpr int kChains = 2;
  constexpr int kAhead = 512;
  constexpr int kPart = kPartLanes<W>;
  const Pattern& pattern = call.pattern;
  const T* values = static_cast<const T*>(call.values.data);
  W* x = reinterpret_cast<W*>(call.workspace.data());
  for (int64_t col = 0; col < pattern.cols; ++col) x[col] = widen(at<T>(call.x, 0, col));
  const Shares shares = {pattern.row_offsets, 0, pattern.rows, 4, 1};
  over_panels(context, 1, shares, [&](int64_t /*panel*/, int64_t first, int64_t last) {
    const int32_t* columns = pattern.column_indices;
    for (int64_t row = first; row < last; ++row) {
      Vector<W, 16> sums[kChains] = {};
      int64_t i = pattern.row_offsets[row];
      const int64_t end = pattern.row_offsets[row + 1];
      for (; i + kChains * kPart <= end; i += kChains * kPart) {
        __builtin_prefetch(values + i + kAhead);
        __builtin_prefetch(columns + i + kAhead);
        THINLY_UNROLL
        for (int c = 0; c < kChains; ++c) {
          Vector<W, 16> weights = {};
          Vector<W, 16> inputs = {};
          THINLY_UNROLL
          for (int k = 0; k < kPart; ++k) {
            weights[k] = widen(values[i + c * kPart + k]);
            inputs[k] = x[columns[i + c * kPart + k]];
          }
          sums[c] += weights * inputs;
        }
      }
      W sum = call.bias.data == nullptr ? W{0} : read<W>(call.bias, row);
      for (; i < end; ++i) sum += widen(values[i]) * x[columns[i]];
      for (int k = 0; k < kPart; ++k) sum += sums[0][k] + sums[1][k];
      at<T>(call.y, 0, row) = convert<T>(sum);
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
  visit_line<kLongLineVectors>(
      call.x.dtype, room.rounds, [&]<class W, int kVectors>(const Line<W, kVectors>&) {
        for (int64_t top = 0, bottom = 0; top < pattern.rows; top = bottom) {
          bottom = row_of(pattern, pattern.row_offsets[top] + room.part);
          multiply<W, kVectors>(context, call, room,
                                {pattern.row_offsets, top, bottom, 4, kLanes<W>});
        }
      });
}

}  // namespace thinly::cpu::THINLY_ISA
