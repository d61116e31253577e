// Expands a packed 2:4 matrix. A block is one record, and a thread eight columns of one row.
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime.h"
#include "cuda/two_four/launchers.h"
#include "formats/number.h"
#include "formats/two_four_layout.h"

namespace thinly::cuda::two_four {
namespace {

constexpr int kThreads = kRecordSide * kRecordSide / 8;

struct Arguments {
  Packed packed;
  MutableMatrixView dense;
};

template <class Bits>
__global__ __launch_bounds__(kThreads) void unpack_kernel(const Arguments args) {
  const auto& [packed, dense] = args;
  const Layout layout = Layout::of(packed.rows, packed.cols);
  const int64_t record = blockIdx.x;
  const int row = threadIdx.x / 8;
  const int col = threadIdx.x % 8 * 8;
  const int64_t dense_row = record % layout.slabs * kRecordSide + row;
  const int64_t dense_col = record / layout.slabs * kRecordSide + col;
  ptx::wait_for_previous_kernel();
  if (dense_row >= dense.rows) return;

  Bits eight[8];
  unpack_eight(static_cast<const Bits*>(packed.values) + record * kRecordValues,
               static_cast<const uint8_t*>(packed.metadata) + record * kRecordMetadataBytes, row,
               col, eight);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (dense_col + i < dense.cols) at<Bits>(dense, dense_row, dense_col + i) = eight[i];
  }
}

}  // namespace

void unpack(const Context& context, const Packed& packed, const MutableMatrixView& dense) {
  const LaunchShape shape = {Layout::of(packed.rows, packed.cols).records(), kThreads};
  if (size_of(packed.dtype) == 2) {
    launch<unpack_kernel<uint16_t>>(context, shape, Arguments{packed, dense});
  } else {
    launch<unpack_kernel<uint32_t>>(context, shape, Arguments{packed, dense});
  }
}

}  // namespace thinly::cuda::two_four
