// Element-wise moves of 16-bit matrices, for layouts that the TMA cannot address.
// A block covers 8 rows by 256 columns, and a warp one row of that.
#include "cuda/dense/launchers.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime.h"
#include "formats/number.h"

namespace thinly::cuda {
namespace {

constexpr int kRows = 8;
constexpr int kThreadElements = 8;
constexpr int kCols = 32 * kThreadElements;

struct FromMatrix {
  MatrixView matrix;

  __device__ uint16_t operator()(int64_t row, int64_t col, DType) const {
    return at<uint16_t>(matrix, row, col);
  }
};

struct FromRow {
  VectorView vector;

  __device__ uint16_t operator()(int64_t, int64_t col, DType dtype) const {
    if (vector.data == nullptr) return 0;
    return dtype == DType::kFloat16 ? read<Half>(vector, col).bits
                                    : read<BFloat16>(vector, col).bits;
  }
};

template <class Source>
struct Arguments {
  Source source;
  MutableMatrixView to;
};

template <class Source>
__global__ __launch_bounds__(32 * kRows) void assign_kernel(const Arguments<Source> args) {
  const auto& [source, to] = args;
  const auto across = static_cast<unsigned>(ceil_div(to.cols, kCols));
  const int row = blockIdx.x / across * kRows + threadIdx.x / 32;
  const int first = blockIdx.x % across * kCols + threadIdx.x % 32;
  ptx::wait_for_previous_kernel();
  if (row >= to.rows) return;

  // All loads come before the first store, so that they are in flight together.
  uint16_t elements[kThreadElements];
#pragma unroll
  for (int i = 0; i < kThreadElements; ++i) {
    if (first + 32 * i < to.cols) elements[i] = source(row, first + 32 * i, to.dtype);
  }
#pragma unroll
  for (int i = 0; i < kThreadElements; ++i) {
    if (first + 32 * i < to.cols) at<uint16_t>(to, row, first + 32 * i) = elements[i];
  }
}

template <class Source>
void assign(const Context& context, const Source& source, const MutableMatrixView& to) {
  const LaunchShape shape = {ceil_div(to.rows, kRows) * ceil_div(to.cols, kCols), 32 * kRows};
  launch<assign_kernel<Source>>(context, shape, Arguments<Source>{source, to});
}

}  // namespace

void copy(const Context& context, const MatrixView& from, const MutableMatrixView& to) {
  assign(context, FromMatrix{from}, to);
}

void fill_rows(const Context& context, const VectorView& row, const MutableMatrixView& matrix) {
  assign(context, FromRow{row}, matrix);
}

}  // namespace thinly::cuda
