// The operations on fixed patterns. Python chooses between them and torch's dense product.
//
// A pattern crosses the boundary as `first` (its bitmask or its offsets), `columns`, `sources` and
// `sizes`: its format, rows, cols, block rows, block cols, slots, and whether its blocks or its
// 2:4 groups are stored transposed. A bitmask's `columns` are its gaps, and its `sources` its row
// offsets. The products trust its indices, which Python has validated.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <cstring>
#include <string>
#include <tuple>

#include "core/check.h"
#include "core/sparse_pattern.h"
#include "formats/sparse_layout.h"
#include "torch/tensors.h"

namespace thinly::adapter {
namespace {

using sparse::Format;
using sparse::Pattern;
using torch::headeronly::ScalarType;
using Optional = std::optional<Tensor>;

Pattern sized(const Shape& sizes) {
  require(sizes.size() == 7 && sizes[3] > 0 && sizes[4] > 0, "malformed sizes of a pattern");
  const auto format = static_cast<Format>(sizes[0]);
  return {.format = format,
          .rows = sizes[1],
          .cols = sizes[2],
          .kept = sizes[5] / (sizes[3] * sizes[4]),
          .slots = sizes[5],
          .block_rows = sizes[3],
          .block_cols = sizes[4],
          .column_major_blocks = sizes[6] != 0 && format == Format::kBlock,
          .flipped = sizes[6] != 0 && format == Format::kTwoFour};
}

template <class T>
T* array_of(const char* name, const Tensor& tensor, ScalarType type, int64_t count) {
  require(tensor.scalar_type() == type, name, " has the wrong dtype");
  require(tensor.numel() == count, name, " has ", tensor.numel(), " elements, but must have ",
          count);
  return static_cast<T*>(buffer_of(name, tensor, count * int64_t{sizeof(T)}));
}

Pattern pattern_of(const Tensor& first, const Optional& columns, const Optional& sources,
                   const Shape& sizes) {
  Pattern pattern = sized(sizes);
  if (pattern.has_bitmask()) {
    pattern.bitmask = array_of<uint8_t>("bitmask", first, ScalarType::Byte,
                                        stored(pattern).rows * ceil_div(stored(pattern).cols, 8));
    if (columns) pattern.gaps = buffer_of("the gaps", *columns, sparse::gaps_bytes(pattern));
    if (sources) {
      pattern.row_offsets =
          array_of<int64_t>("row_offsets", *sources, ScalarType::Long, pattern.rows + 1);
    }
    return pattern;
  }
  if (!columns) reject("the pattern lacks its columns");
  pattern.kept = columns->numel();
  pattern.row_offsets =
      array_of<int64_t>("row_offsets", first, ScalarType::Long, index_rows(pattern) + 1);
  pattern.column_indices =
      array_of<int32_t>("column_indices", *columns, ScalarType::Int, pattern.kept);
  if (sources) {
    // An empty tensor has no address, but null would mean that there are no sources.
    static constexpr int32_t kUnread = 0;
    const auto* places = array_of<int32_t>("sources", *sources, ScalarType::Int, pattern.kept);
    pattern.sources = pattern.kept == 0 ? &kUnread : places;
  }
  return pattern;
}

/// For the functions that run on the host.
Pattern host_pattern(const Tensor& first, const Optional& columns, const Optional& sources,
                     const Shape& sizes) {
  require(first.is_cpu() && (!columns || columns->is_cpu()) && (!sources || sources->is_cpu()),
          "the pattern must be on the CPU");
  return pattern_of(first, columns, sources, sizes);
}

/// A GPU's kernels load whole vectors, and a parameter may be a view into a flat buffer.
Tensor aligned(const Tensor& tensor) {
  const Tensor contiguous = as_contiguous(tensor);
  return contiguous.is_cpu() || is_aligned(contiguous.data_ptr(), 16)
             ? contiguous
             : torch::stable::clone(contiguous);
}

/// A call on a pattern, on the pattern's device.
struct PatternCall : Call {
  PatternCall(const Tensor& given, const Optional& columns, const Optional& sources,
              const Shape& sizes)
      : Call(given), first(aligned(given)), pattern(pattern_of(first, columns, sources, sizes)) {
    if (columns) check_device("the columns", *columns);
    if (sources) check_device("the sources", *sources);
  }

  sparse::Plan plan(const sparse::Problem& problem, int64_t kernel, int64_t setting) const {
    return sparse::plan_with(target(), pattern, problem, static_cast<sparse::Kernel>(kernel),
                             static_cast<int>(setting));
  }

  Tensor first;
  Pattern pattern;
};

MutableVectorView flat(const Tensor& contiguous) {
  return {contiguous.data_ptr(), dtype_of(contiguous), contiguous.numel()};
}

Target target_at(int64_t device) {
  return device < 0 ? target_of(Device::kCpu)
                    : Call(Device::kCuda, static_cast<int32_t>(device)).target();
}

sparse::Problem problem_of(int64_t product, int64_t dtype, int64_t tokens) {
  return {static_cast<sparse::Product>(product), dtype_from(dtype), tokens};
}

/// The kernel, its setting, whether it needs CSR, and its name or else why it expands. The given
/// kernel and setting are taken if they apply.
std::tuple<int64_t, int64_t, bool, std::string> plan(const Shape& sizes, int64_t product,
                                                     int64_t dtype, int64_t tokens, int64_t device,
                                                     int64_t kernel, int64_t setting) {
  const Target target = target_at(device);
  const sparse::Problem problem = problem_of(product, dtype, tokens);
  const sparse::Plan chosen = [&] {
    if (kernel >= 0) {
      for (const sparse::Plan& other : sparse::sparse_plans(target, sized(sizes), problem)) {
        if (static_cast<int>(other.kernel) == kernel && other.setting == setting) return other;
      }
    }
    return sparse::plan(target, sized(sizes), problem);
  }();
  return {static_cast<int64_t>(chosen.kernel), chosen.setting, chosen.needs_csr,
          chosen.reason != nullptr ? chosen.reason : sparse::describe(target, chosen)};
}

/// A line for each sparse plan: its kernel, its setting and its name.
std::string plans(const Shape& sizes, int64_t product, int64_t dtype, int64_t tokens,
                  int64_t device) {
  const Target target = target_at(device);
  std::string lines;
  for (const sparse::Plan& found :
       sparse::sparse_plans(target, sized(sizes), problem_of(product, dtype, tokens))) {
    lines += std::to_string(static_cast<int>(found.kernel)) + " " + std::to_string(found.setting) +
             " " + sparse::describe(target, found) + "\n";
  }
  return lines;
}

/// With `column_major`, x is a matrix and y comes transposed.
Tensor linear(const Tensor& first, const Optional& columns, const Optional& sources,
              const Shape& sizes, const Tensor& values, const Tensor& x, const Optional& bias,
              bool column_major, int64_t kernel, int64_t setting) {
  PatternCall call(first, columns, sources, sizes);
  call.check_device("the values", values);
  call.check_device("the input", x);
  if (bias) call.check_device("the bias", *bias);
  const Pattern& pattern = call.pattern;
  const Matrix input = Matrix::of(x);
  const DType dtype = input.view.dtype;
  const Matrix y = column_major ? Matrix::of(call.empty({pattern.rows, input.view.rows}, dtype)).t()
                                : Matrix::of(call.empty(shape_with_last(x, pattern.rows), dtype));
  const sparse::Plan chosen = call.plan({sparse::Product::kLinear,
                                         dtype,
                                         input.view.rows,
                                         {storage_of(input.view), storage_of(y.view)}},
                                        kernel, setting);
  sparse::linear(call.context(), chosen, input.view, pattern, flat(aligned(values)),
                 vector_of(as_contiguous(bias)), y.view, call.workspace(chosen.workspace_bytes));
  return y.owner;
}

/// The values of left^T right, where both have their tokens in the leading dimensions.
Tensor sampled(const Tensor& first, const Optional& columns, const Optional& sources,
               const Shape& sizes, const Tensor& left, const Tensor& right, int64_t kernel,
               int64_t setting) {
  PatternCall call(first, columns, sources, sizes);
  call.check_device("lhs", left);
  call.check_device("rhs", right);
  const Matrix lhs = Matrix::of(left).t();
  const Matrix rhs = Matrix::of(right).t();
  const sparse::Plan chosen = call.plan({sparse::Product::kSampled,
                                         lhs.view.dtype,
                                         lhs.view.cols,
                                         {storage_of(lhs.view), storage_of(rhs.view)}},
                                        kernel, setting);
  Tensor values = call.empty({call.pattern.slots}, lhs.view.dtype);
  sparse::sampled(call.context(), chosen, call.pattern, lhs.view, rhs.view, flat(values),
                  call.workspace(chosen.workspace_bytes));
  return values;
}

Tensor expand(const Tensor& first, const Optional& columns, const Optional& sources,
              const Shape& sizes, const Tensor& values) {
  PatternCall call(first, columns, sources, sizes);
  call.check_device("the values", values);
  const Pattern& pattern = call.pattern;
  Tensor dense = call.empty({pattern.rows, pattern.cols}, dtype_of(values));
  sparse::expand(call.context(), pattern, flat(aligned(values)), matrix_of(dense),
                 call.workspace(sparse::conversion_workspace(call.target(), pattern)));
  return dense;
}

Tensor gather(const Tensor& first, const Optional& columns, const Optional& sources,
              const Shape& sizes, const Tensor& dense) {
  PatternCall call(first, columns, sources, sizes);
  call.check_device("the dense matrix", dense);
  Tensor values = call.empty({call.pattern.slots}, dtype_of(dense));
  sparse::gather(call.context(), call.pattern, matrix_of(dense), flat(values),
                 call.workspace(sparse::conversion_workspace(call.target(), call.pattern)));
  return values;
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
  return a.numel() == 0 ||
         std::memcmp(a.data_ptr(), b.data_ptr(), a.numel() * a.element_size()) == 0;
}

}  // namespace

#define THINLY_PATTERN "Tensor first, Tensor? columns, Tensor? sources, int[] sizes"

STABLE_TORCH_LIBRARY_FRAGMENT(thinly, m) {
  m.def(
      "sparse_plan(int[] sizes, int product, int dtype, int tokens, int device, "
      "int kernel, int setting) -> (int, int, bool, str)");
  m.def("sparse_plans(int[] sizes, int product, int dtype, int tokens, int device) -> str");
  m.def("sparse_linear(" THINLY_PATTERN
        ", Tensor values, Tensor x, Tensor? bias, bool column_major, int kernel, int setting) -> "
        "Tensor");
  m.def("sparse_sampled(" THINLY_PATTERN
        ", Tensor left, Tensor right, int kernel, int setting) -> Tensor");
  m.def("sparse_expand(" THINLY_PATTERN ", Tensor values) -> Tensor");
  m.def("sparse_gather(" THINLY_PATTERN ", Tensor dense) -> Tensor");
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
  m.impl("sparse_plan", TORCH_BOX(&plan));
  m.impl("sparse_linear", TORCH_BOX(&linear));
  m.impl("sparse_sampled", TORCH_BOX(&sampled));
  m.impl("sparse_expand", TORCH_BOX(&expand));
  m.impl("sparse_gather", TORCH_BOX(&gather));
  m.impl("sparse_validate", TORCH_BOX(&validate));
  m.impl("sparse_count_kept", TORCH_BOX(&count_kept));
  m.impl("sparse_plans", TORCH_BOX(&plans));
  m.impl("sparse_count_rows", TORCH_BOX(&count_rows));
  m.impl("sparse_find_gaps", TORCH_BOX(&find_gaps));
  m.impl("sparse_is_both_ways", TORCH_BOX(&is_both_ways));
  m.impl("sparse_derive", TORCH_BOX(&derive));
  m.impl("same_bytes", TORCH_BOX(&same_bytes));
}

}  // namespace thinly::adapter
