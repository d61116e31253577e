// Validation and dispatch of the FP8 operations.
#include "thinly/fp8.h"

#include "core/check.h"
#include "core/kernels.h"
#include "core/own_maxima.h"
#include "formats/fp8_layout.h"

namespace thinly::fp8 {
namespace {

void check_support(const Context& context, DType dtype) {
  check_arithmetic("what is quantised", dtype);
  if (const char* reason = unsupported_reason(target_of(context.device), dtype)) reject(reason);
}

/// A GPU reads fp32 too, where it only rounds.
void check_source(const Context& context, DType dtype) {
  check_support(context, dtype == DType::kFloat32 ? DType::kBFloat16 : dtype);
}

void check_maxima(const float* maxima) {
  require(maxima != nullptr && is_aligned(maxima, 16), "the maxima must be aligned to 16 bytes");
}

void check_maxima(const Context& context, const MatrixView& matrix, const float* maxima) {
  if (maxima != nullptr || !finds_own_maxima(target_of(context.device), matrix)) {
    check_maxima(maxima);
  }
}

void check_elements(const Context& context, const VectorView& elements, const float* maxima) {
  check_source(context, elements.dtype);
  const int64_t alignment = context.device == Device::kCpu ? size_of(elements.dtype) : 16;
  require(elements.size == 0 || (elements.size > 0 && elements.data != nullptr &&
                                 is_aligned(elements.data, alignment)),
          "the elements must be aligned to ", alignment, " bytes");
  check_maxima(maxima);
}

}  // namespace

int64_t values_bytes(int64_t rows, int64_t cols) {
  return layout_of(rows, cols).records() * kRecordValueBytes;
}

int64_t metadata_bytes(int64_t rows, int64_t cols) {
  return layout_of(rows, cols).records() * kRecordMetadataBytes;
}

const char* unsupported_reason(const Target& target, DType dtype) {
  if (target.is_cpu()) return nullptr;
  if (target.backend != Backend::kHopper) return "the FP8 kernels need a Hopper card";
  return size_of(dtype) == 2 ? nullptr : "the FP8 kernels need autocast, bfloat16 or float16";
}

void find_maxima(const Context& context, const VectorView& elements, float* maxima) {
  check_elements(context, elements, maxima);
  kernels_of(context.device).find_maxima(context, elements, maxima);
}

Maxima guess_maxima(const Context& context, const VectorView& elements, float* room) {
  check_elements(context, elements, room);
  kernels_of(context.device).guess_maxima(context, elements, room);
  Maxima guess = room;
  guess.exceeding = room + kMaximaCount;
  return guess;
}

void quantise(const Context& context, const MatrixView& matrix, Maxima maxima,
              const Outputs& outputs, Workspace workspace) {
  check_source(context, matrix.dtype);
  check_matrix(context, "the matrix", matrix);
  if (outputs.plain.each_row) {
    require(outputs.transpose.data == nullptr && outputs.sampled_t.values == nullptr &&
                outputs.sums.data == nullptr,
            "a matrix with a scale for each row must be the pass's only output");
  } else {
    require(!outputs.transpose.each_row && !outputs.sampled_t.each_row,
            "a transpose takes one scale");
    check_maxima(context, matrix, maxima.values);
  }
  if (outputs.plain.data != nullptr) {
    check_fp8_matrix("the FP8 matrix", outputs.plain, matrix.rows, matrix.cols);
  }
  if (outputs.transpose.data != nullptr) {
    check_fp8_matrix("the FP8 transpose", outputs.transpose, matrix.cols, matrix.rows);
  }
  if (outputs.sampled_t.values != nullptr) {
    check_support(context, matrix.dtype);
    check_packed("the sampled transpose", outputs.sampled_t, matrix.cols, matrix.rows);
    require(outputs.draw.seed != nullptr, "the draw has no seed");
    require(maxima.exceeding == nullptr, "a sample needs the true maxima, not a guess");
  }
  check_per_feature(context, "the sums", outputs.sums, matrix.cols);
  if (outputs.sums.data != nullptr) {
    check_workspace(workspace,
                    mvue::sums_workspace(target_of(context.device), matrix.rows, matrix.cols));
  }
  if (matrix.cols == 0 || (outputs.plain.each_row && outputs.plain.data == nullptr)) return;
  kernels_of(context.device).quantise(context, matrix, maxima, outputs, workspace);
}

int64_t tile_workspace(const Target& target, const MatrixView& matrix) {
  // A CPU packs both ways in the matrix's own dtype first.
  if (!target.is_cpu()) return 0;
  return 2 * (two_four::values_bytes(matrix.rows, matrix.cols, matrix.dtype) +
              two_four::metadata_bytes(matrix.rows, matrix.cols));
}

void tile(const Context& context, const MatrixView& matrix, two_four::Algorithm algorithm,
          const uint8_t* given, Maxima maxima, const TileOutputs& outputs, Workspace workspace) {
  check_source(context, matrix.dtype);
  check_matrix(context, "the matrix", matrix);
  check_maxima(context, matrix, maxima.values);
  require(algorithm >= two_four::Algorithm::kMagnitude && algorithm <= two_four::Algorithm::kCausal,
          "the algorithm must be one for tiles, not ", static_cast<int>(algorithm));
  require(!outputs.packed.each_row && !outputs.packed_t.each_row, "tiles take one scale");
  require(is_aligned(given, 8) && is_aligned(outputs.tile_mask, 8),
          "a tile mask must be aligned to 8 bytes");
  if (outputs.packed.values != nullptr) {
    check_packed("the packed matrix", outputs.packed, matrix.rows, matrix.cols);
  }
  if (outputs.packed_t.values != nullptr) {
    check_packed("the packed transpose", outputs.packed_t, matrix.cols, matrix.rows);
  }
  check_workspace(workspace, tile_workspace(target_of(context.device), matrix));
  if (matrix.empty()) return;
  kernels_of(context.device)
      .tile_in_fp8(context, {matrix, algorithm, given, maxima, outputs, workspace});
}

void quantise(const Context& context, const two_four::Packed& from, const float* maxima,
              const Packed& to) {
  check_support(context, from.dtype);
  check_packed("the packed matrix", from, to.rows, to.cols);
  check_packed("the FP8 matrix", to, from.rows, from.cols);
  if (!to.each_row) check_maxima(maxima);
  if (from.rows == 0 || from.cols == 0) return;
  kernels_of(context.device).quantise_packed(context, from, maxima, to);
}

}  // namespace thinly::fp8
