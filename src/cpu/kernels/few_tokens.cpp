// Sparse times dense for a few tokens, on a bitmask. The time goes into reading the weights, so
// they are read in place, spread into a dense vector in registers, and multiplied with each token.
#include "cpu/kernels/lanes.h"
#include "cpu/kernels/operands.h"
#include "cpu/kernels/sparse.h"

namespace thinly::cpu::THINLY_ISA {
namespace {

using sparse::Format;
using sparse::kWordCols;
using sparse::LinearCall;

/// As `spread`, for 2:4 slots. `first` and `second` are the bits of the entries in each slot.
template <class W, int... kLane>
THINLY_INLINE Vector<W> spread_slots(Vector<W> slots, uint64_t first, uint64_t second,
                                     std::integer_sequence<int, kLane...> /*lanes*/) {
  return keep_lanes<W>(__builtin_shufflevector(slots, slots, (kLane / 4 * 2)...), first) +
         keep_lanes<W>(__builtin_shufflevector(slots, slots, (kLane / 4 * 2 + 1)...), second);
}

/// Multiplies one row with kTokens tokens from `token`. x has `stride` between its tokens.
template <class T, Format kFormat, int kTokens>
void multiply_row(const LinearCall& call, int64_t row, const Wide<T>* x, int64_t stride,
                  int64_t token) {
  using W = Wide<T>;
  constexpr int kSide = kLanes<W>;
  constexpr int kChains = kTokens == 1 ? 4 : 2;
  // A word's loads reach this far from its first value.
  constexpr int kReach = kWordCols + kSide;
  constexpr int kAhead = 2048 / sizeof(T);
  const sparse::Pattern pattern = call.pattern;
  const T* values = static_cast<const T*>(call.values.data);
  int64_t slot = kFormat == Format::kBitmask ? pattern.row_offsets[row]
                                             : row * sparse::two_four_row_slots(pattern.cols);
  Vector<W> sums[kTokens][kChains] = {};
  T padded[kReach];
  for (int64_t col = 0; col < pattern.cols; col += kWordCols) {
    const uint64_t word = word_at(pattern, row, col);
    const uint64_t second = sparse::in_second_slot(word);
    const T* from = values + slot;
    __builtin_prefetch(from + kAhead);
    if (slot + kReach > pattern.slots) [[unlikely]] {
      for (int i = 0; i < kReach; ++i) padded[i] = slot + i < pattern.slots ? from[i] : T{};
      from = padded;
    }
    THINLY_UNROLL
    for (int bit = 0; bit < kWordCols; bit += kSide) {
      Vector<W> weights;
      if constexpr (kFormat == Format::kBitmask) {
        const int before = __builtin_popcountll(word & ((uint64_t{1} << bit) - 1));
        weights = spread<W>(load_widened(from + before), word >> bit);
      } else {
        weights = spread_slots<W>(load_widened(from + bit / 4 * 2), (word & ~second) >> bit,
                                  second >> bit, std::make_integer_sequence<int, kSide>{});
      }
      THINLY_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        sums[t][bit / kSide % kChains] +=
            weights * load_widened(x + (token + t) * stride + col + bit);
      }
    }
    slot += kFormat == Format::kBitmask ? __builtin_popcountll(word) : kWordCols / 2;
  }
  THINLY_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    Vector<W> sum = sums[t][0];
    THINLY_UNROLL
    for (int c = 1; c < kChains; ++c) sum += sums[t][c];
    W total = call.bias.data == nullptr ? W{0} : read<W>(call.bias, row);
    for (int lane = 0; lane < kSide; ++lane) total += sum[lane];
    at<T>(call.y, token + t, row) = convert<T>(total);
  }
}

template <class T, Format kFormat>
void multiply(const Context& context, const LinearCall& call) {
  const int64_t tokens = call.x.rows;
  const int64_t stride = round_up(call.x.cols, kWordCols);
  auto* x = reinterpret_cast<Wide<T>*>(call.workspace.data());
  for (int64_t token = 0; token < tokens; ++token) {
    for (int64_t col = 0; col < stride; ++col) {
      x[token * stride + col] = col < call.x.cols ? widen(at<T>(call.x, token, col)) : 0;
    }
  }
  parallel(context, call.pattern.rows, [&](int64_t row) {
    int64_t token = 0;
    for (; token + 4 <= tokens; token += 4)
      multiply_row<T, kFormat, 4>(call, row, x, stride, token);
    if (tokens - token >= 2) multiply_row<T, kFormat, 2>(call, row, x, stride, token);
    if (tokens % 2 != 0) multiply_row<T, kFormat, 1>(call, row, x, stride, tokens - 1);
  });
}

}  // namespace

void few_tokens_linear(const Context& any_context, const LinearCall& call) {
  const Context context = context_for(any_context, call.pattern.rows * call.pattern.cols / 4);
  visit(call.x.dtype, [&]<class T>(T) {
    if (call.pattern.format == Format::kTwoFour)
      return multiply<T, Format::kTwoFour>(context, call);
    // `plan` gives a bitmask to this kernel only where `spread` is a shuffle.
    if constexpr (sizeof(T) < 8 && kCanSpread) multiply<T, Format::kBitmask>(context, call);
  });
}

}  // namespace thinly::cpu::THINLY_ISA
