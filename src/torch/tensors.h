// From torch's tensors to the core's views, through the stable ABI alone.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <vector>

#include "thinly/context.h"
#include "thinly/view.h"

namespace thinly::adapter {

using torch::stable::Tensor;
using Optional = std::optional<Tensor>;
using Shape = std::vector<int64_t>;

DType dtype_of(torch::headeronly::ScalarType type);
inline DType dtype_of(const Tensor& tensor) { return dtype_of(tensor.scalar_type()); }

/// A two-dimensional tensor.
MutableMatrixView matrix_of(const Tensor& tensor);

/// A contiguous one-dimensional tensor, or an absent vector.
MutableVectorView vector_of(const std::optional<Tensor>& tensor);

/// The same for a tensor of any shape that is known to be contiguous.
MutableVectorView flat(const Optional& contiguous);

/// A contiguous tensor that is known to hold `bytes`.
void* buffer_of(const char* name, const Tensor& tensor, int64_t bytes);

/// A contiguous copy, in new memory.
Tensor copy_of(const Tensor& tensor);
Tensor as_contiguous(const Tensor& tensor);
std::optional<Tensor> as_contiguous(const std::optional<Tensor>& tensor);

/// A GPU's kernels load whole vectors, and a parameter may be a view into a flat buffer.
Tensor for_vectors(const Tensor& tensor);

/// A matrix and the tensor that owns it. Making a tensor costs the host a microsecond, so this
/// reshapes and transposes without one.
struct Matrix {
  Tensor owner;
  MutableMatrixView view;

  /// The tensor as (all leading dimensions, last), copied only if its strides allow no view.
  static Matrix of(const Tensor& tensor);

  Matrix t() const { return {owner, view.t()}; }
  Tensor tensor() const;
};

/// The shape of `tensor` with another last dimension.
Shape shape_with_last(const Tensor& tensor, int64_t last);

/// Operands may need gradients, which an operator with `out` refuses while they are recorded.
class NoGradients {
 public:
  NoGradients() { aoti_torch_grad_mode_set_enabled(false); }
  NoGradients(const NoGradients&) = delete;
  ~NoGradients() { aoti_torch_grad_mode_set_enabled(before_); }

 private:
  bool before_ = aoti_torch_grad_mode_is_enabled();
};

/// One operator call: its device is current while this lives, and its results are allocated there.
class Call {
 public:
  explicit Call(const Tensor& first);
  Call(Device device, int32_t index);

  const Context& context() const { return context_; }
  Target target() const { return target_of(context_.device); }

  /// Throws unless `tensor` is on the call's device.
  void check_device(const char* name, const Tensor& tensor) const;

  Tensor empty(const Shape& shape, DType dtype) const;
  Tensor empty_bytes(const Shape& shape) const;

  /// A matrix of the same shape, column-major if `like` is.
  Tensor empty_like(const MatrixView& like, DType dtype) const;

  /// Valid until the next call of this function. The stream orders one use after the other.
  Workspace workspace(int64_t bytes);

 private:
  friend Tensor copy_of(const Tensor& tensor);
  Tensor allocate(const Shape& shape, const Shape& strides, int32_t torch_dtype) const;

  Context context_;
  int32_t index_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  std::optional<Tensor> scratch_;
};

}  // namespace thinly::adapter
