// One pass that chooses a 2:4 mask and packs a matrix and its transpose.
//
// A thread holds an 8x8 block in registers, so neither ranking nor transposing needs another
// thread. A block of 128 threads covers 64 rows by 128 columns: two records of each result. They
// are assembled in shared memory, and after one barrier go out in whole lines.
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime.h"
#include "cuda/two_four/launchers.h"
#include "cuda/two_four/register_block.cuh"
#include "formats/tile_rule.h"
#include "formats/two_four_layout.h"

namespace thinly::cuda::two_four {
namespace {

constexpr int kRecords = 2;
constexpr int kRecordBlocks = kRecordSide / kBlock;
constexpr int kThreads = kRecords * kRecordBlocks * kRecordBlocks;

struct Arguments {
  TileCall call;
  Storage source;
  Storage dense;
  int slabs;
  int steps;
};

/// A record in shared memory. Gaps spread threads that are 128 or 512 bytes apart over the banks.
template <class T>
struct StagedRecord {
  static constexpr int kValueBytes = kRecordValues * sizeof(T);

  __host__ __device__ static constexpr int spread(int offset) {
    return offset + (offset / 128 + offset / 512) * 16;
  }

  alignas(16) uint8_t values[spread(kValueBytes) + 64];
  alignas(16) uint8_t metadata[spread(kRecordMetadataBytes)];

  __device__ __forceinline__ void put(int row, int col, const RegisterBlock<T>& block,
                                      BlockMask mask) {
    using Kept = typename RegisterBlock<T>::Kept;
    const BlockMask positions = metadata_of(mask);
    uint8_t* first_values = values + spread(value_index(row, col) * sizeof(T));
    uint8_t* first_byte = metadata + spread(metadata_index(row, col));
#pragma unroll
    for (int r = 0; r < kBlock; ++r) {
      *reinterpret_cast<Kept*>(first_values + spread(value_index(r, 0) * sizeof(T))) =
          block.kept(r, positions);
      first_byte[metadata_index(r, 0)] = static_cast<uint8_t>(positions >> (8 * r));
    }
  }

  __device__ __forceinline__ void write(const MutablePacked& packed, int64_t record) const {
    const int first = threadIdx.x * 16;
    auto* to_values = static_cast<uint8_t*>(packed.values) + record * kValueBytes + first;
#pragma unroll
    for (int offset = 0; offset < kValueBytes; offset += kThreads * 16) {
      *reinterpret_cast<uint4*>(to_values + offset) =
          *reinterpret_cast<const uint4*>(values + spread(first) + spread(offset));
    }
    const int word = threadIdx.x * 4;
    auto* to_metadata = static_cast<uint8_t*>(packed.metadata) + record * kRecordMetadataBytes;
    *reinterpret_cast<uint32_t*>(to_metadata + word) =
        *reinterpret_cast<const uint32_t*>(metadata + spread(word));
  }
};
static_assert(kThreads * 4 == kRecordMetadataBytes);

template <class T>
__device__ __forceinline__ RegisterBlock<T> load(const MatrixView& matrix, Storage storage, int row,
                                                 int col, BlockMask present) {
  if (~present != 0 || storage == Storage::kOther) {
    return RegisterBlock<T>::gather(matrix, row, col, present);
  }
  if (storage == Storage::kRowMajor) return RegisterBlock<T>::load_rows(matrix, row, col);
  return RegisterBlock<T>::load_rows(matrix.t(), col, row).transposed();
}

template <class T>
__device__ __forceinline__ void store(const RegisterBlock<T>& block,
                                      const MutableMatrixView& matrix, Storage storage, int row,
                                      int col, BlockMask present) {
  if (~present != 0 || storage == Storage::kOther) {
    block.scatter(matrix, row, col, present);
  } else if (storage == Storage::kRowMajor) {
    block.store_rows(matrix, row, col);
  } else {
    block.transposed().store_rows(matrix.t(), col, row);
  }
}

template <class Source, class T>
__global__ __launch_bounds__(kThreads, sizeof(Source) == 2 ? 5 : 3) void tile_kernel(
    const __grid_constant__ Arguments args) {
  __shared__ StagedRecord<T> staged[kRecords];
  __shared__ StagedRecord<T> staged_t[kRecords];
  const TileCall& call = args.call;
  const Outputs& outputs = call.outputs;

  // Neighbouring threads read neighbouring memory.
  const unsigned across = ceil_div(args.steps, kRecords);
  const int slab = blockIdx.x / across;
  const int first_step = blockIdx.x % across * kRecords;
  const bool down = args.source == Storage::kColumnMajor;
  const int top = kBlock * (down ? threadIdx.x % 8 : threadIdx.x / 16);
  const unsigned left = kBlock * (down ? threadIdx.x / 8 : threadIdx.x % 16);
  const int row = slab * kRecordSide + top;
  const int col = first_step * kRecordSide + left;
  const int cols = static_cast<int>(call.matrix.cols);
  const BlockMask present = inside(static_cast<int>(call.matrix.rows) - row, cols - col);
  const int64_t word = int64_t{row / kBlock} * ceil_div(cols, kBlock) + col / kBlock;
  ptx::wait_for_previous_kernel();

  // Choose the mask.
  const auto source = load<Source>(call.matrix, args.source, row, col, present);
  BlockMask mask = 0;
  if (call.given == nullptr) {
    mask = choose_mask(source, present, call.algorithm);
  } else if (present != 0) {
    mask = from_bitmask(reinterpret_cast<const uint64_t*>(call.given)[word]) & present;
  }
  if (outputs.bitmask != nullptr && present != 0) {
    reinterpret_cast<uint64_t*>(outputs.bitmask)[word] = to_bitmask(mask);
  }

  // Pack. Masking first makes the spare slots zero.
  const RegisterBlock<T> block = source.template converted<T>().masked(mask);
  if (outputs.packed.values != nullptr) {
    staged[left / kRecordSide].put(top, left % kRecordSide, block, mask);
  }
  if (outputs.packed_t.values != nullptr) {
    staged_t[left / kRecordSide].put(left % kRecordSide, top, block.transposed(), transposed(mask));
  }
  if (outputs.dense.data != nullptr) store(block, outputs.dense, args.dense, row, col, present);
  __syncthreads();

  // Write the records.
#pragma unroll
  for (int i = 0; i < kRecords; ++i) {
    const int step = first_step + i;
    if (step == args.steps) break;
    if (outputs.packed.values != nullptr) {
      staged[i].write(outputs.packed, Layout{args.slabs, args.steps}.record(slab, step));
    }
    if (outputs.packed_t.values != nullptr) {
      staged_t[i].write(outputs.packed_t, Layout{args.steps, args.slabs}.record(step, slab));
    }
  }
}

}  // namespace

void tile(const Context& context, const TileCall& call) {
  const Layout layout = Layout::of(call.matrix.rows, call.matrix.cols);
  const Arguments arguments = {call, storage_of(call.matrix), storage_of(call.outputs.dense),
                               static_cast<int>(layout.slabs), static_cast<int>(layout.steps)};
  const LaunchShape shape = {layout.slabs * ceil_div(layout.steps, kRecords), kThreads};
  visit(call.matrix.dtype, [&]<class Source>(Source) {
    visit(call.dtype, [&]<class T>(T) {
      if constexpr (sizeof(Source) < 8 && (std::is_same_v<Source, T> || sizeof(T) == 2)) {
        launch<tile_kernel<Source, T>>(context, shape, arguments);
      }
    });
  });
}

}  // namespace thinly::cuda::two_four
