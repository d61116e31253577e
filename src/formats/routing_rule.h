// The passes around a grouped product, eight columns at a time, shared by every back end.
//
// A back end gives an `Io`, whose `load` and `store` move a `Numbers` at a row and a column. Past
// the end of a row they read zeros and write nothing.
#pragma once

#include "formats/activation.h"
#include "formats/groups.h"
#include "formats/number.h"
#include "thinly/routing.h"

namespace thinly::routing {

struct SortCall {
  const void* choices;
  bool wide;  ///< They have 64 bits.
  Routes routes;
  Workspace workspace;

  /// A pair's expert, or one past the last if it is unrouted.
  THINLY_INLINE int bucket_of(int64_t pair) const {
    const int64_t choice = wide ? static_cast<const int64_t*>(choices)[pair]
                                : static_cast<const int32_t*>(choices)[pair];
    return static_cast<int>(choice >= 0 && choice < routes.experts ? choice : routes.experts);
  }

  THINLY_INLINE void place(int pair, int bucket, int row) const {
    routes.pairs[row] = bucket < routes.experts ? pair : -1;
    routes.places[pair] = bucket < routes.experts ? row : -1;
  }
};

/// A GPU sorts in at most so many blocks, and its workspace has the counts of each.
inline constexpr int kMostSortBlocks = 32;

enum class Pass : int { kDispatch, kCombine, kGate, kGateGradient, kWeightsGradient, kClear };

struct PassCall {
  Pass pass;
  Routes routes = {};
  Gate gate = {};
  VectorView weights = {};
  MutableVectorView of_weights = {};
  sparse::Groups groups = {};

  /// A gate's are its two halves and the gradient of its result. A clamped one has no halves, so
  /// the first is the whole and the second the same.
  MatrixView from[3] = {};
  MutableMatrixView to[2] = {};

  // What the pass runs over.
  DType dtype = DType::kFloat32;
  int64_t rows = 0;
  int64_t cols = 0;
  bool in_vectors = true;  ///< Every matrix is row-major, with whole runs in each row.
};

inline constexpr int kRun = 8;

template <class W>
struct Numbers {
  W at[kRun];
};

/// Moves element by element, in any layout.
template <class T>
struct ElementIo {
  using W = Wide<T>;

  THINLY_INLINE static Numbers<W> load(const MatrixView& matrix, int row, int col) {
    Numbers<W> run;
    THINLY_UNROLL
    for (int i = 0; i < kRun; ++i) {
      run.at[i] = col + i < matrix.cols ? widen(at<T>(matrix, row, col + i)) : 0;
    }
    return run;
  }

  THINLY_INLINE static void store(const MutableMatrixView& matrix, int row, int col,
                                  const Numbers<W>& run) {
    THINLY_UNROLL
    for (int i = 0; i < kRun; ++i) {
      if (col + i < matrix.cols) at<T>(matrix, row, col + i) = convert<T>(run.at[i]);
    }
  }
};

THINLY_INLINE bool is_routed(const Routes& routes, int index) {
  return index >= 0 && index < routes.tokens * routes.slots;
}

template <class W>
THINLY_INLINE W weight_of(const PassCall& call, int pair) {
  return call.weights.data == nullptr ? 1 : read<W>(call.weights, pair);
}

template <class Io, class W = typename Io::W>
THINLY_INLINE void dispatch_run(const PassCall& call, int row, int col) {
  const int pair = call.routes.pairs[row];
  Numbers<W> run = {};
  if (is_routed(call.routes, pair)) {
    run = Io::load(call.from[0], pair / static_cast<int>(call.routes.slots), col);
    const W weight = weight_of<W>(call, pair);
    THINLY_UNROLL
    for (int i = 0; i < kRun; ++i) run.at[i] *= weight;
  }
  Io::store(call.to[0], row, col, run);
}

template <class Io, class W = typename Io::W>
THINLY_INLINE void combine_run(const PassCall& call, int token, int col) {
  // So many rows are loaded before any is used. An unrouted slot loads row 0, and drops it.
  constexpr int kBatch = 4;
  const int slots = static_cast<int>(call.routes.slots);
  Numbers<W> sums = {};
  for (int first = 0; first < slots; first += kBatch) {
    Numbers<W> runs[kBatch];
    bool routed[kBatch];
    THINLY_UNROLL
    for (int k = 0; k < kBatch; ++k) {
      const int row = first + k < slots ? call.routes.places[token * slots + first + k] : -1;
      routed[k] = is_routed(call.routes, row);
      runs[k] = Io::load(call.from[0], routed[k] ? row : 0, col);
    }
    THINLY_UNROLL
    for (int k = 0; k < kBatch; ++k) {
      if (!routed[k]) continue;
      const W weight = weight_of<W>(call, token * slots + first + k);
      THINLY_UNROLL
      for (int i = 0; i < kRun; ++i) sums.at[i] += weight * runs[k].at[i];
    }
  }
  Io::store(call.to[0], token, col, sums);
}

/// The part of a weight's gradient from every `step` runs, starting with run `first`.
template <class Io, class W = typename Io::W>
THINLY_INLINE W weight_gradient_part(const PassCall& call, int pair, int first, int step) {
  const int row = call.routes.places[pair];
  if (!is_routed(call.routes, row)) return 0;
  W sum = 0;
  for (int col = first * kRun; col < call.cols; col += step * kRun) {
    const Numbers<W> run = Io::load(call.from[0], row, col);
    const Numbers<W> grad = Io::load(call.from[1], pair / static_cast<int>(call.routes.slots), col);
    W part = 0;
    THINLY_UNROLL
    for (int i = 0; i < kRun; ++i) part += run.at[i] * grad.at[i];
    sum += part;
  }
  return sum;
}

/// gpt-oss's gate on one pair of numbers: the two factors of its result, with their slopes.
template <class W>
struct ClampedGate {
  fused::Activated<W> gate;
  fused::Activated<W> up;

  THINLY_INLINE static ClampedGate of(W gate, W up, W alpha, W limit) {
    const W g = gate > limit ? limit : gate;
    const W sigmoid = reciprocal(1 + two_to_the(g * (alpha * W(-fused::kLog2E))));
    const W slope = sigmoid + g * sigmoid * (1 - sigmoid) * alpha;
    const W u = up > limit ? limit : up < -limit ? -limit : up;
    return {{g * sigmoid, gate > limit ? 0 : slope}, {u + 1, magnitude(up) > limit ? W{0} : W{1}}};
  }
};

/// The gate's result at `col`, or the gradients of what it is made from.
template <class Io, bool kBackward, class W = typename Io::W>
THINLY_INLINE void gate_run(const PassCall& call, int row, int col) {
  const bool clamped = call.gate.clamped;
  const int cols[2] = {clamped ? 2 * col : col, clamped ? 2 * col + kRun : col};
  const Numbers<W> in[2] = {Io::load(call.from[0], row, cols[0]),
                            Io::load(call.from[1], row, cols[1])};
  Numbers<W> grad = {};
  if constexpr (kBackward) grad = Io::load(call.from[2], row, col);
  Numbers<W> out[2] = {};
  if (clamped) {
    const auto alpha = static_cast<W>(call.gate.alpha);
    const auto limit = static_cast<W>(call.gate.limit);
    THINLY_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const int half = 2 * i / kRun;
      const int j = 2 * i % kRun;
      const auto [gate, up] = ClampedGate<W>::of(in[half].at[j], in[half].at[j + 1], alpha, limit);
      if constexpr (kBackward) {
        out[half].at[j] = grad.at[i] * up.value * gate.slope;
        out[half].at[j + 1] = grad.at[i] * gate.value * up.slope;
      } else {
        out[0].at[i] = gate.value * up.value;
      }
    }
  } else {
    fused::visit_activation(call.gate.activation, [&](auto activation) {
      THINLY_UNROLL
      for (int i = 0; i < kRun; ++i) {
        const auto [value, slope] = fused::activate<decltype(activation)::value>(in[0].at[i]);
        out[0].at[i] = in[1].at[i] * (kBackward ? grad.at[i] * slope : value);
        out[1].at[i] = grad.at[i] * value;
      }
    });
  }
  Io::store(call.to[0], row, kBackward ? cols[0] : col, out[0]);
  if constexpr (kBackward) Io::store(call.to[1], row, cols[1], out[1]);
}

template <class Io, Pass kPass>
THINLY_INLINE void pass_run(const PassCall& call, int row, int col) {
  if constexpr (kPass == Pass::kDispatch) {
    dispatch_run<Io>(call, row, col);
  } else if constexpr (kPass == Pass::kCombine) {
    combine_run<Io>(call, row, col);
  } else if constexpr (kPass == Pass::kClear) {
    Io::store(call.to[0], row, col, {});
  } else {
    gate_run<Io, kPass == Pass::kGateGradient>(call, row, col);
  }
}

/// The first row that kClear writes.
THINLY_INLINE int first_ungrouped(const PassCall& call) {
  return sparse::GroupTokens::end_of(call.groups.ends, static_cast<int>(call.groups.count) - 1,
                                     static_cast<int>(call.rows));
}

/// Calls `visitor` with the pass as a `std::integral_constant`.
template <int kTried = 0, class Visitor>
void visit_pass(Pass pass, const Visitor& visitor) {
  constexpr auto kPass = static_cast<Pass>(kTried);
  if constexpr (kPass < Pass::kClear) {
    if (pass != kPass) return visit_pass<kTried + 1>(pass, visitor);
  }
  visitor(std::integral_constant<Pass, kPass>{});
}

}  // namespace thinly::routing
