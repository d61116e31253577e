// The tile kernel with FP8 results. A thread holds an 8x8 block in registers, and a block of
// threads covers 128 rows by 128 columns: two records of each result. They are assembled in shared
// memory, and after one barrier go out in whole lines.
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime.h"
#include "cuda/two_four/launchers.h"
#include "cuda/two_four/read_maxima.cuh"
#include "cuda/two_four/register_block.cuh"
#include "cuda/two_four/staged_record.cuh"
#include "cuda/two_four/tile_mask.cuh"

namespace thinly::cuda::two_four {
namespace {

constexpr int kSide = fp8::kRecordCols;
constexpr int kSideBlocks = kSide / kBlock;
constexpr int kThreads = kSideBlocks * kSideBlocks;
constexpr int kSlabs = kSide / kRecordSide;

using Record = StagedRecord<fp8::E4m3>;

struct Arguments {
  fp8::TileCall call;
  Storage source;
  PassMaxima pass;
};

/// `word(r, half)` gives four bytes of row r of the block at (row, col) of the records.
template <class Word>
__device__ __forceinline__ void put(Record (&records)[kSlabs], int row, int col, const Word& word,
                                    BlockMask mask) {
  const BlockMask positions = metadata_of(mask);
#pragma unroll
  for (int r = 0; r < kBlock; ++r) {
    // Each position of two bits becomes the nibble that selects its byte.
    const uint32_t four = half_of(positions, r / 4) >> (r % 4 * 8) & 0xFFU;
    const uint32_t pairs = (four | four << 4) & 0x0F0FU;
    const uint32_t selector = ((pairs | pairs << 2) & 0x3333U) | 0x4400U;
    records[row / kRecordSide].put(row % kRecordSide, col, r,
                                   __byte_perm(word(r, 0), word(r, 1), selector), four);
  }
}

__device__ __forceinline__ void write(const Record (&records)[kSlabs], const fp8::Packed& to,
                                      unsigned block_row, unsigned block_col) {
  const Layout layout = fp8::layout_of(to.rows, to.cols);
#pragma unroll
  for (int i = 0; i < kSlabs; ++i) {
    const int64_t slab = block_row * kSlabs + i;
    if (slab < layout.slabs) records[i].write<kThreads>(to, layout.record(slab, block_col));
  }
}

template <class T>
__global__ __launch_bounds__(kThreads, 2) void tile_kernel(const __grid_constant__ Arguments args) {
  __shared__ Record staged[kSlabs];
  __shared__ Record staged_t[kSlabs];
  const fp8::TileCall& call = args.call;
  const fp8::TileOutputs& outputs = call.outputs;

  // Neighbouring threads read neighbouring memory.
  const int cols = static_cast<int>(call.matrix.cols);
  const unsigned across = ceil_div(cols, kSide);
  const unsigned block_row = blockIdx.x / across;
  const unsigned block_col = blockIdx.x % across;
  const bool down = args.source == Storage::kColumnMajor;
  const int top = kBlock * (down ? threadIdx.x % kSideBlocks : threadIdx.x / kSideBlocks);
  const int left = kBlock * (down ? threadIdx.x / kSideBlocks : threadIdx.x % kSideBlocks);
  const int row = block_row * kSide + top;
  const int col = block_col * kSide + left;
  __builtin_assume(top >= 0 && left >= 0 && row >= 0 && col >= 0);
  const BlockMask present = inside(static_cast<int>(call.matrix.rows) - row, cols - col);
  const int64_t word = int64_t{row / kBlock} * ceil_div(cols, kBlock) + col / kBlock;
  ptx::wait_for_previous_kernel();
  if (args.pass.is_needless()) return;

  // Round, and choose the mask from what was not rounded.
  const float* maxima = given_or_own<T, kThreads>(args.pass.maxima.values, call.matrix);
  const auto source = load<T>(call.matrix, args.source, row, col, present);
  const Scaling scaling = Scaling::of(maxima);
  args.pass.check(source, scaling);
  uint32_t rounded[kBlock][2];
  round_block(source, scaling, rounded);
  const BlockMask mask = settle_mask(call, source, present, word);

  // Pack. Masking first makes the spare slots zero: a product spreads four bits over four bytes.
#pragma unroll
  for (int i = 0; i < 2 * kBlock; ++i) {
    const uint32_t bits = half_of(mask, i / 8) >> (i % 8 * 4) & 15U;
    rounded[i / 2][i % 2] &= (bits * 0x00204081U & 0x01010101U) * 0xFFU;
  }
  if (outputs.packed.values != nullptr) {
    scaling.publish(outputs.packed.scale);
    put(
        staged, top, left, [&](int r, int half) { return rounded[r][half]; }, mask);
  }
  if (outputs.packed_t.values != nullptr) {
    scaling.publish(outputs.packed_t.scale);
    const auto column = [&](int c, int half) { return column_bytes(rounded, c, half); };
    put(staged_t, left, top, column, transposed(mask));
  }
  __syncthreads();

  if (outputs.packed.values != nullptr) write(staged, outputs.packed, block_row, block_col);
  if (outputs.packed_t.values != nullptr) write(staged_t, outputs.packed_t, block_col, block_row);
}

}  // namespace

void tile_in_fp8(const Context& context, const fp8::TileCall& call) {
  const int64_t blocks = ceil_div(call.matrix.rows, kSide) * ceil_div(call.matrix.cols, kSide);
  visit_on_gpu(call.matrix.dtype, [&]<class T>(T) {
    PassMaxima::for_each(call.maxima, [&](PassMaxima pass) {
      launch<tile_kernel<T>>(context, {blocks, kThreads},
                             Arguments{call, storage_of(call.matrix), pass});
    });
  });
}

}  // namespace thinly::cuda::two_four
