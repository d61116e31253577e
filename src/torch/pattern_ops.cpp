// Checking and indexing fixed patterns, on the host.
#include <tuple>

#include "torch/operators.h"
#include "torch/pattern.h"

namespace thinly::adapter {
namespace {

sparse::Pattern host_pattern(const Tensor& first, const Optional& columns, const Shape& sizes) {
  require(first.is_cpu() && (!columns || columns->is_cpu()), "the pattern must be on the CPU");
  return pattern_of(first, columns, sizes);
}

/// Throws unless it is valid. Returns whether its columns ascend, what it keeps, and its traits.
std::tuple<bool, int64_t, int64_t> inspect(const Tensor& first, const Optional& columns,
                                           const Shape& sizes, bool any_order) {
  const sparse::Pattern pattern = host_pattern(first, columns, sizes);
  const bool ascending =
      sparse::validate(pattern, any_order ? sparse::Order::kAny : sparse::Order::kAscending);
  const bool both_ways =
      pattern.format == sparse::Format::kTwoFour && sparse::is_two_four_both_ways(pattern);
  return {ascending, sparse::count_kept(pattern), both_ways ? kBothWays : 0};
}

Tensor derive_form(const Tensor& first, const Optional& columns, const Shape& sizes, int64_t form) {
  return derive(Call(first), host_pattern(first, columns, sizes), static_cast<Form>(form));
}

}  // namespace

constexpr Operator kOperators[] = {
    {"sparse_inspect(Tensor first, Tensor? columns, int[] sizes, bool any_order) -> "
     "(bool, int, int)",
     TORCH_BOX(&inspect)},
    {"sparse_derive(Tensor first, Tensor? columns, int[] sizes, int form) -> Tensor",
     TORCH_BOX(&derive_form)},
};
THINLY_REGISTER(kOperators)

}  // namespace thinly::adapter
