// Operators on dense matrices alone.
#include <torch/csrc/stable/library.h>

#include "torch/dense.h"

namespace thinly::adapter {
namespace {

Tensor column_sums(const Tensor& grad, int64_t dtype) {
  Call call(grad);
  return bias_gradient(call, matrix_of(grad), dtype_from(dtype));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(thinly, m) { m.def("column_sums(Tensor grad, int dtype) -> Tensor"); }

STABLE_TORCH_LIBRARY_IMPL(thinly, CompositeExplicitAutograd, m) {
  m.impl("column_sums", TORCH_BOX(&column_sums));
}

}  // namespace thinly::adapter
