// One pass that chooses the 2:4 masks of a stack of matrices, and writes them and their transposes
// as fixed patterns.
//
// As in tile.cu, a thread holds an 8x8 block in registers, and 128 threads cover 64 rows by 128
// columns. Both results are assembled in shared memory, and after one barrier go out row by row.
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime.h"
#include "cuda/two_four/launchers.h"
#include "cuda/two_four/register_block.cuh"
#include "formats/full_groups.h"
#include "formats/tile_rule.h"

namespace thinly::cuda::two_four {
namespace {

constexpr int kDown = 8;
constexpr int kAcross = 16;
constexpr int kThreads = kDown * kAcross;

/// Blocks go down a band of so many tiles before they go across, so that those that run together
/// write long stretches of the transposes' rows.
constexpr int kBandTiles = 16;

struct Arguments {
  StackCall call;
  Storage source;
  unsigned bands;
  unsigned across;
};

/// kHigh x kWide blocks of a fixed pattern.
template <class T, int kHigh, int kWide>
struct Staged {
  using Kept = typename RegisterBlock<T>::Kept;

  // The padding spreads a column of blocks over the banks.
  Kept values[kHigh][kBlock * kWide + 1];
  BlockMask masks[kHigh][kWide + 1];

  __device__ __forceinline__ void put(int down, int across, const RegisterBlock<T>& block,
                                      BlockMask mask, BlockMask present) {
    const BlockMask positions = metadata_of(mask);
#pragma unroll
    for (int r = 0; r < kBlock; ++r) values[down][r * kWide + across] = block.kept(r, positions);
    masks[down][across] = covered(mask) & present;
  }

  /// At (top, left) of matrix `index`, which is `rows` x `cols`.
  __device__ __forceinline__ void write(const Stored& to, int64_t index, int rows, int cols,
                                        int top, int left) const {
    constexpr int kPassRows = kThreads / kWide;
    using Pair = std::conditional_t<sizeof(T) == 2, uint32_t, uint2>;
    const int64_t groups = ceil_div(cols, 4);
    const int64_t stacked = index * rows + top;
    const int across = threadIdx.x % kWide;
    const int first = threadIdx.x / kWide;
    const int col = left + kBlock * across;
    Pair* pairs = static_cast<Pair*>(to.values) + (stacked + first) * groups + col / 4;
#pragma unroll
    for (int pass = 0; pass < kBlock; ++pass, pairs += kPassRows * groups) {
      const int row = first + pass * kPassRows;
      if (row >= rows - top || col >= cols) break;
      const Kept& kept = values[row / kBlock][row % kBlock * kWide + across];
      if (groups % 2 == 0) {
        *reinterpret_cast<Kept*>(pairs) = kept;
      } else {
        pairs[0] = reinterpret_cast<const Pair*>(&kept)[0];
        if (col + 4 < cols) pairs[1] = reinterpret_cast<const Pair*>(&kept)[1];
      }
    }

    // A thread takes the bits of eight blocks in one row.
    const int row = threadIdx.x / (kWide / 8);
    const int start = threadIdx.x % (kWide / 8) * 8;
    const int row_bytes = ceil_div(cols, 8);
    const int present = row_bytes - left / 8 - start;
    if (row >= rows - top || present <= 0) return;
    const auto* bytes =
        reinterpret_cast<const uint8_t*>(&masks[row / kBlock][start]) + row % kBlock;
    uint8_t* bits = to.bitmask + (stacked + row) * row_bytes + left / 8 + start;
    if (row_bytes % 8 == 0) {
      uint64_t word = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) word |= uint64_t{bytes[8 * i]} << 8 * i;
      *reinterpret_cast<uint64_t*>(bits) = word;
    } else {
#pragma unroll 1
      for (int i = 0; i < smaller(present, 8); ++i) bits[i] = bytes[8 * i];
    }
  }
};

template <class Source, class T>
__global__ __launch_bounds__(
    kThreads, std::is_same_v<Source, T> && sizeof(T) == 2
                  ? 5
                  : 3) void tile_stack_kernel(const __grid_constant__ Arguments args) {
  __shared__ Staged<T, kDown, kAcross> staged;
  __shared__ Staged<T, kAcross, kDown> staged_t;
  const StackCall& call = args.call;
  const int rows = static_cast<int>(call.stack.first.rows);
  const int cols = static_cast<int>(call.stack.first.cols);
  const unsigned band = blockIdx.x / kBandTiles / args.across;
  const unsigned index = band / args.bands;
  const int top = (band % args.bands * kBandTiles + blockIdx.x % kBandTiles) * kDown * kBlock;
  const int left = blockIdx.x / kBandTiles % args.across * kAcross * kBlock;

  // Neighbouring threads read neighbouring memory.
  const bool by_columns = args.source == Storage::kColumnMajor;
  const int down = by_columns ? threadIdx.x % kDown : threadIdx.x / kAcross;
  const int across = by_columns ? threadIdx.x / kDown : threadIdx.x % kAcross;
  const int row = top + kBlock * down;
  const int col = left + kBlock * across;
  const BlockMask present = inside(rows - row, cols - col);
  MatrixView matrix = call.stack.first;
  matrix.data = static_cast<const Source*>(matrix.data) + index * call.stack.stride;
  ptx::wait_for_previous_kernel();
  if (top >= rows) return;

  // Masking first makes the spare slots zero.
  const auto source = load<Source>(matrix, args.source, row, col, present);
  const BlockMask mask = choose_mask(source, present, call.algorithm);
  const RegisterBlock<T> block = source.template converted<T>().masked(mask);
  const bool both = call.transposes.values != nullptr;
  staged.put(down, across, block, mask, present);
  if (both) staged_t.put(across, down, block.transposed(), transposed(mask), transposed(present));
  __syncthreads();

  staged.write(call.matrices, index, rows, cols, top, left);
  if (both) staged_t.write(call.transposes, index, cols, rows, left, top);
}

}  // namespace

void tile_stack(const Context& context, const StackCall& call) {
  const auto& [first, count, stride] = call.stack;
  const bool all_aligned = count == 1 || stride * size_of(first.dtype) % kVectorBytes == 0;
  const int64_t bands = ceil_div(first.rows, kBandTiles * kDown * kBlock);
  const int64_t across = ceil_div(first.cols, kAcross * kBlock);
  const Arguments arguments = {call, all_aligned ? storage_of(first) : Storage::kOther,
                               static_cast<unsigned>(bands), static_cast<unsigned>(across)};
  const LaunchShape shape = {count * bands * across * kBandTiles, kThreads};
  visit_on_gpu(first.dtype, [&]<class Source>(Source) {
    visit_on_gpu(call.dtype, [&]<class T>(T) {
      if constexpr (std::is_same_v<Source, T> || sizeof(T) == 2) {
        launch<tile_stack_kernel<Source, T>>(context, shape, arguments);
      }
    });
  });
}

}  // namespace thinly::cuda::two_four
