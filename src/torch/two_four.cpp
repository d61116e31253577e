#include "torch/two_four.h"

#include "core/check.h"
#include "formats/block_mask.h"

namespace thinly::adapter {

two_four::Algorithm algorithm_from(int64_t number) {
  require(number >= 0 && number <= static_cast<int>(two_four::Algorithm::kCausal),
          "unknown algorithm ", number);
  return static_cast<two_four::Algorithm>(number);
}

Tensor empty_bitmask(const Call& call, const MatrixView& matrix) {
  using two_four::kBlock;
  return call.empty_bytes({ceil_div(matrix.rows, kBlock), ceil_div(matrix.cols, kBlock), kBlock});
}

uint8_t* bitmask_of(const Call& call, const Tensor& bitmask, const MatrixView& matrix) {
  call.check_device("the bitmask", bitmask);
  return static_cast<uint8_t*>(
      buffer_of("the bitmask", bitmask, two_four::bitmask_bytes(matrix.rows, matrix.cols)));
}

int64_t packed_bytes(int64_t rows, int64_t cols, DType dtype) {
  return two_four::values_bytes(rows, cols, dtype) + two_four::metadata_bytes(rows, cols);
}

two_four::MutablePacked packed_in(void* buffer, int64_t rows, int64_t cols, DType dtype) {
  void* metadata = static_cast<std::byte*>(buffer) + two_four::values_bytes(rows, cols, dtype);
  return {buffer, metadata, dtype, rows, cols};
}

}  // namespace thinly::adapter
