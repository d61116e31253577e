// The sampled product on CSR indices. Both operands are panels. A row's line stays in registers,
// and an entry is a line of multiply-adds that leaves one vector of partial sums. A vector's worth
// of those is then folded together, which costs far less than adding up the lanes of each.
// Threads divide the entries, and every entry adds its panels in order.
#include "cpu/kernels/operands.h"
#include "cpu/kernels/sparse.h"

namespace thinly::cpu::THINLY_ISA {
namespace {

using sparse::Pattern;
using sparse::SampledCall;

constexpr int kBatch = 64;

/// The row that holds `entry`.
int64_t row_of(const Pattern& pattern, int64_t entry) {
  int64_t low = 0;
  for (int64_t high = pattern.rows; low < high;) {
    const int64_t middle = (low + high) / 2;
    pattern.row_offsets[middle + 1] <= entry ? low = middle + 1 : high = middle;
  }
  return low;
}

/// Adds the lanes of each of `count` vectors to its sum.
template <class W>
THINLY_INLINE void add_folded(const Vector<W>* partial, int64_t count, W* sums) {
  for (int64_t i = 0; i < count; i += kLanes<W>) {
    const Vector<W> totals = lane_sums<W>(partial + i);
    if (i + kLanes<W> <= count) {
      store_rounded(sums + i, load_widened(sums + i) + totals);
    } else {
      for (int lane = 0; i + lane < count; ++lane) sums[i + lane] += totals[lane];
    }
  }
}

/// Adds one panel's part to the sums of entries [begin, end), the first of which is in `row`.
template <class W, int kVectors>
void add_panel(const Pattern& pattern, int64_t row, int64_t begin, int64_t end,
               const Line<W, kVectors>* lhs, const Line<W, kVectors>* rhs, W* sums) {
  const int64_t* offsets = pattern.row_offsets;
  const int32_t* columns = pattern.column_indices;
  Vector<W> partial[kBatch] = {};
  for (int64_t batch = begin; batch < end; batch += kBatch) {
    const int64_t batch_end = smaller(batch + kBatch, end);
    for (int64_t i = batch; i < batch_end;) {
      while (offsets[row + 1] <= i) ++row;
      const Line<W, kVectors> left = lhs[row];
      for (const int64_t stop = smaller(offsets[row + 1], batch_end); i < stop; ++i) {
        const Line<W, kVectors>& right = rhs[columns[i]];
        Vector<W> sum = left.vectors[0] * right.vectors[0];
        THINLY_UNROLL
        for (int v = 1; v < kVectors; ++v) sum += left.vectors[v] * right.vectors[v];
        partial[i - batch] = sum;
      }
    }
    add_folded(partial, batch_end - batch, sums + batch);
  }
}

template <class W, int kVectors>
void sample(const Context& context, const SampledCall& call, const Rounds& rounds) {
  using P = Panels<W, kVectors>;
  const Pattern& pattern = call.pattern;
  W* sums = WideValues<W>::start(context, call);
  std::byte* room = room_for_operands(call);
  for (int64_t token = 0; token < call.lhs.cols; token += rounds.tokens) {
    const MatrixView left = rows_of(call.lhs.t(), token, rounds.tokens);
    const auto* lhs = P::pack(context, left, pattern.rows, room);
    const auto* rhs = P::pack(context, rows_of(call.rhs.t(), token, rounds.tokens), pattern.cols,
                              room + rounds.bytes(pattern.rows));
    parallel_ranges(context, ceil_div(pattern.kept, kBatch), [&](int64_t begin, int64_t end) {
      const int64_t row = row_of(pattern, begin * kBatch);
      for (int64_t panel = 0; panel * Line<W, kVectors>::kTokens < left.rows; ++panel) {
        add_panel(pattern, row, begin * kBatch, smaller(end * kBatch, pattern.kept),
                  lhs + panel * pattern.rows, rhs + panel * pattern.cols, sums);
      }
    });
  }
  WideValues<W>::finish(context, call, sums);
}

}  // namespace

void csr_sampled(const Context& any_context, const SampledCall& call) {
  const Context context = context_for(any_context, call.pattern, call.lhs.cols);
  const Rounds rounds = rounds_of(call.lhs.dtype, call.lhs.cols, call.lhs.rows + call.rhs.rows);
  visit_line(call.lhs.dtype, rounds, [&]<class W, int kVectors>(const Line<W, kVectors>&) {
    sample<W, kVectors>(context, call, rounds);
  });
}

}  // namespace thinly::cpu::THINLY_ISA
