// The size of the panels in which CPU products hold their dense operand.
//
// A panel is a few vectors' worth of tokens, widened and transposed: one line of tokens for each
// feature. A kept weight then costs one broadcast and one multiply-add per vector, whatever its
// column.
#pragma once

#include "formats/portability.h"
#include "thinly/context.h"
#include "thinly/view.h"

namespace thinly::cpu {

inline constexpr int kLineVectors = 4;

constexpr int vector_bytes(Backend backend) {
  return backend == Backend::kAvx512 ? 64 : backend == Backend::kAvx2 ? 32 : 16;
}

/// The size of the type in which sums of `dtype` are kept.
constexpr int64_t wide_bytes(DType dtype) { return dtype == DType::kFloat64 ? 8 : 4; }

constexpr int64_t panels_bytes(Backend backend, DType dtype, int64_t tokens, int64_t features) {
  const int64_t line_bytes = int64_t{kLineVectors} * vector_bytes(backend);
  const int64_t line_tokens = line_bytes / wide_bytes(dtype);
  return ceil_div(tokens, line_tokens) * features * line_bytes;
}

}  // namespace thinly::cpu
