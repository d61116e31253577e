// The 2:4 product. A task is one panel of tokens by one slab of 64 weight rows. Its sums and one
// step's 64 lines of x stay in L1, and the order of each sum does not depend on the threads.
#include "cpu/kernels/panel.h"
#include "cpu/kernels/two_four.h"
#include "formats/two_four_layout.h"

namespace thinly::cpu::THINLY_ISA {
namespace {

using namespace two_four;

/// Adds one record's product to `sums`. Rows r and r + 8 go together: they share metadata words,
/// and their eight independent sums hide the latency of the multiply-adds.
template <class W>
void add_record(const W* values, const uint8_t* metadata, const Line<W>* x, Line<W>* sums) {
  constexpr int kWordCols = 16;
  for (int pair = 0; pair < kRecordSide / 2; ++pair) {
    const int row = pair / 8 * 16 + pair % 8;
    Line<W> upper = sums[row];
    Line<W> lower = sums[row + 8];
    for (int col = 0; col < kRecordSide; col += kWordCols) {
      uint32_t positions = 0;
      __builtin_memcpy(&positions, metadata + metadata_index(row, col), sizeof(positions));
      const W* upper_values = values + value_index(row, col);
      const W* lower_values = values + value_index(row + 8, col);
      THINLY_UNROLL
      for (int slot = 0; slot < kWordCols / 2; ++slot) {
        const Line<W>* group = x + col + int64_t{slot / 2} * 4;
        const Line<W>& upper_x = group[positions >> (2 * slot) & 3U];
        const Line<W>& lower_x = group[positions >> (2 * slot + 16) & 3U];
        THINLY_UNROLL
        for (int v = 0; v < kLineVectors; ++v) {
          upper.vectors[v] += upper_x.vectors[v] * upper_values[slot];
          lower.vectors[v] += lower_x.vectors[v] * lower_values[slot];
        }
      }
    }
    sums[row] = upper;
    sums[row + 8] = lower;
  }
}

template <class T>
void multiply_slab(const LinearCall& call, const Line<Wide<T>>* panel, int64_t token,
                   int64_t slab) {
  using W = Wide<T>;
  const Layout layout = Layout::of(call.w.rows, call.w.cols);
  Line<W> sums[kRecordSide];
  start_lines(call.bias, slab * kRecordSide, kRecordSide, sums);
  for (int64_t step = 0; step < layout.steps; ++step) {
    const int64_t record = layout.record(slab, step);
    const T* values = static_cast<const T*>(call.w.values) + record * kRecordValues;
    const auto* metadata =
        static_cast<const uint8_t*>(call.w.metadata) + record * kRecordMetadataBytes;
    if constexpr (std::is_same_v<T, W>) {
      add_record(values, metadata, panel + step * kRecordSide, sums);
    } else {
      W widened[kRecordValues];
      for (int i = 0; i < kRecordValues; ++i) widened[i] = widen(values[i]);
      add_record(widened, metadata, panel + step * kRecordSide, sums);
    }
  }
  store_lines<T>(sums, kRecordSide, call.y, token, slab * kRecordSide);
}

}  // namespace

void two_four_linear(const Context& context, const LinearCall& call) {
  const Layout layout = Layout::of(call.w.rows, call.w.cols);
  const int64_t features = layout.steps * kRecordSide;
  visit(call.w.dtype, [&]<class T>(T) {
    constexpr int kTokens = Line<Wide<T>>::kTokens;
    const auto* panels = pack_panels<T>(context, call.x, features, call.workspace);
    parallel(context, ceil_div(call.x.rows, kTokens) * layout.slabs, [&](int64_t task) {
      const int64_t panel = task / layout.slabs;
      multiply_slab<T>(call, panels + panel * features, panel * kTokens, task % layout.slabs);
    });
  });
}

}  // namespace thinly::cpu::THINLY_ISA
