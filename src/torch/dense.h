// The dense parts of a linear layer. Products are torch's or its cuBLAS's, and ignore autocast.
#pragma once

#include <torch/csrc/stable/ops.h>

#include "torch/tensors.h"

namespace thinly::adapter {

/// Calls an operator that returns one tensor, and drops that.
template <class... Arguments>
void dispatch(const char* name, const char* overload, const Arguments&... arguments) {
  const NoGradients scope;
  std::array<StableIValue, sizeof...(Arguments)> stack = {
      torch::stable::detail::from(arguments)...};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(name, overload, stack.data(), TORCH_ABI_VERSION));
  torch::stable::detail::to<Tensor>(stack[0]);
}

/// result = a b. `result` may have another dtype.
void multiply_dense(const Call& call, const Matrix& a, const Matrix& b, const Matrix& result);

/// The bias, copied if it has another dtype.
Optional bias_in(const Call& call, const Optional& bias, DType dtype);

/// y = x w^T + bias. `bias` may have another dtype.
void linear_dense(const Call& call, const Matrix& x, const Matrix& w, const Optional& bias,
                  const Matrix& y);

/// grad^T x, with the dtype and the layout of `weight`.
Tensor weight_gradient(const Call& call, const Matrix& grad, const Matrix& x,
                       const MatrixView& weight);

Tensor bias_gradient(Call& call, const MatrixView& grad, DType dtype);

/// A layer for which `two_four::is_small` holds. Each of its last three, if given, asks for a
/// gradient: that of the input, of the weight, and of the bias, in this dtype.
struct SmallLayer {
  int64_t cols;
  bool is_fixed;
  const uint8_t* mask;
  DType weight_dtype;
  Optional weight;
  Optional x;
  std::optional<DType> bias;
};

/// The gradients of the input, the weight and the bias, in one launch.
std::array<Optional, 3> small_gradients(const Call& call, const Tensor& grad, SmallLayer layer);

}  // namespace thinly::adapter
