// The row-major copies through which kernels reach matrices that they cannot address.
#pragma once

#include "formats/portability.h"
#include "thinly/view.h"

namespace thinly::cuda {

constexpr int64_t aligned_stride(int64_t cols) { return round_up(cols, 64); }

constexpr int64_t aligned_bytes(int64_t rows, int64_t cols, DType dtype) {
  return rows * aligned_stride(cols) * size_of(dtype);
}

/// What an array takes of a workspace.
constexpr int64_t array_bytes(int64_t count, int64_t element_bytes) {
  return round_up(count * element_bytes, kBufferAlignment);
}

}  // namespace thinly::cuda
