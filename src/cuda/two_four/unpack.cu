// Expands a packed 2:4 matrix. A thread takes an 8x8 block, and neighbours lie along the rows.
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime.h"
#include "cuda/two_four/launchers.h"
#include "cuda/two_four/register_block.cuh"

namespace thinly::cuda::two_four {
namespace {

constexpr int kThreads = 256;

struct Arguments {
  Packed packed;
  MutableMatrixView dense;
  Storage storage;
};

/// Only bits move, so T stands for any type of its size.
template <class T>
__global__ __launch_bounds__(kThreads) void unpack_kernel(const __grid_constant__ Arguments args) {
  const auto& [packed, dense, storage] = args;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t line = ceil_div(packed.cols, kBlock);
  const auto row = static_cast<int>(smaller(index / line * kBlock, packed.rows));
  const auto col = static_cast<int>(index % line) * kBlock;
  const BlockMask present = inside(packed.rows - row, packed.cols - col);
  ptx::wait_for_previous_kernel();

  const MatrixView values = {packed.values, packed.dtype, packed.rows, packed.cols};
  const auto block = PackedBlock<T>::load(values, packed.metadata, row, col).unpacked();
  if (present != 0) store(block, dense, storage, row, col, present);
}

}  // namespace

void unpack(const Context& context, const Packed& packed, const MutableMatrixView& dense) {
  const int64_t blocks = ceil_div(packed.rows, kBlock) * ceil_div(packed.cols, kBlock);
  const LaunchShape shape = {ceil_div(blocks, kThreads), kThreads};
  const Arguments arguments = {packed, dense, storage_of(dense)};
  if (size_of(packed.dtype) == 2) {
    launch<unpack_kernel<BFloat16>>(context, shape, arguments);
  } else {
    launch<unpack_kernel<float>>(context, shape, arguments);
  }
}

}  // namespace thinly::cuda::two_four
