#include "torch/two_four.h"

#include <utility>

#include "core/check.h"
#include "core/own_maxima.h"
#include "formats/fp8_layout.h"
#include "torch/dense.h"
#include "torch/tuned.h"

namespace thinly::adapter {
namespace {

/// A scale and the padding that keeps what follows it aligned.
constexpr int64_t kScaleBytes = 16;

/// A smaller weight stays in L2 between its two passes, so guessing its maxima would gain nothing.
constexpr int64_t kLeastGuessed = int64_t{1} << 24;

std::byte* start_of(const Bytes& bytes, int64_t least) {
  const int64_t size = bytes.owner.numel() - bytes.offset;
  require(bytes.owner.is_contiguous() && size >= least, "a packed matrix has ", size,
          " bytes, but must have ", least);
  return static_cast<std::byte*>(bytes.owner.data_ptr()) + bytes.offset;
}

/// A tensor over memory that `owner` keeps alive.
Tensor over(const Tensor& owner, void* data, const Shape& shape, const Shape& strides,
            int32_t torch_dtype) {
  const int32_t device =
      owner.is_cuda() ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu();
  AtenTensorHandle tensor = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(data, std::ssize(shape), shape.data(),
                                                            strides.data(), 0, torch_dtype, device,
                                                            owner.get_device_index(), &tensor));
  return Tensor(tensor);
}

/// An FP8 matrix's first `cols` columns, or their transpose, as torch's own kind of tensor.
Tensor fp8_tensor(const Dense& dense, int64_t cols, bool transpose = false) {
  const fp8::Matrix& matrix = dense.rounded;
  const int64_t stride = fp8::row_bytes(matrix.cols);
  return over(dense.matrix.owner, matrix.data,
              transpose ? Shape{cols, matrix.rows} : Shape{matrix.rows, cols},
              transpose ? Shape{1, stride} : Shape{stride, 1}, aoti_torch_dtype_float8_e4m3fn());
}

/// Its scales as a column, or as a row for its transpose.
Tensor scale_tensor(const Dense& dense, bool transpose = false) {
  const int64_t count = dense.rounded.each_row ? dense.rounded.rows : 1;
  return over(dense.matrix.owner, dense.rounded.scale,
              transpose ? Shape{1, count} : Shape{count, 1}, {transpose ? count : 1, 1},
              aoti_torch_dtype_float32());
}

}  // namespace

int64_t Dense::fp8_bytes(int64_t rows, int64_t cols) {
  return rows * fp8::row_bytes(cols) + kScaleBytes;
}

Dense Dense::fp8_in(const Bytes& bytes, int64_t rows, int64_t cols) {
  std::byte* start = start_of(bytes, fp8_bytes(rows, cols));
  auto* scale = reinterpret_cast<float*>(start + rows * fp8::row_bytes(cols));
  return {{bytes.owner, {.rows = rows, .cols = cols}}, {start, scale, rows, cols}};
}

sparse::Input Dense::input() const {
  return rounded.scale != nullptr ? sparse::Input(rounded) : sparse::Input(matrix.view);
}

int64_t Sparse::bytes(int64_t rows, int64_t cols, DType dtype) {
  return dtype == DType::kFloat8
             ? fp8::values_bytes(rows, cols) + fp8::metadata_bytes(rows, cols) + kScaleBytes
             : two_four::values_bytes(rows, cols, dtype) + two_four::metadata_bytes(rows, cols);
}

Sparse Sparse::in(const Bytes& bytes, int64_t rows, int64_t cols, DType dtype) {
  std::byte* start = start_of(bytes, Sparse::bytes(rows, cols, dtype));
  if (dtype != DType::kFloat8) {
    return {bytes.owner,
            {start, start + two_four::values_bytes(rows, cols, dtype), dtype, rows, cols}};
  }
  std::byte* metadata = start + fp8::values_bytes(rows, cols);
  auto* scale = reinterpret_cast<float*>(metadata + fp8::metadata_bytes(rows, cols));
  return {bytes.owner, {}, {start, metadata, scale, rows, cols}};
}

sparse::Weight Sparse::weight() const {
  return rounded.scale != nullptr ? sparse::Weight(rounded) : sparse::Weight(packed);
}

std::optional<int64_t> Products::pooled(int64_t bytes) {
  constexpr int64_t kAlignment = 256;
  if (!pool_ || pooled_ + bytes > kPoolBytes) return {};
  return std::exchange(pooled_, pooled_ + (bytes + kAlignment - 1) / kAlignment * kAlignment);
}

Bytes Products::temporary(int64_t bytes) {
  const auto offset = pooled(bytes);
  return offset ? Bytes(pool_.value(), *offset) : Bytes(empty_bytes({bytes}));
}

Workspace Products::scratch(int64_t bytes) {
  const auto offset = bytes > 0 ? pooled(bytes) : std::nullopt;
  if (!offset) return workspace(bytes);
  return {start_of({pool_.value(), *offset}, bytes), static_cast<size_t>(bytes)};
}

float* Products::maxima(int place) {
  if (!fp8_) return nullptr;
  // Each has room for a guess.
  constexpr int64_t kPlace = 2 * int64_t{fp8::kMaximaCount};
  constexpr int64_t kBytes = 3 * kPlace * sizeof(float);
  if (!maxima_) maxima_ = temporary(kBytes);
  return reinterpret_cast<float*>(start_of(*maxima_, kBytes)) + place * kPlace;
}

const float* Products::find_maxima(const two_four::Packed& packed) {
  const int64_t bytes = two_four::values_bytes(packed.rows, packed.cols, dtype_);
  fp8::find_maxima(context(), {packed.values, dtype_, bytes / size_of(dtype_)}, maxima(0));
  return maxima(0);
}

fp8::Maxima Products::find_maxima(const Matrix& x, bool is_weight) {
  if (fp8::finds_own_maxima(target(), x.view)) return nullptr;
  const MatrixView view = x.view.col_stride == 1 ? x.view : x.view.t();
  const bool has_no_gaps = view.col_stride == 1 && view.row_stride == view.cols;
  const Tensor all = has_no_gaps && is_aligned(view.data, 16) ? x.owner : for_vectors(x.owner);
  const VectorView elements = {all.data_ptr(), view.dtype, all.numel()};
  // An activation or a gradient has too wide a range to give up any of FP8's.
  if (is_weight && elements.size >= kLeastGuessed) {
    return fp8::guess_maxima(context(), elements, maxima(0));
  }
  fp8::find_maxima(context(), elements, maxima(0));
  return maxima(0);
}

Sparse Products::room(int64_t rows, int64_t cols, DType dtype) {
  return Sparse::in(temporary(Sparse::bytes(rows, cols, dtype)), rows, cols, dtype);
}

Sparse Products::lasting_room(int64_t rows, int64_t cols, DType dtype) const {
  return Sparse::in(empty_bytes({Sparse::bytes(rows, cols, dtype)}), rows, cols, dtype);
}

bool Products::expands(const Dense& x, int64_t out_features) const {
  if (fp8_) return false;
  const MatrixView input = x.matrix.view;
  const auto y = MutableMatrixView::row_major(nullptr, dtype_, input.rows, out_features);
  const sparse::Weight w = two_four::Packed{nullptr, nullptr, dtype_, out_features, input.cols};
  return planned(*this, w.pattern, sparse::Problem::of(input, w, y)).kernel ==
         sparse::Kernel::kExpand;
}

Sparse Products::room_to_multiply(const Dense& x, const MatrixView& like) {
  if (!expands(x, like.rows)) return room(like.rows, like.cols, operand_dtype());
  const Tensor memory = empty_like(like, dtype_);
  return {.owner = memory, .expanded = matrix_of(memory)};
}

void Products::pack(const Matrix& matrix, const Masking& masking, const Sparse* plain,
                    const Sparse* transpose) {
  const uint8_t* given = masking.algorithm ? nullptr : masking.mask;
  uint8_t* chosen = masking.algorithm ? masking.mask : nullptr;
  const auto algorithm = masking.algorithm.value_or(two_four::Algorithm::kMagnitude);
  const auto form = [](const Sparse* room, auto member) {
    return room != nullptr ? room->*member : std::remove_cvref_t<decltype(room->*member)>{};
  };
  const fp8::TileOutputs rounded = {form(plain, &Sparse::rounded),
                                    form(transpose, &Sparse::rounded), chosen};
  if (rounded.packed.scale != nullptr || rounded.packed_t.scale != nullptr) {
    const fp8::Maxima found = find_maxima(matrix, masking.is_weight);
    return fp8::tile(context(), matrix.view, algorithm, given, found, rounded,
                     workspace(fp8::tile_workspace(target(), matrix.view)));
  }
  two_four::Outputs outputs = {
      form(plain, &Sparse::packed), form(transpose, &Sparse::packed), {}, chosen};
  if (const auto dense = form(plain, &Sparse::expanded)) outputs.dense = *dense;
  if (const auto dense = form(transpose, &Sparse::expanded)) outputs.dense = dense->t();
  masking.algorithm ? two_four::tile(context(), matrix.view, algorithm, outputs)
                    : two_four::apply(context(), matrix.view, given, outputs);
}

Sparse Products::as_operand(const Sparse& wide, const float* found) {
  if (!fp8_) return wide;
  const int64_t rows = wide.packed.rows;
  const int64_t cols = wide.packed.cols;
  const int64_t bytes = Sparse::bytes(rows, cols, DType::kFloat8) + row_scale_bytes(rows);
  Sparse result = Sparse::in(temporary(bytes), rows, cols, DType::kFloat8);
  result.rounded.each_row = each_row_;
  if (found == nullptr && !each_row_) found = find_maxima(wide.packed);
  fp8::quantise(context(), wide.packed, found, result.rounded);
  return result;
}

Forms Products::forms(const Matrix& x, const float* found, const Wanted& wanted) {
  const int64_t rows = x.view.rows;
  const int64_t cols = x.view.cols;
  const bool rounds = fp8_ && (wanted.plain || wanted.transpose || wanted.draw);
  Forms forms;
  if (!rounds) {
    forms.plain = {x};
    forms.transpose = {x.t()};
    if (!wanted.draw) {
      if (wanted.sums) forms.sums = bias_gradient(*this, x.view, *wanted.sums);
      return forms;
    }
  }
  const bool finds = rounds && found == nullptr && !each_row_;
  const fp8::Maxima largest = finds ? find_maxima(x, wanted.is_weight) : found;
  if (wanted.draw) forms.sampled_t = room(cols, rows, operand_dtype());
  if (wanted.sums) forms.sums = empty({cols}, *wanted.sums);
  const Workspace for_sums = scratch(wanted.sums ? mvue::sums_workspace(target(), rows, cols) : 0);
  if (!rounds) {
    mvue::sample(context(), x.view, *wanted.draw, forms.sampled_t->packed, vector_of(forms.sums),
                 for_sums);
    return forms;
  }
  fp8::Outputs outputs = {.sums = vector_of(forms.sums)};
  if (wanted.plain) {
    const int64_t bytes = Dense::fp8_bytes(rows, cols) + row_scale_bytes(rows);
    forms.plain = Dense::fp8_in(temporary(bytes), rows, cols);
    forms.plain->rounded.each_row = each_row_;
    outputs.plain = forms.plain->rounded;
  }
  if (wanted.transpose) {
    // Forward keeps it for backward.
    forms.transpose = Dense::fp8_in(empty_bytes({Dense::fp8_bytes(cols, rows)}), cols, rows);
    outputs.transpose = forms.transpose->rounded;
  }
  if (wanted.draw) {
    outputs.sampled_t = forms.sampled_t->rounded;
    outputs.draw = *wanted.draw;
  }
  fp8::quantise(context(), x.view, largest, outputs, for_sums);
  return forms;
}

Matrix Products::expanded(const Sparse& wide) const {
  Matrix dense = Matrix::of(empty({wide.packed.rows, wide.packed.cols}, dtype_));
  two_four::unpack(context(), wide.packed, dense.view);
  return dense;
}

Matrix Products::converted(const Matrix& matrix) const {
  if (matrix.view.dtype == dtype_) return matrix;
  const Tensor copy = empty_like(matrix.view, dtype_);
  dispatch("aten::copy_", "", copy, matrix.tensor(), false);
  return {copy, matrix_of(copy)};
}

void Products::multiply(const Dense& x, const Sparse& w, const Part& bias, const Matrix& y,
                        int64_t choice) {
  if (w.expanded) return linear_dense(*this, x.matrix, {w.owner, *w.expanded}, bias, y);
  const sparse::Weight weight = w.weight();
  const auto problem = sparse::Problem::of(x.input(), weight, y.view);
  const sparse::Plan plan =
      choice < 0 ? planned(*this, weight.pattern, problem)
                 : sparse::sparse_plans(target(), weight.pattern, problem).at(choice);
  if (plan.kernel == sparse::Kernel::kExpand && !fp8_) {
    return linear_dense(*this, x.matrix, expanded(w), bias, y);
  }
  sparse::linear(context(), plan, x.input(), weight, vector_of(bias), y.view,
                 scratch(plan.workspace_bytes));
}

void Products::multiply(const Dense& x, const Sparse& w, const Part& bias,
                        const fused::Epilogue& epilogue) {
  const sparse::Weight weight = w.weight();
  const sparse::Plan plan =
      planned(*this, weight.pattern, sparse::Problem::of(x.input(), weight, epilogue));
  sparse::linear(context(), plan, x.input(), weight, vector_of(bias), epilogue,
                 scratch(plan.workspace_bytes));
}

void Products::multiply(const Dense& x, const Dense& w, const Part& bias, const Matrix& y) const {
  if (!fp8_) return linear_dense(*this, x.matrix, w.matrix, bias, y);
  const int64_t depth = x.rounded.cols;
  require(depth == w.rounded.cols, "x has ", depth, " columns, but must have ", w.rounded.cols);
  // torch hands cuBLAS the bias as it is, and its FP8 kernels load that in vectors.
  const Part narrow_bias = bias ? Part(for_vectors(*bias_in(*this, bias, dtype_))) : bias;
  if (context().device == Device::kCuda && y.view.cols % 16 == 0 && depth > 0 && !y.view.empty()) {
    // Rows are padded with zeros, to a depth that cuBLAS takes.
    const int64_t padded = fp8::row_bytes(depth);
    // Without it, cuBLAS adds parts of each sum in fp32.
    const bool fast_accumulation = depth <= fp8::kLongestPlainSum;
    dispatch("aten::_scaled_mm", "out", fp8_tensor(x, padded), fp8_tensor(w, padded, true),
             scale_tensor(x), scale_tensor(w, true), narrow_bias, Part(),
             std::optional(y.owner.scalar_type()), fast_accumulation, y.tensor());
    return;
  }
  // cuBLAS takes no such shape, and torch's FP8 on a CPU obeys autocast. So widen the operands.
  const DType wide = dtype_ == DType::kFloat64 ? dtype_ : DType::kFloat32;
  const auto widened = [&](const Dense& dense) {
    const Tensor copy = empty({dense.rounded.rows, depth}, wide);
    dispatch("aten::copy_", "", copy, fp8_tensor(dense, depth), false);
    dispatch("aten::mul_", "Tensor", copy, scale_tensor(dense));
    return Matrix::of(copy);
  };
  const Matrix result = Matrix::of(empty({y.view.rows, y.view.cols}, wide));
  linear_dense(*this, widened(x), widened(w), narrow_bias, result);
  dispatch("aten::copy_", "", y.tensor(), result.owner, false);
}

mvue::Draw draw_of(const Call& call, const Tensor& seed, int64_t stream) {
  call.check_device("the seed", seed);
  return {static_cast<const int64_t*>(buffer_of("the seed", seed, sizeof(int64_t))),
          static_cast<uint32_t>(stream)};
}

}  // namespace thinly::adapter
