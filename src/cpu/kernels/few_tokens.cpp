// Sparse times dense for a few tokens, on a bitmask. The time goes into reading the weights, so
// they are read in place, spread into a dense vector in registers, and multiplied with each token.
#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "cpu/kernels/operands.h"
#include "cpu/kernels/sparse.h"

namespace thinly::cpu::THINLY_ISA {
namespace {

using sparse::Format;
using sparse::kWordCols;
using sparse::LinearCall;

#if defined(__AVX2__) && !defined(__AVX512F__)
/// For each byte of a bitmask: in nibble i, how many of its bits below bit i are set.
struct Ranks {
  uint32_t of[256] = {};
  constexpr Ranks() {
    for (unsigned i = 0; i < 256 * 8; ++i) {
      of[i / 8] |= static_cast<uint32_t>(__builtin_popcount(i / 8 & ((1U << i % 8) - 1)))
                   << i % 8 * 4;
    }
  }
};
constexpr Ranks kRanks;
#endif

/// `vector` in the lanes whose bit is set, and zero in the others.
template <class W, int... kLane>
THINLY_INLINE Vector<W> keep_lanes(Vector<W> vector, uint64_t bits,
                                   std::integer_sequence<int, kLane...> /*lanes*/) {
#ifdef __AVX512F__
  if constexpr (sizeof(W) == 4) return _mm512_maskz_mov_ps(static_cast<__mmask16>(bits), vector);
#endif
  using Bits = BitsOf<W>;
  constexpr Vector<Bits> kLaneBits = {(Bits{1} << kLane)...};
  return (kLaneBits & static_cast<Bits>(bits)) == kLaneBits ? vector : Vector<W>{};
}

/// Moves the first lanes of `packed` to those whose bit is set, and clears the others.
template <class W>
THINLY_INLINE Vector<W> spread(Vector<W> packed, uint64_t bits);

#if defined(__AVX512F__)
template <>
THINLY_INLINE Vector<float> spread<float>(Vector<float> packed, uint64_t bits) {
  return _mm512_maskz_expand_ps(static_cast<__mmask16>(bits), packed);
}
#elif defined(__AVX2__)
template <>
THINLY_INLINE Vector<float> spread<float>(Vector<float> packed, uint64_t bits) {
  constexpr Vector<uint32_t> kShifts = {0, 4, 8, 12, 16, 20, 24, 28};
  const auto from = bit_cast<__m256i>(kRanks.of[bits & 0xFFU] >> kShifts);
  return keep_lanes<float>(_mm256_permutevar8x32_ps(packed, from), bits,
                           std::make_integer_sequence<int, kLanes<float>>{});
}
#endif

/// The same for 2:4 slots. `first` and `second` are the bits of the entries in each slot.
template <class W, int... kLane>
THINLY_INLINE Vector<W> spread_slots(Vector<W> slots, uint64_t first, uint64_t second,
                                     std::integer_sequence<int, kLane...> lanes) {
  return keep_lanes<W>(__builtin_shufflevector(slots, slots, (kLane / 4 * 2)...), first, lanes) +
         keep_lanes<W>(__builtin_shufflevector(slots, slots, (kLane / 4 * 2 + 1)...), second,
                       lanes);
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
    for (; token < tokens; ++token) multiply_row<T, kFormat, 1>(call, row, x, stride, token);
  });
}

}  // namespace

void few_tokens_linear(const Context& any_context, const LinearCall& call) {
  const Context context = context_for(any_context, call.pattern.rows * call.pattern.cols / 4);
  visit(call.x.dtype, [&]<class T>(T) {
    if (call.pattern.format == Format::kTwoFour)
      return multiply<T, Format::kTwoFour>(context, call);
    // `plan` gives a bitmask to this kernel only where `spread` is a shuffle.
    if constexpr (sizeof(T) < 8 && kVectorBytes > 16) multiply<T, Format::kBitmask>(context, call);
  });
}

}  // namespace thinly::cpu::THINLY_ISA
