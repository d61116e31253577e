// The operands of products on fixed patterns. These parts deal with the dtype, so that the kernels
// are compiled only for the two types W in which sums are kept.
#pragma once

#include "core/sparse_kernels.h"
#include "cpu/kernels/panel.h"
#include "cpu/sparse_plan.h"

namespace thinly::cpu::THINLY_ISA {

THINLY_INLINE Rounds rounds_of(DType dtype, int64_t tokens, int64_t features) {
  return Rounds::of(Backend::THINLY_ISA_BACKEND, dtype, tokens, features);
}

/// Up to `count` of a matrix's rows, from `first`.
template <class View>
THINLY_INLINE View rows_of(View view, int64_t first, int64_t count) {
  using Byte = std::conditional_t<std::is_same_v<View, MatrixView>, const char, char>;
  view.data = static_cast<Byte*>(view.data) + first * view.row_stride * size_of(view.dtype);
  view.rows = smaller(view.rows - first, count);
  return view;
}

/// Calls `visitor(W{})` with the type in which sums of `dtype` are kept.
template <class Visitor>
void visit_wide(DType dtype, const Visitor& visitor) {
  dtype == DType::kFloat64 ? visitor(double{}) : visitor(float{});
}

/// `visit`, for the dtypes whose sums are kept in W.
template <class W, class Visitor>
void visit_narrow(DType dtype, const Visitor& visitor) {
  visit(dtype, [&]<class T>(T) {
    if constexpr (std::is_same_v<Wide<T>, W>) visitor(T{});
  });
}

/// Calls `visitor(Line<W, kVectors>{})` with the lines that the rounds use.
template <class Visitor>
void visit_line(DType dtype, const Rounds& rounds, const Visitor& visitor) {
  visit_wide(dtype, [&]<class W>(W) {
    rounds.line_vectors == 1 ? visitor(Line<W, 1>{}) : visitor(Line<W>{});
  });
}

template <class W, int kVectors>
struct Panels {
  /// As `pack_panels`.
  static const Line<W, kVectors>* pack(const Context& context, const MatrixView& x,
                                       int64_t features, std::byte* room);
  /// As `store_lines`.
  static void store(const Line<W, kVectors>* lines, int64_t count, const MutableMatrixView& y,
                    int64_t token, int64_t feature);
};

/// Values as `wide_values_bytes` describes them: in place, or at the start of the workspace.
template <class W>
struct WideValues {
  static const W* read(const Context& context, const sparse::LinearCall& call);

  /// Zeros, to which a sampled product adds.
  static W* start(const Context& context, const sparse::SampledCall& call);
  static void finish(const Context& context, const sparse::SampledCall& call, const W* sums);
};

/// The part of a call's workspace that follows its wide values.
template <class Call>
THINLY_INLINE std::byte* room_for_operands(const Call& call) {
  return call.workspace.data() +
         wide_values_bytes(call.pattern, call.values.dtype, call.pattern.sources != nullptr);
}

/// Divides a pattern's rows into shares of equal work: entries, plus `row_cost` for each row.
struct Shares {
  static constexpr int64_t kCount = 240;

  const int64_t* offsets;
  int64_t rows;
  int64_t row_cost;
  int64_t alignment;

  /// The first row of a share. That of share kCount is `rows`.
  int64_t start(int64_t share) const {
    if (share == kCount) return rows;
    const int64_t goal = (offsets[rows] + rows * row_cost) * share / kCount;
    int64_t low = 0;
    for (int64_t high = rows; low < high;) {
      const int64_t middle = (low + high) / 2;
      offsets[middle] + middle* row_cost < goal ? low = middle + 1 : high = middle;
    }
    return smaller((low + alignment / 2) / alignment * alignment, rows);
  }
};

/// Runs `task(panel, first_row, last_row)` so that threads get equal work, and whole panels as far
/// as that allows.
template <class Task>
void over_panels(const Context& context, int64_t panels, const Shares& shares, const Task& task) {
  parallel_ranges(context, panels * Shares::kCount, [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin / Shares::kCount; panel * Shares::kCount < end; ++panel) {
      const int64_t base = panel * Shares::kCount;
      task(panel, shares.start(begin > base ? begin - base : 0),
           shares.start(smaller(end - base, Shares::kCount)));
    }
  });
}

/// Packs each round of x, and calls `multiply(panel's lines, y, token, first_row, last_row)`.
template <class W, int kVectors, class Multiply>
void multiply_rounds(const Context& context, const sparse::LinearCall& call, const Rounds& rounds,
                     std::byte* room, const Shares& shares, const Multiply& multiply) {
  constexpr int kTokens = Line<W, kVectors>::kTokens;
  for (int64_t token = 0; token < call.x.rows; token += rounds.tokens) {
    const MutableMatrixView y = rows_of(call.y, token, rounds.tokens);
    const auto* lines = Panels<W, kVectors>::pack(context, rows_of(call.x, token, rounds.tokens),
                                                  call.x.cols, room);
    over_panels(context, ceil_div(y.rows, kTokens), shares,
                [&](int64_t panel, int64_t first, int64_t last) {
                  multiply(lines + panel * call.x.cols, y, panel * kTokens, first, last);
                });
  }
}

/// The context for a product: a rough count of its cycles decides whether threads pay.
THINLY_INLINE Context context_for(const Context& context, const sparse::Pattern& pattern,
                                  int64_t tokens) {
  return context_for(context, (pattern.slots + 4 * (pattern.rows + pattern.cols)) *
                                  smaller(tokens / 16 + 1, 1024));
}

}  // namespace thinly::cpu::THINLY_ISA
