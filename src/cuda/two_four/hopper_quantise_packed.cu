// From packed 16-bit records to FP8 ones, two to one. A thread takes 32 columns of one row.
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime.h"
#include "cuda/two_four/launchers.h"
#include "cuda/two_four/maxima.cuh"
#include "formats/fp8_number.h"
#include "formats/two_four_mask.h"

namespace thinly::cuda::two_four {
namespace {

constexpr int kThreads = fp8::kRecordValueBytes / 16;

struct Arguments {
  Packed from;
  const float* maxima;
  fp8::Packed to;
};

/// A thread's part of one FP8 record.
template <class T>
struct Piece {
  uint32_t pairs[8] = {};
  uint32_t positions = static_cast<uint32_t>(metadata_of(0));

  __device__ __forceinline__ static int row() { return threadIdx.x / 32 * 8 + threadIdx.x % 8; }
  __device__ __forceinline__ static int col() { return threadIdx.x / 8 % 4 * 32; }

  __device__ __forceinline__ Piece(const Packed& from, int64_t slab, int64_t fp8_step) {
    const Layout layout = Layout::of(from.rows, from.cols);
    const int64_t step = 2 * fp8_step + col() / kRecordSide;
    if (step >= layout.steps) return;
    const int64_t record = layout.record(slab, step);
    const T* values = static_cast<const T*>(from.values) + record * kRecordValues;
    const auto* metadata =
        static_cast<const uint8_t*>(from.metadata) + record * kRecordMetadataBytes;
    positions = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int left = col() % kRecordSide + 16 * half;
      const uint4 eight = *reinterpret_cast<const uint4*>(values + value_index(row(), left));
      memcpy(pairs + 4 * half, &eight, sizeof(eight));
      const uint32_t four_groups =
          *reinterpret_cast<const uint16_t*>(metadata + metadata_index(row(), left));
      positions |= four_groups << (16 * half);
    }
  }

  __device__ __forceinline__ void write(const Scaling& scaling, const fp8::Packed& to,
                                        int64_t record) const {
    const auto word = [&](int i) {
      const auto element = [&](int e) { return ptx::unpack_pair<T>(pairs[2 * i + e / 2], e % 2); };
      return scaling.round(element(0), element(1), element(2), element(3));
    };
    auto* values = static_cast<uint8_t*>(to.values) + record * fp8::kRecordValueBytes;
    auto* metadata = static_cast<uint8_t*>(to.metadata) + record * fp8::kRecordMetadataBytes;
    *reinterpret_cast<uint4*>(values + fp8::value_index(row(), col())) = {word(0), word(1), word(2),
                                                                          word(3)};
    *reinterpret_cast<uint32_t*>(metadata + fp8::metadata_index(row(), col())) = positions;
  }
};

/// A block takes a record. The last go first, since the pass before left those in L2.
template <class T>
__global__ __launch_bounds__(kThreads) void quantise_packed_kernel(const Arguments args) {
  const auto& [from, maxima, to] = args;
  const Layout layout = fp8::layout_of(to.rows, to.cols);
  const auto steps = static_cast<unsigned>(layout.steps);
  const unsigned task = gridDim.x - 1 - blockIdx.x;
  ptx::wait_for_previous_kernel();
  const Piece<T> piece(from, task / steps, task % steps);
  const Scaling scaling = Scaling::of(maxima);
  scaling.publish(to.scale);
  piece.write(scaling, to, layout.record(task / steps, task % steps));
}

/// A block takes a slab, and reads it twice.
template <class T>
__global__ __launch_bounds__(kThreads) void quantise_each_row_kernel(const Arguments args) {
  const auto& [from, maxima, to] = args;
  const Layout layout = fp8::layout_of(to.rows, to.cols);
  const auto steps = static_cast<int>(layout.steps);
  constexpr int kInFlight = 4;
  const auto for_each_piece = [&](const auto& body) {
#pragma unroll 1
    for (int step = 0; step < steps; step += kInFlight) {
      const auto load = [&](int i) { return Piece<T>(from, blockIdx.x, step + i); };
      const Piece<T> pieces[kInFlight] = {load(0), load(1), load(2), load(3)};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (step + i < steps) body(pieces[i], step + i);
      }
    }
  };
  ptx::wait_for_previous_kernel();

  uint32_t running = 0;
  for_each_piece([&](const Piece<T>& piece, int) {
#pragma unroll
    for (const uint32_t pair : piece.pairs) running = larger_pairs(running, pair);
  });
  running = larger_pairs(running, __shfl_xor_sync(~0U, running, 8));
  running = larger_pairs(running, __shfl_xor_sync(~0U, running, 16));
  const float largest = ptx::unpack_pair<T>(max(running & 0xFFFFU, running >> 16), 0);
  const auto of_row = fp8::Scaling::of_row(fp8::size_bits(largest));
  const int64_t row = int64_t{blockIdx.x} * kRecordSide + Piece<T>::row();
  if (Piece<T>::col() == 0 && row < to.rows) to.scale[row] = of_row.scale;
  for_each_piece([&](const Piece<T>& piece, int step) {
    piece.write({of_row.multiplier, of_row.scale}, to, layout.record(blockIdx.x, step));
  });
}

}  // namespace

void quantise_packed(const Context& context, const Packed& from, const float* maxima,
                     const fp8::Packed& to) {
  const Layout layout = fp8::layout_of(to.rows, to.cols);
  const Arguments arguments = {from, maxima, to};
  visit_narrow(from.dtype, [&]<class T>(T) {
    to.each_row
        ? launch<quantise_each_row_kernel<T>>(context, {layout.slabs, kThreads}, arguments)
        : launch<quantise_packed_kernel<T>>(context, {layout.records(), kThreads}, arguments);
  });
}

}  // namespace thinly::cuda::two_four
