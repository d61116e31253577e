// Checking, comparing and indexing fixed patterns, all on the host.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <atomic>
#include <cstring>

#include "formats/sparse_layout.h"
#include "torch/pattern.h"

namespace thinly::adapter {
namespace {

using sparse::Pattern;
using torch::headeronly::ScalarType;

Pattern host_pattern(const Tensor& first, const Optional& columns, const Optional& sources,
                     const Shape& sizes) {
  require(first.is_cpu() && (!columns || columns->is_cpu()) && (!sources || sources->is_cpu()),
          "the pattern must be on the CPU");
  return pattern_of(first, columns, sources, sizes);
}

bool validate(const Tensor& first, const Optional& columns, const Optional& sources,
              const Shape& sizes, bool any_order) {
  return sparse::validate(host_pattern(first, columns, sources, sizes),
                          any_order ? sparse::Order::kAny : sparse::Order::kAscending);
}

int64_t count_kept(const Tensor& first, const Optional& columns, const Optional& sources,
                   const Shape& sizes) {
  return sparse::count_kept(host_pattern(first, columns, sources, sizes));
}

void count_rows(const Tensor& first, const Optional& columns, const Optional& sources,
                const Shape& sizes, const Tensor& offsets) {
  const Pattern pattern = host_pattern(first, columns, sources, sizes);
  sparse::count_rows(pattern,
                     array_of<int64_t>("the offsets", offsets, ScalarType::Long, pattern.rows + 1));
}

Tensor find_gaps(const Tensor& first, const Optional& columns, const Optional& sources,
                 const Shape& sizes) {
  const Pattern pattern = host_pattern(first, columns, sources, sizes);
  Tensor gaps = Call(first).empty_bytes({sparse::gaps_bytes(pattern)});
  sparse::find_gaps(pattern, gaps.data_ptr());
  return gaps;
}

bool is_both_ways(const Tensor& first, const Optional& columns, const Optional& sources,
                  const Shape& sizes) {
  return sparse::is_two_four_both_ways(host_pattern(first, columns, sources, sizes));
}

/// Fills the last three with the CSR form of a bitmask, or with the transpose of any other pattern.
void derive(const Tensor& first, const Optional& columns, const Optional& sources,
            const Shape& sizes, const Tensor& new_offsets, const Tensor& new_columns,
            const Optional& new_sources) {
  const Pattern pattern = host_pattern(first, columns, sources, sizes);
  const int64_t kept = sparse::count_kept(pattern);
  const int64_t rows = pattern.has_bitmask() ? pattern.rows : index_cols(pattern);
  const sparse::Indices room = {
      array_of<int64_t>("the new offsets", new_offsets, ScalarType::Long, rows + 1),
      array_of<int32_t>("the new columns", new_columns, ScalarType::Int, kept),
      new_sources ? array_of<int32_t>("the new sources", *new_sources, ScalarType::Int, kept)
                  : nullptr};
  (pattern.has_bitmask() ? sparse::to_csr : sparse::transpose)(pattern, room);
}

/// torch.equal for contiguous CPU tensors of integers, at the speed of memory.
bool same_bytes(const Tensor& a, const Tensor& b) {
  if (!a.is_cpu() || !b.is_cpu() || !a.is_contiguous() || !b.is_contiguous() ||
      a.scalar_type() != b.scalar_type() || a.numel() != b.numel()) {
    return false;
  }
  constexpr int64_t kThreadBytes = int64_t{64} << 10;
  const auto* left = static_cast<const char*>(a.data_ptr());
  const auto* right = static_cast<const char*>(b.data_ptr());
  std::atomic<bool> same = true;
  const auto bytes = static_cast<int64_t>(a.numel() * a.element_size());
  torch::stable::parallel_for(0, bytes, kThreadBytes, [&](int64_t begin, int64_t end) {
    if (std::memcmp(left + begin, right + begin, end - begin) != 0) same = false;
  });
  return same;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(thinly, m) {
  m.def("sparse_validate(" THINLY_PATTERN ", bool any_order) -> bool");
  m.def("sparse_count_kept(" THINLY_PATTERN ") -> int");
  m.def("sparse_count_rows(" THINLY_PATTERN ", Tensor(a!) offsets) -> ()");
  m.def("sparse_find_gaps(" THINLY_PATTERN ") -> Tensor");
  m.def("sparse_is_both_ways(" THINLY_PATTERN ") -> bool");
  m.def("sparse_derive(" THINLY_PATTERN
        ", Tensor(a!) new_offsets, Tensor(b!) new_columns, Tensor(c!)? new_sources) -> ()");
  m.def("same_bytes(Tensor a, Tensor b) -> bool");
}

STABLE_TORCH_LIBRARY_IMPL(thinly, CompositeExplicitAutograd, m) {
  m.impl("sparse_validate", TORCH_BOX(&validate));
  m.impl("sparse_count_kept", TORCH_BOX(&count_kept));
  m.impl("sparse_count_rows", TORCH_BOX(&count_rows));
  m.impl("sparse_find_gaps", TORCH_BOX(&find_gaps));
  m.impl("sparse_is_both_ways", TORCH_BOX(&is_both_ways));
  m.impl("sparse_derive", TORCH_BOX(&derive));
  m.impl("same_bytes", TORCH_BOX(&same_bytes));
}

}  // namespace thinly::adapter
