// Sparse times dense for one token, on CSR indices. The values are read in place, and memory is the
// limit, so 16-bit columns are taken where the caller has them.
#include "cpu/kernels/operands.h"
#include "cpu/kernels/sparse.h"

namespace thinly::cpu::THINLY_ISA {
namespace {

using sparse::LinearCall;

/// The products of one part's worth of entries. Loads are scarcer than shifts, so 16-bit columns
/// come in one word.
template <class T, class Column>
THINLY_INLINE Vector<Wide<T>, 16> products(const T* values, const Column* columns,
                                           const Wide<T>* x) {
  constexpr int kPart = kPartLanes<Wide<T>>;
  uint64_t word = 0;
  if constexpr (sizeof(Column) == 2) {
    __builtin_memcpy(&word, columns, kPart * sizeof(Column));
    asm("" : "+r"(word));
  }
  Wide<T> weights[kPart];
  for (int k = 0; k < kPart; ++k) weights[k] = widen(values[k]);
  Vector<Wide<T>, 16> inputs = {};
  THINLY_UNROLL
  for (int k = 0; k < kPart; ++k) {
    inputs[k] = sizeof(Column) == 2 ? x[word >> (16 * k) & 0xFFFFU] : x[columns[k]];
  }
  return bit_cast<Vector<Wide<T>, 16>>(weights) * inputs;
}

template <class T, class Column>
Wide<T> row_sum(const T* values, const Column* columns, int64_t count, const Wide<T>* x) {
  constexpr int kPart = kPartLanes<Wide<T>>;
  constexpr int kChains = 4;
  constexpr int kAhead = 512;
  Vector<Wide<T>, 16> sums[kChains] = {};
  int64_t i = 0;
  while (i + int64_t{kChains} * kPart <= count) {
    __builtin_prefetch(values + i + kAhead);
    __builtin_prefetch(columns + i + kAhead);
    THINLY_UNROLL
    for (int c = 0; c < kChains; ++c, i += kPart) sums[c] += products(values + i, columns + i, x);
  }
  for (; i + kPart <= count; i += kPart) sums[0] += products(values + i, columns + i, x);
  Wide<T> sum = sum_of_lanes<Wide<T>, 16>((sums[0] + sums[1]) + (sums[2] + sums[3]));
  for (; i < count; ++i) sum += widen(values[i]) * x[columns[i]];
  return sum;
}

template <class T, class Column>
void multiply(const Context& context, const LinearCall& call, const Column* columns) {
  using W = Wide<T>;
  const int64_t* offsets = call.pattern.row_offsets;
  const T* values = static_cast<const T*>(call.values.data);
  W* x = reinterpret_cast<W*>(call.workspace.data());
  for (int64_t col = 0; col < call.x.cols; ++col) x[col] = widen(at<T>(call.x, 0, col));
  const Shares shares = {offsets, 0, call.pattern.rows, 4, 1};
  over_panels(context, 1, shares, [&](int64_t /*panel*/, int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row) {
      const int64_t begin = offsets[row];
      const W sum = row_sum(values + begin, columns + begin, offsets[row + 1] - begin, x);
      at<T>(call.y, 0, row) = convert<T>(sum + bias_at<W>(call.bias, row));
    }
  });
}

}  // namespace

void csr_token(const Context& any_context, const LinearCall& call) {
  const Context context = context_for(any_context, call.pattern, 1);
  visit(call.x.dtype, [&]<class T>(T) {
    if (call.pattern.narrow_columns != nullptr)
      return multiply<T>(context, call, call.pattern.narrow_columns);
    multiply<T>(context, call, call.pattern.column_indices);
  });
}

}  // namespace thinly::cpu::THINLY_ISA
