#include "cuda/pipeline/tensor_map.h"

#include <array>
#include <stdexcept>
#include <string>

#include "cuda/runtime.h"

namespace thinly::cuda {
namespace {

/// Found at run time: linking libcuda would stop the library loading on a machine without a GPU.
decltype(&cuTensorMapEncodeTiled) encoder() {
  static void* const function = [] {
    void* found = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000,
                                           cudaEnableDefault, nullptr),
          "finding cuTensorMapEncodeTiled");
    if (found == nullptr) throw std::runtime_error("the CUDA driver is too old: update it");
    return found;
  }();
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

/// A row-major matrix as the TMA sees it.
struct Source {
  const void* data;
  int64_t rows;
  int64_t cols;
  int64_t pitch;
  CUtensorMapDataType type;
  int64_t windows = 0;  ///< If any, a third dimension in which the matrix moves on a row at a time.

  static Source of(const MatrixView& matrix) {
    const int64_t size = size_of(matrix.dtype);
    return {matrix.data, matrix.rows, matrix.cols, matrix.row_stride * size,
            size == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32};
  }
};

CUtensorMap encoded(const Source& matrix, int box_rows, int box_cols, CUtensorMapSwizzle swizzle) {
  const std::array sizes = {static_cast<cuuint64_t>(matrix.cols),
                            static_cast<cuuint64_t>(matrix.rows),
                            static_cast<cuuint64_t>(matrix.windows)};
  const auto pitch = static_cast<cuuint64_t>(matrix.pitch);
  const std::array pitches = {pitch, pitch};
  const std::array box = {static_cast<cuuint32_t>(box_cols), static_cast<cuuint32_t>(box_rows), 1U};
  const std::array<cuuint32_t, 3> every_element = {1, 1, 1};
  CUtensorMap map;
  const auto encode = [&] {
    return encoder()(&map, matrix.type, matrix.windows == 0 ? 2 : 3, const_cast<void*>(matrix.data),
                     sizes.data(), pitches.data(), box.data(), every_element.data(),
                     CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                     CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = encode();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {
    // A thread that has made no CUDA call yet, such as autograd's, has no context.
    check(cudaSetDevice(current_device()), "entering the device's context");
    status = encode();
  }
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled failed with error " + std::to_string(status));
  }
  return map;
}

}  // namespace

CUtensorMap tensor_map(const MatrixView& matrix, int box_rows, int box_cols) {
  const CUtensorMapSwizzle narrow =
      box_cols == 32 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_32B;
  return encoded(Source::of(matrix), box_rows, box_cols,
                 box_cols == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : narrow);
}

CUtensorMap cut_tensor_map(const MatrixView& matrix, int box_rows) {
  Source source = Source::of(matrix);
  // The first windows begin before the matrix, where no box reaches.
  source.data = static_cast<const std::byte*>(source.data) - box_rows * source.pitch;
  source.windows = source.rows + 1;
  source.rows = box_rows;
  return encoded(source, box_rows, 64, CU_TENSOR_MAP_SWIZZLE_128B);
}

CUtensorMap plain_tensor_map(const MatrixView& matrix, int box_rows, int box_cols) {
  return encoded(Source::of(matrix), box_rows, box_cols, CU_TENSOR_MAP_SWIZZLE_NONE);
}

CUtensorMap byte_tensor_map(const ByteRows& rows, int64_t pitch, int box_rows, int box_bytes) {
  const Source source = {rows.data, rows.rows, rows.bytes, pitch, CU_TENSOR_MAP_DATA_TYPE_UINT8};
  const CUtensorMapSwizzle narrow =
      box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_NONE;
  return encoded(source, box_rows, box_bytes,
                 box_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : narrow);
}

}  // namespace thinly::cuda
