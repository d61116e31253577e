// The operators under thinly.ops and TwoFourTensor, and the recipes' single steps for tests and
// benchmarks.
#include <string>
#include <tuple>

#include "core/check.h"
#include "formats/two_four_layout.h"
#include "formats/two_four_mask.h"
#include "torch/operators.h"
#include "torch/tuned.h"
#include "torch/two_four.h"

namespace thinly::adapter {
namespace {

using torch::headeronly::ScalarType;

Tensor empty_bitmask(const Call& call, const MatrixView& matrix) {
  using two_four::kBlock;
  return call.empty_bytes({ceil_div(matrix.rows, kBlock), ceil_div(matrix.cols, kBlock), kBlock});
}

/// The bytes of a bitmask that has been checked to fit `matrix`.
uint8_t* bitmask_of(const Call& call, const Tensor& bitmask, const MatrixView& matrix) {
  call.check_device("the bitmask", bitmask);
  return static_cast<uint8_t*>(
      buffer_of("the bitmask", bitmask, two_four::tile_mask_bytes(matrix.rows, matrix.cols)));
}

/// A packed matrix as two tensors.
struct PackedTensors {
  Tensor values;
  Tensor metadata;

  static PackedTensors empty(const Call& call, const MatrixView& like, DType dtype) {
    const auto layout = two_four::Layout::of(like.rows, like.cols);
    return {call.empty({layout.steps, layout.slabs, two_four::kRecordValues}, dtype),
            call.empty_bytes({layout.steps, layout.slabs, two_four::kRecordMetadataBytes})};
  }

  two_four::MutablePacked view(const Call& call, int64_t rows, int64_t cols) const {
    call.check_device("the packed matrix", values);
    call.check_device("the metadata", metadata);
    const DType dtype = dtype_of(values);
    return {buffer_of("the packed matrix", values, two_four::values_bytes(rows, cols, dtype)),
            buffer_of("the metadata", metadata, two_four::metadata_bytes(rows, cols)), dtype, rows,
            cols};
  }
};

/// A matrix's packed form and its transpose's, allocated.
struct BothWays {
  PackedTensors plain;
  PackedTensors transpose;
  two_four::Outputs outputs;

  BothWays(const Call& call, const MatrixView& matrix)
      : plain(PackedTensors::empty(call, matrix, matrix.dtype)),
        transpose(PackedTensors::empty(call, matrix.t(), matrix.dtype)),
        outputs{.packed = plain.view(call, matrix.rows, matrix.cols),
                .packed_t = transpose.view(call, matrix.cols, matrix.rows)} {}

  auto tensors() const {
    return std::tuple(plain.values, plain.metadata, transpose.values, transpose.metadata);
  }
};

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> tile(const Tensor& x, int64_t algorithm) {
  const Call call(x);
  const MatrixView matrix = matrix_of(x);
  BothWays packed(call, matrix);
  const Tensor bitmask = empty_bitmask(call, matrix);
  packed.outputs.tile_mask = bitmask_of(call, bitmask, matrix);
  two_four::tile(call.context(), matrix, named(kAlgorithms, algorithm), packed.outputs);
  return std::tuple_cat(packed.tensors(), std::tuple(bitmask));
}

Tensor choose_mask(const Tensor& x, int64_t algorithm) {
  const Call call(x);
  const MatrixView matrix = matrix_of(x);
  Tensor bitmask = empty_bitmask(call, matrix);
  two_four::tile(call.context(), matrix, named(kAlgorithms, algorithm),
                 {.tile_mask = bitmask_of(call, bitmask, matrix)});
  return bitmask;
}

std::tuple<Tensor, Tensor, Tensor, Tensor> apply(const Tensor& x, const Tensor& bitmask) {
  const Call call(x);
  const MatrixView matrix = matrix_of(x);
  const BothWays packed(call, matrix);
  two_four::apply(call.context(), matrix, bitmask_of(call, bitmask, matrix), packed.outputs);
  return packed.tensors();
}

Tensor apply_dense(const Tensor& x, const Tensor& bitmask) {
  const Call call(x);
  const MatrixView matrix = matrix_of(x);
  Tensor masked = call.empty({matrix.rows, matrix.cols}, matrix.dtype);
  two_four::apply(call.context(), matrix, bitmask_of(call, bitmask, matrix),
                  {.dense = matrix_of(masked)});
  return masked;
}

void add_pruned(const Tensor& grad, const Tensor& x, int64_t algorithm, double rate,
                const Part& scale) {
  const Call call(grad);
  call.check_device("the weight", x);
  if (scale) call.check_device("the scale", *scale);
  const void* factor = scale ? buffer_of("the scale", *scale, sizeof(float)) : nullptr;
  two_four::add_pruned(call.context(), matrix_of(x), named(kAlgorithms, algorithm), rate,
                       static_cast<const float*>(factor), matrix_of(grad));
}

Tensor unpack(const Tensor& values, const Tensor& metadata, int64_t rows, int64_t cols) {
  const Products call(values, dtype_of(values), false);
  return call.expanded({values, PackedTensors{values, metadata}.view(call, rows, cols)}).owner;
}

Tensor product(Products& call, const Dense& x, const Sparse& w, int64_t out_features,
               const Part& bias, bool transpose_result, int64_t choice) {
  if (bias) call.check_device("the bias", *bias);
  const int64_t tokens = x.matrix.view.rows;
  const Matrix y = transpose_result
                       ? Matrix::of(call.empty({out_features, tokens}, call.dtype())).t()
                       : Matrix::of(call.empty({tokens, out_features}, call.dtype()));
  call.multiply(x, w, as_contiguous(bias), y, choice);
  return y.owner;
}

/// x w^T + bias, or its transpose. `choice` indexes `sparse_plans`; -1 leaves it to the store.
Tensor linear(const Tensor& x, const Tensor& values, const Tensor& metadata, int64_t out_features,
              const Part& bias, bool transpose_result, int64_t choice) {
  Products call(x, dtype_of(x), false);
  const Matrix input = {x, matrix_of(x)};
  const auto w = PackedTensors{values, metadata}.view(call, out_features, input.view.cols);
  return product(call, {input}, {values, w}, out_features, bias, transpose_result, choice);
}

/// The MVUE sample of `grad`, written out, and the column sums that the same pass gives.
std::tuple<Tensor, Tensor> sample(const Tensor& grad, const Tensor& seed, int64_t stream) {
  Products call(grad, dtype_of(grad), false);
  const Wanted wanted = {.draw = draw_of(call, seed, stream), .sums = call.dtype()};
  const Forms forms = call.forms({grad, matrix_of(grad)}, nullptr, wanted);
  return {call.expanded(*forms.sampled_t).t().tensor(), *forms.sums};
}

/// The bytes of x in FP8: whole, or packed under the mask of its largest magnitudes.
Tensor fp8_quantise(const Tensor& x, bool packed) {
  Products call(x, dtype_of(x), true);
  const Matrix matrix = {x, matrix_of(x)};
  if (!packed) return call.forms(matrix, nullptr, {}).plain->matrix.owner;
  const Sparse room = call.lasting_room(matrix.view.rows, matrix.view.cols, DType::kFloat8);
  call.pack(matrix, {two_four::Algorithm::kMagnitude}, &room, nullptr);
  return room.owner;
}

/// As `linear`, on the results of `fp8_quantise`.
Tensor fp8_linear(const Tensor& x, const Tensor& w, int64_t tokens, int64_t out_features,
                  int64_t in_features, ScalarType dtype, const Part& bias, bool transpose_result,
                  int64_t choice) {
  Products call(x, dtype_of(dtype), true);
  call.check_device("the weight", w);
  return product(call, Dense::fp8_in(x, tokens, in_features),
                 Sparse::in(w, out_features, in_features, DType::kFloat8), out_features, bias,
                 transpose_result, choice);
}

using Words = std::tuple<std::string, std::string, std::string>;

/// The chosen plan's name, its reason for expanding, and the sparse plans' names, a line each.
/// A negative `device_index` is the CPU. With `groups`, the weight is a stack of so many, with
/// `out_features` in all.
Words plans(int64_t device_index, ScalarType dtype, int64_t tokens, int64_t out_features,
            int64_t in_features, bool column_major, bool fp8, bool fused, int64_t groups) {
  const Call call(device_index < 0 ? Device::kCpu : Device::kCuda,
                  static_cast<int32_t>(device_index));
  const Target target = call.target();
  const sparse::Pattern pattern = groups > 0 ? sparse::two_four_pattern(out_features, in_features)
                                             : sparse::packed_pattern(out_features, in_features);
  const auto rounded = groups > 0 ? sparse::Encoding::kFp8Rows : sparse::Encoding::kFp8;
  const DType type = dtype_of(dtype);
  // A product may give fp32 where a layer in fp32 cannot run in FP8.
  if (const char* reason = fp8::unsupported_reason(target, type); reason && fp8 && groups == 0) {
    return {sparse::describe(target, {}), reason, ""};
  }
  const auto storage = [&](int64_t features) {
    if (groups > 0) return Storage::kRowMajor;
    if (column_major) return Storage::kColumnMajor;
    return storage_of(MatrixView::row_major(nullptr, type, tokens, features));
  };
  const sparse::Problem problem = {
      .dtype = type,
      .tokens = tokens,
      .storage = {fp8 || fused ? Storage::kRowMajor : storage(in_features), storage(out_features)},
      .encoding = fp8 ? rounded : sparse::Encoding::kPlain,
      .fused = fused,
      .groups = groups};
  std::string names;
  for (const sparse::Plan& plan : sparse::sparse_plans(target, pattern, problem)) {
    names += sparse::describe(target, plan) + "\n";
  }
  const sparse::Plan chosen = planned(call, pattern, problem);
  return {sparse::describe(target, chosen), chosen.reason == nullptr ? "" : chosen.reason, names};
}

Words names() {
  const auto joined = [](const auto& list) {
    std::string words;
    for (const auto& each : list) words += std::string(each.name) + " ";
    return words;
  };
  return {joined(kAlgorithms), joined(kFunctions), joined(kOperands)};
}

}  // namespace

constexpr Operator kOperators[] = {
    {"two_four_tile(Tensor x, int algorithm) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
     TORCH_BOX(&tile)},
    {"two_four_choose(Tensor x, int algorithm) -> Tensor", TORCH_BOX(&choose_mask)},
    {"two_four_apply(Tensor x, Tensor bitmask) -> (Tensor, Tensor, Tensor, Tensor)",
     TORCH_BOX(&apply)},
    {"two_four_apply_dense(Tensor x, Tensor bitmask) -> Tensor", TORCH_BOX(&apply_dense)},
    {"two_four_add_pruned(Tensor(a!) grad, Tensor x, int algorithm, float rate, Tensor? scale) -> "
     "()",
     TORCH_BOX(&add_pruned)},
    {"two_four_unpack(Tensor values, Tensor metadata, SymInt rows, SymInt cols) -> Tensor",
     TORCH_BOX(&unpack)},
    {"two_four_linear(Tensor x, Tensor values, Tensor metadata, SymInt out_features, "
     "Tensor? bias, bool transpose_result, int choice) -> Tensor",
     TORCH_BOX(&linear)},
    {"two_four_sample(Tensor grad, Tensor seed, int stream) -> (Tensor, Tensor)",
     TORCH_BOX(&sample)},
    {"fp8_quantise(Tensor x, bool packed) -> Tensor", TORCH_BOX(&fp8_quantise)},
    {"fp8_linear(Tensor x, Tensor w, int tokens, int out_features, int in_features, "
     "ScalarType dtype, Tensor? bias, bool transpose_result, int choice=-1) -> Tensor",
     TORCH_BOX(&fp8_linear)},
    {"two_four_plans(int device_index, ScalarType dtype, int tokens, int out_features, "
     "int in_features, bool column_major, bool fp8, bool fused, int groups) -> (str, str, str)",
     TORCH_BOX(&plans)},
    {"two_four_names() -> (str, str, str)", TORCH_BOX(&names)},
};
THINLY_REGISTER(kOperators)

}  // namespace thinly::adapter
