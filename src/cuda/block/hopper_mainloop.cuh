// What the Hopper block kernels share: a ring of operands, and multiplying them.
//
// schedule.h says what lines and depth are. The lines are wgmma's first operand and the block row
// its second, which may be as narrow as the smallest block. A ring slot holds 64 of the depth of
// both, the lines first. One producer warp fills it with boxes, each from a lane of its own. Each
// of two consumer warpgroups multiplies half of the lines by all the rows.
//
// A box that lies outside its matrix arrives as zeros without touching memory. That fills a step
// that has too few blocks, so the consumers never branch.
#pragma once

#include "cuda/block/launchers.h"
#include "cuda/pipeline/tensor_map.h"
#include "cuda/pipeline/tma.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/runtime.h"

namespace thinly::cuda::block {

inline constexpr int kDepth = HopperTile::kDepth;
inline constexpr int kSlabLines = 64;
inline constexpr int kThreads = (kConsumers + 1) * kGroupThreads;

/// A column past the pattern's edge at which a box may start.
__device__ __forceinline__ int outside(const Pattern& pattern) {
  return round_up(static_cast<int>(pattern.cols), kLargestBlockSide);
}

/// A matrix of (lines, depth), and how its boxes lie in a slot: side by side along the lines, and
/// then one such part after another along the depth.
struct Operand {
  CUtensorMap map;
  bool turned;  ///< The lines are contiguous, and not the depth.
  int box_lines;
  int box_depth;
  int part_bytes;
  int slab_bytes;
  uint64_t descriptor;            ///< But for the address.
  uint32_t offsets[kDepth / 16];  ///< Of each sixteen of the depth.

  /// Pieces of `piece_lines` by `piece_depth` fill a tile of `lines`.
  static Operand of(const MatrixView& matrix, int lines, int piece_lines, int piece_depth) {
    Operand operand = {};
    operand.turned = storage_of(matrix) != Storage::kRowMajor;
    operand.box_lines = operand.turned ? smaller(piece_lines, 64) : piece_lines;
    operand.box_depth = piece_depth;
    operand.map = operand.turned ? tensor_map(matrix.t(), piece_depth, operand.box_lines)
                                 : tensor_map(matrix, piece_lines, piece_depth);
    operand.part_bytes = 2 * lines * piece_depth;
    operand.slab_bytes = 2 * kSlabLines * piece_depth;
    const int row_bytes = 2 * (operand.turned ? operand.box_lines : piece_depth);
    operand.descriptor = ptx::Descriptor::layout(operand.turned ? piece_depth * row_bytes : 16,
                                                 8 * row_bytes, ptx::swizzle_of(row_bytes));
    for (int k = 0; k < kDepth; k += 16) {
      operand.offsets[k / 16] =
          k / piece_depth * operand.part_bytes + k % piece_depth * (operand.turned ? row_bytes : 2);
    }
    return operand;
  }

  /// Loads `count` lines of the matrix from (`line`, `k`), to the tile's line `place` in `part`.
  __device__ __forceinline__ void load(std::byte* tile, int part, int place, int count, int line,
                                       int k, Barrier& landed) const {
#pragma unroll 1
    for (int i = 0; i < count; i += box_lines) {
      load_box(tile + part * part_bytes + 2 * (place + i) * box_depth, map, turned ? k : line + i,
               turned ? line + i : k, landed, false);
    }
  }
};

/// kOtherBytes of shared memory follow the slots, and are the kernel's own.
template <class T, int kTileLines, int kBlockRows, int kOtherBytes>
struct Mainloop {
  using Element = T;
  static constexpr int kLines = kTileLines;
  static constexpr int kRows = kBlockRows;
  static constexpr int kSlabs = kLines / kSlabLines / kConsumers;
  static constexpr int kLinesBytes = 2 * kLines * kDepth;
  static constexpr int kSlotBytes = kLinesBytes + 2 * kRows * kDepth;
  static constexpr int kSlots = (shared_bytes_of(Backend::kHopper) - kOtherBytes) / kSlotBytes;
  static constexpr int kRingBytes = kSlots * kSlotBytes;
  static constexpr int kSharedBytes = kRingBytes + kOtherBytes;

  static_assert(kSlotBytes % 1024 == 0, "the swizzle repeats every 1024 bytes");

  using Position = Cursor<kSlots>;
  using Sums = float[kSlabs][kRows / 2];

  const Operand& lines;
  const Operand& rows;
  std::byte* shared;
  Ring<kSlots>& ring;

  /// Called by all threads.
  __device__ __forceinline__ void start() const {
    if (threadIdx.x == 0) {
      prefetch(lines.map);
      prefetch(rows.map);
      ring.init(1);
      ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    }
    __syncthreads();
    ptx::wait_for_previous_kernel();
  }

  /// The producer warp's part of a step. All its lanes call `load(lines, rows, barrier)`.
  template <class Load>
  __device__ __forceinline__ void fill(Position& position, const Load& load) const {
    if (threadIdx.x % kWarpThreads == 0) ring.claim(position, kSlotBytes);
    __syncwarp();
    std::byte* slot = shared + position.slot * kSlotBytes;
    load(slot, slot + kLinesBytes, ring.full[position.slot]);
    position.advance();
  }

  /// A consumer's part of a job of at least one step. `meanwhile` runs behind its first MMAs.
  template <class Meanwhile>
  __device__ __forceinline__ void multiply(int consumer, int steps, Position& position, Sums& sums,
                                           const Meanwhile& meanwhile) const {
    const auto run = [&](auto turned_lines, auto turned_rows) {
      issue<turned_lines(), turned_rows()>(consumer, position, false, sums);
      meanwhile();
#pragma unroll 1
      for (int step = 1; step < steps; ++step) {
        const int previous = position.slot;
        position.advance();
        issue<turned_lines(), turned_rows()>(consumer, position, true, sums);
        ptx::wgmma_wait<1>();
        release(previous);
      }
      ptx::wgmma_wait<0>();
#pragma unroll
      for (auto& slab : sums) ptx::pin(slab);
    };
    const auto with = [&](auto turned_lines) {
      rows.turned ? run(turned_lines, std::true_type{}) : run(turned_lines, std::false_type{});
    };
    lines.turned ? with(std::true_type{}) : with(std::false_type{});
    release(position.slot);
    position.advance();
  }

  template <bool kTurnedLines, bool kTurnedRows>
  __device__ __forceinline__ void issue(int consumer, Position position, bool accumulate,
                                        Sums& sums) const {
    ring.wait(position);
    const std::byte* slot = shared + position.slot * kSlotBytes;
    const auto a =
        ptx::Descriptor::at(slot + consumer * kSlabs * lines.slab_bytes, lines.descriptor);
    const auto b = ptx::Descriptor::at(slot + kLinesBytes, rows.descriptor);
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < kDepth / 16; ++k) {
#pragma unroll
      for (int i = 0; i < kSlabs; ++i) {
        ptx::wgmma<T, kTurnedLines, kTurnedRows>(sums[i],
                                                 a + (lines.offsets[k] + i * lines.slab_bytes),
                                                 b + rows.offsets[k], accumulate || k > 0);
      }
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void release(int slot) const {
    if (threadIdx.x % kGroupThreads == 0) ring.empty[slot].arrive();
  }
};

/// Calls `launcher(T{}, rows)`, with the block's rows as a constant.
template <int kRows = kSmallestBlockSide, class Launcher>
void visit_block(DType dtype, int64_t rows, const Launcher& launcher) {
  if (rows == kRows) {
    visit_narrow(dtype,
                 [&](auto element) { launcher(element, std::integral_constant<int, kRows>{}); });
  } else if constexpr (kRows < kLargestBlockSide) {
    visit_block<2 * kRows>(dtype, rows, launcher);
  }
}

}  // namespace thinly::cuda::block
