// Moves of whole matrices between any layouts.
//
// A block covers a square. It reads along the source's shorter stride and writes along the
// destination's, with shared memory between the two.
#include "cuda/dense/launchers.h"
#include "cuda/limits.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime.h"
#include "formats/number.h"

namespace thinly::cuda {
namespace {

constexpr int kSide = 64;
constexpr int kThreads = 256;
constexpr int kLines = kThreads / kSide;

/// The destination's columns have its shorter stride.
struct Arguments {
  MatrixView from;
  VectorView row;  ///< Fills the destination if `from` is absent.
  bool row_runs_down;
  MutableMatrixView to;
};

template <class T>
__global__ __launch_bounds__(kThreads) void copy_kernel(const __grid_constant__ Arguments args) {
  // An odd number of words keeps a column's elements in different banks.
  __shared__ T square[kSide][kSide + 4 / sizeof(T)];
  const auto& [from, fill, runs_down, to] = args;
  const auto across = static_cast<unsigned>(ceil_div(to.cols, kSide));
  const int top = blockIdx.x / across * kSide;
  const int left = blockIdx.x % across * kSide;
  const int rows = static_cast<int>(to.rows) - top;
  const int cols = static_cast<int>(to.cols) - left;
  const int place = threadIdx.x % kSide;
  const int first = threadIdx.x / kSide;
  ptx::wait_for_previous_kernel();

  if (from.data != nullptr) {
    const bool down = from.row_stride < from.col_stride;
    const int lines = place < (down ? rows : cols) ? (down ? cols : rows) : 0;
    const int64_t stride = down ? from.col_stride : from.row_stride;
    const T* source = &at<T>(from, top + (down ? place : first), left + (down ? first : place));
    // All loads come before the first store, so that they are in flight together.
    T elements[kSide / kLines] = {};
#pragma unroll
    for (int i = 0; i < kSide / kLines; ++i, source += kLines * stride) {
      if (first + i * kLines < lines) elements[i] = *source;
    }
#pragma unroll
    for (int i = 0; i < kSide / kLines; ++i) {
      (down ? square[place][first + i * kLines] : square[first + i * kLines][place]) = elements[i];
    }
  } else if (place < cols) {
    for (int row = first; row < smaller(rows, kSide); row += kLines) {
      square[row][place] =
          fill.data == nullptr ? T{} : read<T>(fill, runs_down ? top + row : left + place);
    }
  }
  __syncthreads();

  const int lines = place < cols ? rows : 0;
  T* destination = &at<T>(to, top + first, left + place);
#pragma unroll
  for (int i = 0; i < kSide / kLines; ++i, destination += kLines * to.row_stride) {
    if (first + i * kLines < lines) *destination = square[first + i * kLines][place];
  }
}

void assign(const Context& context, const MatrixView& from, const VectorView& row,
            const MutableMatrixView& to) {
  const bool turned = to.row_stride < to.col_stride;
  const Arguments arguments = {turned ? from.t() : from, row, turned, turned ? to.t() : to};
  const LaunchShape shape = {ceil_div(to.rows, kSide) * ceil_div(to.cols, kSide), kThreads};
  visit_on_gpu(to.dtype, [&]<class T>(T) { launch<copy_kernel<T>>(context, shape, arguments); });
}

}  // namespace

void copy(const Context& context, const MatrixView& from, const MutableMatrixView& to) {
  assign(context, from, {}, to);
}

void fill_rows(const Context& context, const VectorView& row, const MutableMatrixView& matrix) {
  assign(context, {}, row, matrix);
}

}  // namespace thinly::cuda
