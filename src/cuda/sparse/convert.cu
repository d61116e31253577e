// Between a pattern's values and its dense matrix, in either direction. Only bits are moved.
#include "cuda/dense/launchers.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/vectors.cuh"
#include "cuda/runtime.h"
#include "cuda/sparse/launchers.h"
#include "cuda/sparse/search.cuh"
#include "cuda/sparse/two_four_slots.cuh"

namespace thinly::cuda::sparse {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpThreads;

/// The direction decides which of `values` and `dense` is written.
struct Arguments {
  Pattern pattern;
  void* values;
  MutableMatrixView dense;
  bool aligned;
};

template <class B>
using Eight = Run<B, 8>;

/// A warp takes a row, in spans of four times 256 columns, of which each lane has eight. The span's
/// values pass through shared memory, so that they move in whole lines.
template <class B, bool kExpands>
__global__ __launch_bounds__(kThreads) void bitmask_kernel(const __grid_constant__ Arguments args) {
  constexpr int kParts = 4;
  constexpr int kPartCols = 8 * kWarpThreads;
  constexpr int kCount = kVectorElements<B>;
  __shared__ __align__(16) B held[kWarps][kParts * kPartCols + kCount];
  const Pattern& pattern = args.pattern;
  const int lane = threadIdx.x % kWarpThreads;
  const int row = blockIdx.x * kWarps + threadIdx.x / kWarpThreads;
  const int cols = static_cast<int>(pattern.cols);
  B* room = held[threadIdx.x / kWarpThreads];
  ptx::wait_for_previous_kernel();
  if (row >= pattern.rows) return;

  const uint8_t* bytes = pattern.bitmask + int64_t{row} * ceil_div(cols, 8);
  const auto bytes_from = [&](int first) {
    uint32_t four = 0;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int col = first + part * kPartCols + 8 * lane;
      if (col < cols) four |= uint32_t{bytes[col / 8]} << 8 * part;
    }
    return four;
  };
  int64_t position = pattern.row_offsets[row];
  const int64_t end = pattern.row_offsets[row + 1];
  uint32_t next = bytes_from(0);
  for (int first = 0; first < cols; first += kParts * kPartCols) {
    const uint32_t bits = next;
    if (cols - first > kParts * kPartCols) next = bytes_from(first + kParts * kPartCols);
    Eight<B> dense[kParts] = {};
    if constexpr (!kExpands) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const int col = first + part * kPartCols + 8 * lane;
        dense[part] = Eight<B>::of(args.dense, args.aligned, row, col);
      }
    }

    // Where each lane's values of each part start.
    const int skipped = position % kCount;
    int starts[kParts];
    int filled = skipped;
#pragma unroll
    for (int part = 0; part < kParts; part += 2) {
      const uint32_t counts =
          __popc(bits >> 8 * part & 0xFFU) | __popc(bits >> 8 * (part + 1) & 0xFFU) << 16;
      const uint32_t through = ptx::sum_up_to_lane(counts);
      const uint32_t totals = __shfl_sync(~0U, through, kWarpThreads - 1);
      starts[part] = filled + ((through - counts) & 0xFFFFU);
      filled += totals & 0xFFFFU;
      starts[part + 1] = filled + ((through - counts) >> 16);
      filled += totals >> 16;
    }
    // The row's offsets bound the accesses, whatever the bitmask holds.
    B* values = static_cast<B*>(args.values) + position - skipped;
    const int present = static_cast<int>(smaller(end - position + skipped, filled));
    position += filled - skipped;

    if constexpr (kExpands) {
      for (int i = lane * kCount; i < present; i += kWarpThreads * kCount) {
        ptx::copy_vector(room + i, values + i, present - i);
      }
      ptx::commit_copies();
      ptx::wait_for_copies<0>();
      __syncwarp();
    }
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      B* slot = room + starts[part];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if ((bits >> (8 * part + i) & 1U) == 0) continue;
        if constexpr (kExpands) {
          dense[part].fill(i, *slot++);
        } else {
          *slot++ = dense[part].bits(i);
        }
      }
      if constexpr (kExpands) {
        dense[part].store(args.dense, args.aligned, row, first + part * kPartCols + 8 * lane);
      }
    }
    if constexpr (!kExpands) {
      __syncwarp();
      for (int i = skipped + lane; i < present; i += kWarpThreads) values[i] = room[i];
    }
    __syncwarp();
  }
  // All ones are NaN, which makes it loud that the bitmask has changed and its offsets have not.
  if (kExpands && position != end && lane == 0) at<B>(args.dense, row, 0) = ~B{};
}

/// A thread takes sixteen columns of a row, which are eight slots.
template <class B, bool kExpands>
__global__ __launch_bounds__(kThreads) void two_four_kernel(
    const __grid_constant__ Arguments args) {
  const Pattern& pattern = args.pattern;
  const int cols = static_cast<int>(pattern.cols);
  const unsigned across = ceil_div(cols, 16 * kWarpThreads);
  const int row = blockIdx.x / across * kWarps + threadIdx.x / kWarpThreads;
  const int col = (blockIdx.x % across * kWarpThreads + threadIdx.x % kWarpThreads) * 16;
  const auto values = MutableMatrixView::row_major(args.values, args.dense.dtype, pattern.rows,
                                                   two_four_row_slots(cols));
  const bool values_aligned = values.cols % kVectorElements<B> == 0;
  ptx::wait_for_previous_kernel();
  if (row >= pattern.rows || col >= cols) return;

  const uint32_t bits = sixteen_bits(pattern.bitmask, cols, row, col);
  const auto second = static_cast<uint32_t>(in_second_slot(bits));
  Eight<B> slots = {};
  Run<B, 16> dense = {};
  if constexpr (kExpands) {
    slots = Eight<B>::of(values, values_aligned, row, col / 2);
  } else {
    dense = Run<B, 16>::of(args.dense, args.aligned, row, col);
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const bool in_slot[2] = {((bits ^ second) >> i & 1U) != 0, (second >> i & 1U) != 0};
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int slot = i / 4 * 2 + which;
      if (in_slot[which])
        kExpands ? dense.fill(i, slots.bits(slot)) : slots.fill(slot, dense.bits(i));
    }
  }
  if constexpr (kExpands) {
    dense.store(args.dense, args.aligned, row, col);
  } else {
    slots.store(values, values_aligned, row, col / 2);
  }
}

/// A warp takes a row. It expands by clearing the row and then writing its entries.
template <class B, bool kExpands>
__global__ __launch_bounds__(kThreads) void csr_kernel(const __grid_constant__ Arguments args) {
  const Pattern& pattern = args.pattern;
  const int lane = threadIdx.x % kWarpThreads;
  const int row = blockIdx.x * kWarps + threadIdx.x / kWarpThreads;
  ptx::wait_for_previous_kernel();
  if (row >= pattern.rows) return;

  const int64_t first = pattern.row_offsets[row];
  const int64_t last = pattern.row_offsets[row + 1];
  if constexpr (kExpands) {
    for (int col = lane * kVectorElements<B>; col < pattern.cols;
         col += kWarpThreads * kVectorElements<B>) {
      Run<B>{}.store(args.dense, args.aligned, row, col);
    }
    __syncwarp();
  }
  for (int64_t i = first + lane; i < last; i += kWarpThreads) {
    B& entry = at<B>(args.dense, row, pattern.column_indices[i]);
    B& value = static_cast<B*>(args.values)[source_of(pattern, i)];
    kExpands ? entry = value : value = entry;
  }
}

/// A warp takes 512 entries of a block, or a whole one that has fewer.
constexpr int kWarpEntries = 512;

template <class B, bool kExpands>
__global__ __launch_bounds__(kThreads) void block_kernel(const __grid_constant__ Arguments args) {
  const Pattern& pattern = args.pattern;
  const int width = static_cast<int>(pattern.block_cols);
  const int entries = static_cast<int>(pattern.block_rows) * width;
  const int parts = ceil_div(entries, kWarpEntries);
  const int64_t job = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpThreads;
  const int64_t block = job >> (__ffs(parts) - 1);
  ptx::wait_for_previous_kernel();
  if (block >= pattern.kept) return;

  const int left = pattern.column_indices[block] * width;
  const int top = row_holding(block, static_cast<int>(index_rows(pattern)),
                              [&](int row) { return pattern.row_offsets[row]; }) *
                  static_cast<int>(pattern.block_rows);
  const auto place = BlockPlace::of(pattern, block);
  const int inside = static_cast<int>(smaller(pattern.cols - left, width));
  const MutableMatrixView values = {static_cast<B*>(args.values) + place.start,
                                    args.dense.dtype,
                                    pattern.block_rows,
                                    kExpands ? inside : width,
                                    place.row_stride,
                                    place.col_stride};
  const bool values_aligned = place.col_stride == 1;
#pragma unroll
  for (int part = 0; part < kWarpEntries; part += 8 * kWarpThreads) {
    const int entry = (job & (parts - 1)) * kWarpEntries + part + threadIdx.x % kWarpThreads * 8;
    const int row = entry >> (__ffs(width) - 1);
    const int col = entry & (width - 1);
    if (entry >= entries) break;
    const bool present = top + row < pattern.rows;
    if constexpr (!kExpands) {
      (present ? Eight<B>::of(args.dense, args.aligned, top + row, left + col) : Eight<B>{})
          .store(values, values_aligned, row, col);
    } else if (present) {
      Eight<B>::of(values, values_aligned, row, col)
          .store(args.dense, args.aligned, top + row, left + col);
    }
  }
}

template <class B, bool kExpands>
void launch_for(const Context& context, const Arguments& arguments) {
  const Pattern& pattern = arguments.pattern;
  const int64_t row_blocks = ceil_div(pattern.rows, kWarps);
  switch (pattern.format) {
    case Format::kBitmask:
      return launch<bitmask_kernel<B, kExpands>>(context, {row_blocks, kThreads}, arguments);
    case Format::kTwoFour:
      return launch<two_four_kernel<B, kExpands>>(
          context, {row_blocks * ceil_div(pattern.cols, 16 * kWarpThreads), kThreads}, arguments);
    case Format::kCsr:
      return launch<csr_kernel<B, kExpands>>(context, {row_blocks, kThreads}, arguments);
    case Format::kBlock:
      const int64_t jobs =
          pattern.kept * ceil_div(pattern.block_rows * pattern.block_cols, kWarpEntries);
      if (jobs > 0) {
        launch<block_kernel<B, kExpands>>(context, {ceil_div(jobs, kWarps), kThreads}, arguments);
      }
  }
}

template <bool kExpands>
void convert(const Context& context, const Pattern& pattern, const VectorView& values,
             const MatrixView& dense) {
  const Arguments arguments = {pattern,
                               const_cast<void*>(values.data),
                               {const_cast<void*>(dense.data), dense.dtype, dense.rows, dense.cols,
                                dense.row_stride, dense.col_stride},
                               storage_of(dense) == Storage::kRowMajor};
  (size_of(dense.dtype) == 2 ? launch_for<uint16_t, kExpands>
                             : launch_for<uint32_t, kExpands>)(context, arguments);
}

}  // namespace

void expand(const Context& context, const Pattern& pattern, const VectorView& values,
            const MutableMatrixView& dense) {
  if (pattern.format == Format::kBlock) {
    if (dense.col_stride == 1 && dense.row_stride == dense.cols) {
      clear(context, {dense.data, dense.dtype, dense.rows * dense.cols});
    } else {
      fill_rows(context, {}, dense);
    }
  }
  convert<true>(context, pattern, values, dense);
}

void gather(const Context& context, const Pattern& pattern, const MatrixView& dense,
            const MutableVectorView& values) {
  if (pattern.format == Format::kCsr && pattern.sources != nullptr) clear(context, values);
  convert<false>(context, pattern, values, dense);
}

}  // namespace thinly::cuda::sparse
