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

/// Adds one panel's part to `sums`, those of entries [begin, end). The first is in `row`.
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
    add_folded(partial, batch_end - batch, sums + (batch - begin));
  }
}

template <class W, int kVectors>
void sample(const Context& context, const SampledCall& call, const Room& room) {
  using L = Line<W, kVectors>;
  const Pattern& pattern = call.pattern;
  const auto pack = [&](const MatrixView& operand, std::byte* panels) {
    Panels<W, kVectors>::pack(context, operand, operand.cols, panels);
  };
  const auto add = [&](Part part, W* sums, const void* lhs, const void* rhs, int64_t tokens) {
    parallel_ranges(
        context, ceil_div(part.end - part.begin, kBatch), [&](int64_t low, int64_t high) {
          const int64_t begin = part.begin + low * kBatch;
          const int64_t end = smaller(part.begin + high * kBatch, part.end);
          const int64_t row = row_of(pattern, begin);
          for (int64_t panel = 0; panel * L::kTokens < tokens; ++panel) {
            add_panel(pattern, row, begin, end, static_cast<const L*>(lhs) + panel * pattern.rows,
                      static_cast<const L*>(rhs) + panel * pattern.cols, sums + low * kBatch);
          }
        });
  };
  sample_rounds<W>(context, call, room, pack, add);
}

}  // namespace

void csr_sampled(const Context& any_context, const SampledCall& call) {
  const Context context = context_for(any_context, call.pattern, call.lhs.cols);
  const Room room = room_of(call);
  visit_line(call.lhs.dtype, room.rounds, [&]<class W, int kVectors>(const Line<W, kVectors>&) {
    sample<W, kVectors>(context, call, room);
  });
}

}  // namespace thinly::cpu::THINLY_ISA
