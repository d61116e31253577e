// How a fixed pattern, and the forms that derive from it, cross from Python.
//
// `first` is its bitmask or its offsets, and `columns` goes with offsets. `sizes` has its rows,
// cols, block rows, block cols, whether it has 2:4 groups, and its slots. Once Python has validated
// it, `sizes` goes on with its traits and the number of each of `forms`. On the CPU, `forms` then
// ends with the validated copies of `first` and `columns`. A list is the dearest argument to pass,
// so `sizes` is a tensor on the CPU, and an empty `forms` is None.
//
// Python builds a form, with `sparse_derive`, only when an operator throws to ask for it.
#pragma once

#include "core/check.h"
#include "thinly/sparse.h"
#include "torch/tensors.h"

#define THINLY_PATTERN "Tensor first, Tensor? columns, Tensor[]? forms, Tensor sizes"

namespace thinly::adapter {

using Tensors = std::optional<std::vector<Tensor>>;
using Sizes = std::span<const int64_t>;

/// Each is one tensor of bytes, whose size depends on the pattern's sizes alone.
enum class Form : int { kIndexed, kTransposed, kRowStarts, kGaps, kNarrowColumns };

/// What a kernel may take advantage of. A CUDA graph holds only while its pattern keeps them.
enum Trait : int { kBothWays = 1 };

/// A pattern as it is stored. Its indices are not to be trusted.
sparse::Pattern pattern_of(const Tensor& first, const Optional& columns, Sizes sizes);

/// `values` are ready for vectors. In FP8 they come with contiguous `scales`, one for each row.
sparse::Weight weight_of(const Call& call, const sparse::Pattern& pattern, const Tensor& values,
                         const Optional& scales);

/// Builds a form of a valid pattern on the host.
Tensor derive(const Call& call, const sparse::Pattern& pattern, Form form);

/// A call on a pattern, on the pattern's device. It refers to the operator's arguments.
class PatternCall : public Call {
 public:
  PatternCall(const Tensor& first, const Optional& columns, const Tensors& forms,
              const Tensor& sizes);

  /// For planning.
  const sparse::Pattern& stored() const { return stored_; }

  /// In its own format, for a kernel.
  sparse::Pattern trusted();
  sparse::Pattern indexed();
  sparse::Pattern transposed();
  const void* form(Form form);
  bool has(Trait trait);

  Shape values_shape() const;

  /// Room for the whole matrix, the same each time: the stream orders one use after the other.
  Tensor dense_room(DType dtype);

 private:
  void require_checked();

  Tensor first_;
  const Optional& columns_;
  std::span<const Tensor> forms_;
  Sizes sizes_;
  sparse::Pattern stored_;
  Optional dense_;
  bool checked_ = false;
};

}  // namespace thinly::adapter
