// Validation and dispatch of the operations on sparse matrices.
#include "thinly/sparse.h"

#include <cmath>

#include "core/check.h"
#include "core/kernels.h"
#include "core/sparse_pattern.h"
#include "formats/groups.h"

namespace thinly::sparse {
namespace {

void check_values(const Context& context, const Pattern& pattern, const VectorView& values,
                  DType dtype) {
  check_pattern(pattern);
  require(values.size == pattern.slots, "there are ", values.size, " values, but the pattern has ",
          pattern.slots, " slots");
  require(values.size == 0 || values.data != nullptr, "the values have no data");
  require(is_aligned(values.data, size_of(values.dtype)),
          "the values are not aligned to their elements");
  check_dtype("the vector of values", values.dtype, dtype);
  if (context.device == Device::kCpu) return;
  require(is_aligned(values.data, 16) && is_aligned(pattern.bitmask, 16),
          "on a GPU, the values and the bitmask must start on a 16-byte boundary");
  require(pattern.format != Format::kBitmask || pattern.row_offsets != nullptr,
          "on a GPU, a bitmask needs its row offsets: make them with count_rows");
}

void check_part(const Context& context, const char* name, const MatrixView& part,
                const MatrixView& result) {
  check_matrix(context, name, part);
  check_shape(name, part, result.rows, result.cols);
  check_dtype(name, part.dtype, result.dtype);
  const bool contiguous = part.col_stride == 1 && part.row_stride == part.cols;
  require(
      part.empty() || (contiguous && (context.device == Device::kCpu || is_aligned(part.data, 16))),
      name, " must be contiguous, and on a GPU aligned to 16 bytes");
}

void check_epilogue(const Context& context, const fused::Epilogue& epilogue,
                    const Problem& problem) {
  using fused::Activation;
  const MatrixView result = epilogue.result();
  require(epilogue.activation >= Activation::kGelu && epilogue.activation <= Activation::kSilu,
          "unknown activation ", static_cast<int>(epilogue.activation));
  if (epilogue.backward || epilogue.gated()) check_part(context, "pre", epilogue.pre, result);
  if (epilogue.backward && epilogue.gated()) check_part(context, "up", epilogue.up, result);
  if (epilogue.backward || epilogue.outputs[0].data != nullptr) {
    check_part(context, "the first output", epilogue.outputs[0], result);
  }
  if (!epilogue.backward || epilogue.gated()) {
    check_part(context, "the second output", epilogue.outputs[1], result);
  }
  for (const MutableVectorView& sums : epilogue.sums) {
    require(epilogue.backward || sums.data == nullptr, "only a backward epilogue gives sums");
    check_per_feature(context, "the sums", sums, result.cols);
  }
  require(result.empty() || epilogue.gated() || epilogue.sums[1].data == nullptr,
          "there is no second output to sum");
  require(problem.encoding == Encoding::kFp8 ||
              (epilogue.maxima[0] == nullptr && epilogue.maxima[1] == nullptr),
          "only an FP8 epilogue gives maxima");
  require(context.device == Device::kCpu || problem.tokens == 0 ||
              problem.storage[0] == Storage::kRowMajor,
          "x must be row-major, and aligned to 16 bytes");
}

void check_operands(const Context& context, const Input& x, const Weight& w, const MatrixView& y,
                    Encoding encoding) {
  const Pattern& pattern = w.pattern;
  check_matrix(context, "y", y);
  if (encoding == Encoding::kFp8) {
    check_fp8_matrix("x", x, y.rows, pattern.cols);
  } else {
    check_matrix(context, "x", x.matrix);
    check_shape("x", x.matrix, y.rows, pattern.cols);
    check_dtype("y", y.dtype, x.matrix.dtype);
  }
  check_groups(pattern, x.groups.count);
  require(x.groups.count == 0 ||
              (x.groups.ends != nullptr && is_aligned(x.groups.ends, sizeof(int32_t))),
          "the groups lack their ends");
  check_shape("y", y, y.rows, group_rows(pattern, x.groups.count));
  const DType dtype = encoding == Encoding::kPlain ? y.dtype : DType::kFloat8;
  if (pattern.format == Format::kPacked) {
    check_packed("w", w, pattern.rows, pattern.cols);
    check_dtype("w", w.values.dtype, dtype);
  } else {
    check_values(context, pattern, w.values, dtype);
  }
  require(encoding != Encoding::kFp8Rows || pattern.rows == 0 ||
              (w.scales != nullptr && is_aligned(w.scales, sizeof(float))),
          "float8 values need a scale for each row");
}

void check_plan(const Context& context, const Plan& plan, const Pattern& pattern,
                const Problem& problem, Workspace workspace) {
  require(plan.kernel != Kernel::kExpand, "the plan expands: ask sparse_plan for a sparse kernel");
  const Plan runnable =
      plan_with(target_of(context.device), pattern, problem, plan.kernel, plan.setting);
  require(!runnable.needs_csr, "this product needs the pattern as CSR: pass it through to_csr");
  require(!runnable.needs_gaps || pattern.kept == 0 ||
              (pattern.gaps != nullptr && is_aligned(pattern.gaps, 16)),
          "this product needs the pattern's gaps: make them with find_gaps");
  check_workspace(workspace, runnable.workspace_bytes);
}

/// Gives a kBitmask pattern its row offsets, in room taken from the start of the workspace.
Pattern with_offsets(const Context& context, Pattern pattern, Workspace& workspace) {
  if (pattern.format != Format::kBitmask || context.device != Device::kCpu) return pattern;
  auto* offsets = reinterpret_cast<int64_t*>(workspace.data());
  workspace = workspace.subspan(conversion_workspace(target_of(context.device), pattern));
  kernels_of(context.device).count_rows(context, pattern, offsets);
  require(offsets[pattern.rows] == pattern.kept, "the bitmask keeps ", offsets[pattern.rows],
          " entries, but there are ", pattern.kept, " values");
  pattern.row_offsets = offsets;
  return pattern;
}

void convert(const Context& context, ConvertCall call, Workspace workspace) {
  auto& [pattern, values, dense, expands] = call;
  require(!pattern.flipped, "expand and gather take a pattern that is not flipped");
  check_matrix(context, "the dense matrix", dense);
  check_values(context, pattern, values, dense.dtype);
  check_shape("the dense matrix", dense, pattern.rows, pattern.cols);
  check_workspace(workspace, conversion_workspace(target_of(context.device), pattern));
  pattern = with_offsets(context, pattern, workspace);
  if (expands ? !dense.empty() : values.size > 0) {
    kernels_of(context.device).convert(context, call);
  }
}

}  // namespace

Problem Problem::of(const Input& x, const Weight& w, const Output& y) {
  const Encoding encoding = w.values.dtype != DType::kFloat8      ? Encoding::kPlain
                            : w.pattern.format == Format::kPacked ? Encoding::kFp8
                                                                  : Encoding::kFp8Rows;
  return {Product::kLinear, y.matrix.dtype,
          y.matrix.rows,    {storage_of(x.matrix), storage_of(y.matrix)},
          encoding,         y.epilogue != nullptr,
          x.groups.count};
}

Problem Problem::of_sampled(const MatrixView& lhs, const MatrixView& rhs) {
  return {Product::kSampled, lhs.dtype, lhs.cols, {storage_of(lhs), storage_of(rhs)}};
}

void linear(const Context& context, const Plan& plan, const Input& x, const Weight& w,
            const VectorView& bias, const Output& y, Workspace workspace) {
  const Problem problem = Problem::of(x, w, y);
  check_operands(context, x, w, y.matrix, problem.encoding);
  check_per_feature(context, "the bias", bias, w.pattern.rows);
  if (problem.fused) check_epilogue(context, *y.epilogue, problem);
  check_plan(context, plan, w.pattern, problem, workspace);
  if (y.matrix.empty() && !problem.fused) return;
  const Pattern ready = with_offsets(context, w.pattern, workspace);
  kernels_of(context.device)
      .linear(context, {plan, x.matrix, ready, w.values, bias.data == nullptr ? VectorView{} : bias,
                        y.matrix, workspace, problem.encoding, x.scale, w.scales, y.epilogue,
                        x.groups, x.each_row, w.each_row});
}

void sampled(const Context& context, const Plan& plan, const Pattern& pattern,
             const MatrixView& lhs, const MatrixView& rhs, const MutableVectorView& values,
             Workspace workspace) {
  check_matrix(context, "lhs", lhs);
  check_matrix(context, "rhs", rhs);
  check_values(context, pattern, values, lhs.dtype);
  check_shape("lhs", lhs, pattern.rows, lhs.cols);
  check_shape("rhs", rhs, pattern.cols, lhs.cols);
  check_dtype("rhs", rhs.dtype, lhs.dtype);
  check_plan(context, plan, pattern, Problem::of_sampled(lhs, rhs), workspace);
  if (values.size == 0) return;
  kernels_of(context.device).sampled(context, {plan, pattern, lhs, rhs, values, workspace});
}

void quantise_rows(const Context& context, const Pattern& pattern, const VectorView& values,
                   void* quantised, float* scales) {
  require(context.device == Device::kCpu, "quantise_rows runs on the CPU");
  require(pattern.format == Format::kTwoFour && !pattern.flipped,
          "quantise_rows takes an unflipped 2:4 pattern");
  check_arithmetic("the values", values.dtype);
  check_values(context, pattern, values, values.dtype);
  require((pattern.slots == 0 || quantised != nullptr) && (pattern.rows == 0 || scales != nullptr),
          "quantise_rows lacks room for the values or the scales");
  kernels_of(context.device).quantise_rows(context, pattern, values, quantised, scales);
  for (int64_t row = 0; row < pattern.rows; ++row) {
    require(!std::isnan(scales[row]), "row ", row,
            " holds an Inf or NaN, so it cannot be quantised");
  }
}

void expand(const Context& context, const Pattern& pattern, const VectorView& values,
            const MutableMatrixView& dense, Workspace workspace) {
  const MutableVectorView read = {const_cast<void*>(values.data), values.dtype, values.size};
  convert(context, {pattern, read, dense, true}, workspace);
}

void gather(const Context& context, const Pattern& pattern, const MatrixView& dense,
            const MutableVectorView& values, Workspace workspace) {
  const MutableMatrixView read = {const_cast<void*>(dense.data),
                                  dense.dtype,
                                  dense.rows,
                                  dense.cols,
                                  dense.row_stride,
                                  dense.col_stride};
  convert(context, {pattern, values, read, false}, workspace);
}

}  // namespace thinly::sparse
