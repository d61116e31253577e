#include "torch/pattern.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "core/sparse_pattern.h"
#include "formats/sparse_layout.h"

namespace thinly::adapter {
namespace {

using sparse::Format;
using sparse::Pattern;
using torch::headeronly::ScalarType;

enum Place : size_t { kRows, kCols, kBlockRows, kBlockCols, kGrouped, kSlots, kTraits, kForms };

template <class T>
const T* array_of(const char* name, const Tensor& tensor, ScalarType type, int64_t count) {
  require(tensor.scalar_type() == type, name, " has the wrong dtype");
  require(tensor.numel() == count, name, " has ", tensor.numel(), " elements, but must have ",
          count);
  return static_cast<const T*>(buffer_of(name, tensor, count * int64_t{sizeof(T)}));
}

Sizes sizes_in(const Tensor& tensor) {
  require(tensor.is_cpu(), "a pattern's sizes must be on the CPU");
  const int64_t count = tensor.numel();
  return {array_of<int64_t>("sizes", tensor, ScalarType::Long, count), static_cast<size_t>(count)};
}

/// A form with offsets, columns and perhaps sources. It has room for an entry in every slot, which
/// a later 2:4 pattern in the same memory may fill.
class IndexForm {
 public:
  IndexForm(const Pattern& stored, bool transposed)
      : pattern_(stored), has_sources_(transposed || stored.format == Format::kTwoFour) {
    if (stored.has_bitmask()) pattern_.format = Format::kCsr;
    pattern_.bitmask = nullptr;
    if (transposed) {
      std::swap(pattern_.rows, pattern_.cols);
      std::swap(pattern_.block_rows, pattern_.block_cols);
      pattern_.column_major_blocks = stored.format == Format::kBlock;
    }
  }

  int64_t bytes() const { return offsets_bytes() + (has_sources_ ? 2 : 1) * array_bytes(); }

  sparse::Indices room(void* memory) const {
    auto* columns = static_cast<std::byte*>(memory) + offsets_bytes();
    return {static_cast<int64_t*>(memory), reinterpret_cast<int32_t*>(columns),
            has_sources_ ? reinterpret_cast<int32_t*>(columns + array_bytes()) : nullptr};
  }

  Pattern in(const void* memory, Device device) const {
    const auto [offsets, columns, sources] = room(const_cast<void*>(memory));
    Pattern pattern = pattern_;
    pattern.row_offsets = offsets;
    pattern.column_indices = columns;
    pattern.sources = sources;
    if (device == Device::kCpu) pattern.kept = offsets[index_rows(pattern)];
    return pattern;
  }

 private:
  int64_t offsets_bytes() const { return round_up(8 * (index_rows(pattern_) + 1), kAlignment); }
  int64_t array_bytes() const { return round_up(4 * pattern_.kept, kAlignment); }

  static constexpr int64_t kAlignment = 16;
  Pattern pattern_;
  bool has_sources_;
};

int64_t bytes_of(const Pattern& pattern, Form form) {
  switch (form) {
    case Form::kRowStarts:
      return 8 * (pattern.rows + 1);
    case Form::kGaps:
      return sparse::gaps_bytes(pattern);
    case Form::kNarrowColumns:
      return 2 * pattern.slots;
    default:
      return IndexForm(pattern, form == Form::kTransposed).bytes();
  }
}

/// torch.equal for CPU tensors of integers, at the speed of memory.
bool same_bytes(const Tensor& a, const Tensor& b) {
  if (a.numel() != b.numel() || a.element_size() != b.element_size()) return false;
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

Pattern pattern_of(const Tensor& first, const Optional& columns, Sizes sizes) {
  require(sizes.size() > kSlots && sizes[kBlockRows] > 0 && sizes[kBlockCols] > 0,
          "malformed sizes of a pattern");
  const int64_t area = sizes[kBlockRows] * sizes[kBlockCols];
  Pattern pattern = {.rows = sizes[kRows],
                     .cols = sizes[kCols],
                     .kept = columns ? columns->numel() : sizes[kSlots],
                     .slots = sizes[kSlots],
                     .block_rows = sizes[kBlockRows],
                     .block_cols = sizes[kBlockCols]};
  if (columns) {
    pattern.format = area == 1 ? Format::kCsr : Format::kBlock;
    pattern.row_offsets =
        array_of<int64_t>("row_offsets", first, ScalarType::Long, index_rows(pattern) + 1);
    pattern.column_indices =
        array_of<int32_t>("column_indices", *columns, ScalarType::Int, pattern.kept);
  } else {
    pattern.format = sizes[kGrouped] != 0 ? Format::kTwoFour : Format::kBitmask;
    check_sides("the pattern", pattern.rows, pattern.cols);
    pattern.bitmask = array_of<uint8_t>("bitmask", first, ScalarType::Byte,
                                        pattern.rows * ceil_div(pattern.cols, 8));
  }
  sparse::check_sizes(pattern);
  return pattern;
}

sparse::Weight weight_of(const Call& call, const Pattern& pattern, const Tensor& values,
                         const Optional& scales) {
  require(scales.has_value() == (values.scalar_type() == ScalarType::Float8_e4m3fn),
          "float8 values need scales, and others take none");
  const int64_t count = values.numel();
  if (!scales) return {pattern, {values.data_ptr(), dtype_of(values), count}};
  call.check_device("the scales", *scales);
  check_dtype("the tensor of scales", dtype_of(*scales), DType::kFloat32);
  return {pattern,
          {values.data_ptr(), DType::kFloat8, count},
          static_cast<const float*>(buffer_of("the tensor of scales", *scales, 4 * pattern.rows))};
}

Tensor derive(const Call& call, const Pattern& pattern, Form form) {
  Tensor result = call.empty_bytes({bytes_of(pattern, form)});
  void* memory = result.data_ptr();
  if (result.numel() == 0) return result;
  std::memset(memory, 0, result.numel());
  if (form == Form::kRowStarts) {
    sparse::count_rows(pattern, static_cast<int64_t*>(memory));
  } else if (form == Form::kGaps) {
    sparse::find_gaps(pattern, memory);
  } else if (form != Form::kIndexed) {
    const Tensor indices = derive(call, pattern, Form::kIndexed);
    const Pattern indexed = IndexForm(pattern, false).in(indices.data_ptr(), Device::kCpu);
    if (form == Form::kTransposed) {
      sparse::transpose(indexed, IndexForm(pattern, true).room(memory));
    } else {
      std::copy_n(indexed.column_indices, indexed.kept, static_cast<uint16_t*>(memory));
    }
  } else if (const auto room = IndexForm(pattern, false).room(memory); pattern.has_bitmask()) {
    sparse::to_csr(pattern, room);
  } else {
    std::copy_n(pattern.row_offsets, index_rows(pattern) + 1, room.row_offsets);
    std::copy_n(pattern.column_indices, pattern.kept, room.column_indices);
  }
  return result;
}

PatternCall::PatternCall(const Tensor& first, const Optional& columns, const Tensors& forms,
                         const Tensor& sizes)
    : Call(first),
      first_(for_vectors(first)),
      columns_(columns),
      sizes_(sizes_in(sizes)),
      stored_(pattern_of(first_, columns, sizes_)) {
  if (forms) forms_ = *forms;
  if (columns) check_device("the columns", *columns);
}

void PatternCall::require_checked() {
  if (checked_) return;
  const size_t copies = context().device == Device::kCuda ? 0 : columns_ ? 2 : 1;
  checked_ = sizes_.size() >= kForms && forms_.size() == sizes_.size() - kForms + copies &&
             (copies == 0 || same_bytes(first_, forms_[forms_.size() - copies])) &&
             (copies < 2 || same_bytes(*columns_, forms_.back()));
  require(checked_, "the operator needs a checked pattern");
}

bool PatternCall::has(Trait trait) {
  require_checked();
  return (sizes_[kTraits] & trait) != 0;
}

const void* PatternCall::form(Form form) {
  require_checked();
  const auto found = std::find(sizes_.begin() + kForms, sizes_.end(), static_cast<int>(form));
  require(found != sizes_.end(), "the operator needs form ", static_cast<int>(form));
  const Tensor& tensor = forms_[found - sizes_.begin() - kForms];
  check_device("a derived form", tensor);
  return buffer_of("a derived form", tensor, bytes_of(stored_, form));
}

Pattern PatternCall::trusted() {
  // Indices, unlike bits, could lead a kernel out of bounds.
  if (!stored_.has_bitmask()) return indexed();
  Pattern pattern = stored_;
  if (pattern.format == Format::kBitmask && context().device == Device::kCuda) {
    pattern.row_offsets = static_cast<const int64_t*>(form(Form::kRowStarts));
  }
  return pattern;
}

Pattern PatternCall::indexed() {
  if (stored_.has_bitmask() || context().device == Device::kCuda) {
    return IndexForm(stored_, false).in(form(Form::kIndexed), context().device);
  }
  require_checked();
  return stored_;
}

Pattern PatternCall::transposed() {
  return IndexForm(stored_, true).in(form(Form::kTransposed), context().device);
}

Tensor PatternCall::dense_room(DType dtype) {
  if (!dense_ || dtype_of(*dense_) != dtype) dense_ = empty({stored_.rows, stored_.cols}, dtype);
  return *dense_;
}

Shape PatternCall::values_shape() const {
  if (stored_.format == Format::kTwoFour) {
    return {stored_.rows, sparse::two_four_row_slots(stored_.cols)};
  }
  if (stored_.format != Format::kBlock) return {stored_.slots};
  return {stored_.kept, stored_.block_rows, stored_.block_cols};
}

}  // namespace thinly::adapter
