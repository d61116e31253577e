#include "torch/recipe.h"

#include <torch/csrc/stable/ops.h>

#include "core/check.h"

namespace thinly::adapter {

Tensor aligned(const Tensor& tensor) {
  const Tensor contiguous = as_contiguous(tensor);
  return is_aligned(contiguous.data_ptr(), 16) ? contiguous : torch::stable::clone(contiguous);
}

MatrixView contiguous_matrix_of(const Tensor& tensor) {
  const MatrixView matrix = matrix_of(tensor);
  return MatrixView::row_major(matrix.data, matrix.dtype, matrix.rows, matrix.cols);
}

Part checked_bias(const Call& call, const Part& bias) {
  if (bias) call.check_device("the bias", *bias);
  return as_contiguous(bias);
}

mvue::Draw draw_of(const Call& call, const Tensor& seed, int64_t stream) {
  call.check_device("the seed", seed);
  return {static_cast<const int64_t*>(buffer_of("the seed", seed, sizeof(int64_t))),
          static_cast<uint32_t>(stream)};
}

Part empty_sums(const Call& call, int64_t features, int64_t dtype) {
  return dtype < 0 ? Part() : call.empty({features}, dtype_from(dtype));
}

Workspace sums_workspace(Call& call, const MatrixView& matrix, const Part& sums) {
  return call.workspace(sums ? mvue::sums_workspace(call.target(), matrix.rows, matrix.cols) : 0);
}

EpilogueTensors::EpilogueTensors(const Call& call, const two_four::Problem& problem,
                                 const EpilogueRequest& request, bool with_maxima)
    : inputs_{request.pre, request.up},
      epilogue_{static_cast<fused::Activation>(request.activation), request.backward} {
  for (Part& input : inputs_) {
    if (!input) continue;
    call.check_device("an input of the epilogue", *input);
    input = aligned(*input);
  }
  if (inputs_[0]) epilogue_.pre = contiguous_matrix_of(*inputs_[0]);
  if (inputs_[1]) epilogue_.up = contiguous_matrix_of(*inputs_[1]);

  const std::array wanted = {request.backward || request.keep_product,
                             !request.backward || request.up.has_value()};
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (!wanted[i]) continue;
    outputs_[i] = call.empty({problem.tokens, problem.out_features}, problem.dtype);
    sums_[i] = empty_sums(call, problem.out_features, request.sums_dtype);
    epilogue_.outputs[i] = matrix_of(*outputs_[i]);
    epilogue_.sums[i] = vector_of(sums_[i]);
    if (with_maxima && (request.backward || i == 1)) {
      maxima_[i] = call.empty({fp8::kMaximaCount}, DType::kFloat32);
      epilogue_.maxima[i] = static_cast<float*>(maxima_[i]->data_ptr());
    }
  }
}

}  // namespace thinly::adapter
