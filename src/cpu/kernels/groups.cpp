// A grouped product: each group in turn, through the kernels of a single 2:4 weight.
#include "plan/groups.h"

#include "cpu/kernels/operands.h"
#include "cpu/kernels/table.h"

namespace thinly::cpu::THINLY_ISA {
namespace {

using sparse::LinearCall;

VectorView part_of(const VectorView& vector, int64_t index, int64_t size) {
  if (vector.data == nullptr) return vector;
  return {static_cast<const std::byte*>(vector.data) + index * size * size_of(vector.dtype),
          vector.dtype, size};
}

LinearCall with_weight_of(LinearCall call, int64_t group) {
  sparse::Pattern& pattern = call.pattern;
  pattern.rows = call.y.cols;
  pattern.kept = pattern.slots = pattern.rows * sparse::two_four_row_slots(pattern.cols);
  pattern.bitmask = sparse::bits_at(pattern, group * pattern.rows, 0);
  call.values = part_of(call.values, group, pattern.slots);
  call.bias = part_of(call.bias, group, pattern.rows);
  if (call.scales != nullptr) call.scales += group * pattern.rows;
  return call;
}

}  // namespace

void grouped_linear(const Context& context, const LinearCall& call) {
  // The kernel for few tokens rounds them only from fp32.
  const bool has_few = call.encoding == sparse::Encoding::kPlain || call.y.dtype != DType::kFloat64;
  for (int group = 0; group < call.groups.count; ++group) {
    const auto [first, count] =
        sparse::GroupTokens::of(call.groups.ends, group, static_cast<int>(call.x.rows));
    LinearCall part = with_weight_of(call, group);
    for (int64_t done = 0; done < count; done += kGroupPartTokens) {
      const int64_t tokens = smaller(count - done, kGroupPartTokens);
      part.x = rows_of(call.x, first + done, tokens);
      part.y = rows_of(call.y, first + done, tokens);
      (has_few && tokens <= kFewTokens ? few_tokens_linear : records_linear)(context, part);
    }
  }
}

}  // namespace thinly::cpu::THINLY_ISA
