// The FP8 operators. A quantised matrix is a tensor of bytes and a scale; a packed one has its
// values and then its metadata in that tensor.
#include <torch/csrc/stable/library.h>

#include "core/check.h"
#include "torch/recipe.h"
#include "torch/two_four.h"

namespace thinly::adapter {
namespace {

float* floats_of(const Call& call, const Tensor& tensor, int64_t count) {
  call.check_device("a scale", tensor);
  return static_cast<float*>(buffer_of("a scale", tensor, count * int64_t{sizeof(float)}));
}

int64_t packed_bytes(int64_t rows, int64_t cols) {
  return fp8::values_bytes(rows, cols) + fp8::metadata_bytes(rows, cols);
}

fp8::Matrix matrix_in(const Call& call, const Tensor& bytes, const Tensor& scale, int64_t rows,
                      int64_t cols) {
  return {buffer_of("the FP8 matrix", bytes, rows * fp8::row_bytes(cols)),
          floats_of(call, scale, 1), rows, cols};
}

fp8::Packed packed_in(const Call& call, const Tensor& bytes, const Tensor& scale, int64_t rows,
                      int64_t cols) {
  call.check_device("the packed FP8 matrix", bytes);
  auto* start =
      static_cast<std::byte*>(buffer_of("the packed FP8 matrix", bytes, packed_bytes(rows, cols)));
  return {start, start + fp8::values_bytes(rows, cols), floats_of(call, scale, 1), rows, cols};
}

Tensor maxima(const Tensor& any_x) {
  const Call call(any_x);
  const Tensor x = aligned(any_x);
  Tensor found = call.empty({fp8::kMaximaCount}, DType::kFloat32);
  fp8::find_maxima(call.context(), {x.data_ptr(), dtype_of(x), x.numel()},
                   floats_of(call, found, fp8::kMaximaCount));
  return found;
}

/// Returns x, its transpose and their scale, then the sample and its scale, then the column sums.
std::tuple<Part, Part, Tensor, Part, Part, Part> quantise(const Tensor& x, const Tensor& found,
                                                          bool plain, bool transpose,
                                                          const Part& seed, int64_t stream,
                                                          int64_t sums_dtype) {
  Call call(x);
  const MatrixView matrix = matrix_of(x);
  const int64_t rows = matrix.rows;
  const int64_t cols = matrix.cols;
  const Tensor scale = call.empty({1}, DType::kFloat32);
  const Part sums = empty_sums(call, cols, sums_dtype);
  Part bytes;
  Part bytes_t;
  Part sampled;
  Part sampled_scale;
  fp8::Outputs outputs = {.sums = vector_of(sums)};
  if (plain) {
    bytes = call.empty_bytes({rows, fp8::row_bytes(cols)});
    outputs.plain = matrix_in(call, *bytes, scale, rows, cols);
  }
  if (transpose) {
    bytes_t = call.empty_bytes({cols, fp8::row_bytes(rows)});
    outputs.transpose = matrix_in(call, *bytes_t, scale, cols, rows);
  }
  if (seed) {
    sampled = call.empty_bytes({packed_bytes(cols, rows)});
    sampled_scale = call.empty({1}, DType::kFloat32);
    outputs.sampled_t = packed_in(call, *sampled, *sampled_scale, cols, rows);
    outputs.draw = draw_of(call, *seed, stream);
  }
  fp8::quantise(call.context(), matrix, floats_of(call, found, fp8::kMaximaCount), outputs,
                sums_workspace(call, matrix, sums));
  return {bytes, bytes_t, scale, sampled, sampled_scale, sums};
}

std::tuple<Tensor, Tensor> quantise_packed(const Tensor& values, const Tensor& metadata,
                                           const Tensor& found, int64_t rows, int64_t cols) {
  const Call call(values);
  const Tensor bytes = call.empty_bytes({packed_bytes(rows, cols)});
  const Tensor scale = call.empty({1}, DType::kFloat32);
  fp8::quantise(call.context(), PackedTensors{values, metadata}.view(call, rows, cols),
                floats_of(call, found, fp8::kMaximaCount),
                packed_in(call, bytes, scale, rows, cols));
  return {bytes, scale};
}

/// As `two_four_linear`.
Tensor linear(const Tensor& x, const Tensor& x_scale, const Tensor& w, const Tensor& w_scale,
              int64_t out_features, int64_t in_features, int64_t dtype, const Part& any_bias,
              bool transpose_result, int64_t choice) {
  Call call(x);
  const int64_t tokens = x.size(0);
  const Part bias = checked_bias(call, any_bias);
  const Matrix y = empty_result(call, tokens, out_features, dtype_from(dtype), transpose_result);
  const two_four::Problem problem = {
      y.view.dtype, tokens, out_features, in_features, Storage::kRowMajor, storage_of(y.view)};
  const two_four::Plan plan =
      choice < 0 ? fp8::plan(call.target(), problem) : chosen_plan(call, problem, choice);
  fp8::linear(call.context(), plan, matrix_in(call, x, x_scale, tokens, in_features),
              packed_in(call, w, w_scale, out_features, in_features), vector_of(bias), y.view,
              call.workspace(plan.workspace_bytes));
  return y.owner;
}

EpilogueTensors::Results fused_linear(const Tensor& x, const Tensor& x_scale, const Tensor& w,
                                      const Tensor& w_scale, int64_t out_features,
                                      int64_t in_features, int64_t dtype, const Part& any_bias,
                                      int64_t activation, bool backward, const Part& pre,
                                      const Part& up, bool keep_product, int64_t sums_dtype) {
  Call call(x);
  const Part bias = checked_bias(call, any_bias);
  const two_four::Problem problem = {dtype_from(dtype), x.size(0), out_features, in_features};
  const EpilogueTensors tensors(call, problem,
                                {activation, backward, pre, up, keep_product, sums_dtype},
                                /*with_maxima=*/true);
  fused::linear(call.context(), matrix_in(call, x, x_scale, problem.tokens, in_features),
                packed_in(call, w, w_scale, out_features, in_features), vector_of(bias),
                tensors.epilogue(), call.workspace(fused::workspace_bytes(call.target(), problem)));
  return tensors.results();
}

}  // namespace

#define THINLY_FP8_OPERANDS                                                                        \
  "(Tensor x, Tensor x_scale, Tensor w, Tensor w_scale, SymInt out_features, SymInt in_features, " \
  "int dtype, Tensor? bias, "

STABLE_TORCH_LIBRARY_FRAGMENT(thinly, m) {
  m.def("fp8_maxima(Tensor x) -> Tensor");
  m.def(
      "fp8_quantise(Tensor x, Tensor maxima, bool plain, bool transpose, Tensor? seed, int stream, "
      "int sums_dtype) -> (Tensor?, Tensor?, Tensor, Tensor?, Tensor?, Tensor?)");
  m.def(
      "fp8_quantise_packed(Tensor values, Tensor metadata, Tensor maxima, SymInt rows, SymInt "
      "cols) "
      "-> (Tensor, Tensor)");
  m.def("fp8_linear" THINLY_FP8_OPERANDS "bool transpose_result, int choice) -> Tensor");
  m.def("fp8_fused_linear" THINLY_FP8_OPERANDS THINLY_EPILOGUE_SCHEMA);
}

STABLE_TORCH_LIBRARY_IMPL(thinly, CompositeExplicitAutograd, m) {
  m.impl("fp8_maxima", TORCH_BOX(&maxima));
  m.impl("fp8_quantise", TORCH_BOX(&quantise));
  m.impl("fp8_quantise_packed", TORCH_BOX(&quantise_packed));
  m.impl("fp8_linear", TORCH_BOX(&linear));
  m.impl("fp8_fused_linear", TORCH_BOX(&fused_linear));
}

}  // namespace thinly::adapter
