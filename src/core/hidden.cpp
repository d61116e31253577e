// Validation and dispatch of the passes over a hidden activation.
#include "thinly/hidden.h"

#include "core/check.h"
#include "core/kernels.h"
#include "formats/hidden_rule.h"

namespace thinly::hidden {
namespace {

void run(const Context& context, PassCall call, const Kept& kept) {
  require(
      call.activation >= fused::Activation::kGelu && call.activation <= fused::Activation::kSilu,
      "unknown activation ", static_cast<int>(call.activation));
  const MatrixView& first = call.dense[0];
  call.in_vectors = true;
  for (int i = 0; i < (call.gated && !call.backward ? 2 : 1); ++i) {
    check_matrix(context, "an input of the activation", call.dense[i]);
    check_shape("an input of the activation", call.dense[i], first.rows, first.cols);
    check_dtype("an input of the activation", call.dense[i].dtype, kept.hidden.dtype);
    call.in_vectors = call.in_vectors && storage_of(call.dense[i]) == Storage::kRowMajor;
  }
  check_packed("the hidden activation", kept.hidden, first.rows, first.cols);
  for (int i = 0; i < 2; ++i) {
    require(is_aligned(call.arguments[i], kBufferAlignment) &&
                is_aligned(call.outputs[i], kBufferAlignment) && is_aligned(call.maxima[i], 16),
            "packed values must be aligned to ", kBufferAlignment, " bytes, and maxima to 16");
    const bool is_needed = call.backward && !first.empty() && (i == 0 || call.gated);
    require(!is_needed || (call.arguments[i] != nullptr && call.outputs[i] != nullptr),
            "a gradient needs the activation's arguments, and room for its values");
  }
  call.metadata = static_cast<uint8_t*>(kept.hidden.metadata);
  kernels_of(context.device).hidden_pass(context, call);
}

}  // namespace

void activate(const Context& context, fused::Activation activation, const MatrixView& pre,
              const MatrixView& up, const Kept& kept, float* maxima) {
  run(context,
      {.activation = activation,
       .backward = false,
       .gated = up.data != nullptr,
       .dense = {pre, up},
       .arguments = {kept.pre, kept.up},
       .outputs = {kept.hidden.values, nullptr},
       .maxima = {maxima, nullptr}},
      kept);
}

void deactivate(const Context& context, fused::Activation activation, const MatrixView& grad,
                const Kept& kept, const std::array<void*, 2>& values,
                const std::array<float*, 2>& maxima) {
  run(context,
      {.activation = activation,
       .backward = true,
       .gated = kept.up != nullptr,
       .dense = {grad, {}},
       .arguments = {kept.pre, kept.up},
       .outputs = {values[0], values[1]},
       .maxima = {maxima[0], maxima[1]}},
      kept);
}

int64_t sample_workspace(const Target& target, const two_four::Packed& from) {
  // A CPU writes the matrix out first.
  return target.is_cpu() ? from.rows * from.cols * size_of(from.dtype)
                         : mvue::sums_workspace(target, from.rows, from.cols);
}

void sample(const Context& context, const two_four::Packed& from, const Sample& sample,
            Workspace workspace) {
  const Target target = target_of(context.device);
  check_matrix(context, "the packed matrix", {.dtype = from.dtype});
  check_packed("the packed matrix", from, from.rows, from.cols);
  require(sample.draw.seed != nullptr, "the draw has no seed");
  if (sample.maxima != nullptr) {
    if (const char* reason = fp8::unsupported_reason(target, from.dtype)) reject(reason);
    require(is_aligned(sample.maxima, 16), "the maxima must be aligned to 16 bytes");
    check_packed("the sampled transpose", sample.rounded_t, from.cols, from.rows);
    if (sample.rounded.values != nullptr) {
      check_packed("the FP8 matrix", sample.rounded, from.rows, from.cols);
    }
    require(!sample.rounded_t.each_row && !sample.rounded.each_row, "a sample takes one scale");
  } else {
    check_packed("the sampled transpose", sample.packed_t, from.cols, from.rows);
    check_dtype("the sampled transpose", sample.packed_t.dtype, from.dtype);
  }
  check_per_feature(context, "the sums", sample.sums, from.cols);
  check_workspace(workspace, sample_workspace(target, from));
  if (from.cols == 0) return;
  kernels_of(context.device).sample_packed(context, from, sample, workspace);
}

}  // namespace thinly::hidden
