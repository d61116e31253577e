// y = x w^T + bias for a block weight on Hopper. hopper_mainloop.cuh has the layout and the roles.
//
// Blocks are persistent. Each first sorts the block rows by length, and then takes its jobs of the
// LinearSchedule. A consumer sends its sums out in pieces of 64 tokens by up to 64 features,
// through two buffers of its own. One barrier of its warpgroup says that the TMA has read a buffer,
// and another that it is written. Meanwhile the producer fills the ring for the next job.
#include "cuda/block/hopper_mainloop.cuh"
#include "cuda/block/schedule.h"
#include "cuda/pipeline/bias.cuh"
#include "cuda/pipeline/ranking.cuh"

namespace thinly::cuda::block {
namespace {

constexpr int kLines = HopperTile::kLinearLines;
constexpr int kPieceBytes = kSlabLines * kBoxRowBytes;
constexpr int kStagingBytes = kConsumers * 2 * kPieceBytes;
constexpr int kOtherBytes = kStagingBytes + 2048;

/// More rows than this give so many jobs that their lengths even out unsorted.
constexpr int kMostSorted = 256;

struct Arguments {
  Operand lines;
  Operand rows;
  CUtensorMap y;
  bool y_row_major;
  Pattern pattern;
  VectorView bias;
  LinearSchedule schedule;
  int piece_shift;  ///< A block is so many powers of two deeper than a box.
};

template <class Loop>
class LinearBlock {
  using T = typename Loop::Element;
  static constexpr int kRows = Loop::kRows;
  static constexpr int kPieceRows = smaller(kRows, 64);

  struct Shared {
    std::byte pieces[kConsumers][2][kPieceBytes];
    float bias[kConsumers][kRows];
    Ring<Loop::kSlots> ring;
    uint8_t order[kMostSorted];
  };
  static_assert(sizeof(Shared) <= kOtherBytes);

  struct Job {
    int row;
    int token;
    int64_t first;
    int boxes;  ///< Along the depth.
  };

 public:
  __device__ __forceinline__ LinearBlock(const Arguments& arguments, std::byte* shared)
      : args_(arguments),
        own_(*reinterpret_cast<Shared*>(shared + Loop::kRingBytes)),
        loop_{arguments.lines, arguments.rows, shared, own_.ring} {
    if (threadIdx.x == 0) prefetch(args_.y);
    loop_.start();
    if (args_.schedule.rows <= kMostSorted) sort_rows();
  }

  __device__ __forceinline__ void produce() {
    const Pattern& pattern = args_.pattern;
    const int lane = threadIdx.x % kWarpThreads;
    const int depth = args_.lines.box_depth;
    const int width = static_cast<int>(pattern.block_cols);
    const int step_boxes = kDepth / depth;
    typename Loop::Position position;
    for_each_job([&](const Job& job) {
      // Each lane looks up one of the next 32 boxes, and later loads it.
      for (int done = 0; done < max(job.boxes, 1); done += kWarpThreads) {
        const int box = done + lane;
        const int k = (box & ((1 << args_.piece_shift) - 1)) * depth;
        int col = outside(pattern);
        int source = static_cast<int>(pattern.kept);
        if (box < job.boxes) {
          const int64_t block = job.first + (box >> args_.piece_shift);
          col = pattern.column_indices[block] * width + k;
          source = static_cast<int>(source_of(pattern, block));
        }
        const int last = smaller(max(job.boxes, 1) - done, kWarpThreads);
        for (int first = 0; first < last; first += step_boxes) {
          loop_.fill(position, [&](std::byte* lines, std::byte* rows, Barrier& landed) {
            const int part = lane - first;
            if (part < 0 || part >= step_boxes) return;
            const bool turned = args_.rows.turned;
            args_.lines.load(lines, part, 0, kLines, job.token, col, landed);
            args_.rows.load(rows, part, 0, kRows, turned ? 0 : source * kRows,
                            turned ? source * width + k : k, landed);
          });
        }
      }
    });
  }

  __device__ __forceinline__ void consume(int consumer) {
    const int thread = threadIdx.x % kGroupThreads;
    typename Loop::Position position;
    for_each_job([&](const Job& job) {
      typename Loop::Sums sums;
      const int feature = job.row * kRows + thread;
      const int steps = max(ceil_div(job.boxes * args_.lines.box_depth, kDepth), 1);
      uint32_t bias = 0;
      loop_.multiply(consumer, steps, position, sums, [&] {
        if (thread < kRows && feature < args_.bias.size) bias = raw_bias(args_.bias, feature);
      });
      if (thread < kRows) own_.bias[consumer][thread] = widen_bias(args_.bias.dtype, bias);
      args_.y_row_major ? send<true>(consumer, job, sums) : send<false>(consumer, job, sums);
    });
    if (thread == 0) drain_stores();
  }

 private:
  __device__ __forceinline__ void sort_rows() {
    const int rows = args_.schedule.rows;
    const int64_t* offsets = args_.pattern.row_offsets;
    const bool present = threadIdx.x < rows;
    const int rank =
        rank_by_length<kMostSorted>(reinterpret_cast<uint32_t*>(own_.pieces), rows,
                                    present ? offsets[threadIdx.x + 1] - offsets[threadIdx.x] : 0);
    if (present) own_.order[rank] = threadIdx.x;
    __syncthreads();
  }

  template <class Body>
  __device__ __forceinline__ void for_each_job(const Body& body) const {
    const LinearSchedule& schedule = args_.schedule;
#pragma unroll 1
    for (int round = 0;; ++round) {
      const int index = LinearSchedule::dealt(round, blockIdx.x, gridDim.x);
      if (index >= schedule.jobs()) return;
      const auto [rank, tile] = schedule.job(index);
      const int row = schedule.rows <= kMostSorted ? own_.order[rank] : rank;
      const int64_t first = args_.pattern.row_offsets[row];
      const int blocks = static_cast<int>(args_.pattern.row_offsets[row + 1] - first);
      body(Job{row, tile * kLines, first,
               static_cast<int>(ptx::uniform(blocks << args_.piece_shift))});
    }
  }

  __device__ __forceinline__ static void sync(int consumer) {
    consumer == 0 ? ptx::sync_group<1, kGroupThreads>() : ptx::sync_group<2, kGroupThreads>();
  }

  template <bool kRowMajor>
  __device__ __forceinline__ void send(int consumer, const Job& job,
                                       const typename Loop::Sums& sums) {
    constexpr int kSlabPieces = kRows / kPieceRows;
    const int thread = threadIdx.x % kGroupThreads;
#pragma unroll
    for (int i = 0; i < Loop::kSlabs * kSlabPieces; ++i) {
      std::byte* piece = own_.pieces[consumer][i % 2];
      const int top = i % kSlabPieces * kPieceRows;
      if (thread == 0) ptx::cp_async_bulk_wait_group_read(ptx::n32_t<1>{});
      sync(consumer);
      write<kRowMajor>(piece, sums[i / kSlabPieces] + top / 2, own_.bias[consumer] + top);
      // The TMA reads through another proxy than the one that these stores took.
      ptx::fence_proxy_async(ptx::space_shared);
      sync(consumer);
      if (thread == 0) {
        const int token = job.token + (consumer * Loop::kSlabs + i / kSlabPieces) * kSlabLines;
        const int feature = job.row * kRows + top;
        store_box(args_.y, kRowMajor ? token : feature, kRowMajor ? feature : token, piece);
        ptx::cp_async_bulk_commit_group();
      }
    }
  }

  template <bool kRowMajor>
  __device__ __forceinline__ static void write(std::byte* piece, const float* sums,
                                               const float* bias) {
    constexpr int kRowBytes = kRowMajor ? 2 * kPieceRows : kBoxRowBytes;
    const int warp = threadIdx.x % kGroupThreads / kWarpThreads;
    const int lane = threadIdx.x % kWarpThreads;
    const int tokens = 2 * warp + lane / 8 % 2;
#pragma unroll
    for (int first = 0; first < kPieceRows / 8; first += 2) {
      uint32_t matrices[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 added = reinterpret_cast<const float2*>(bias)[4 * (first + i / 2) + lane % 4];
        const float* pair = sums + 4 * first + 2 * i;
        matrices[i] = ptx::pack_pair<T>(pair[0] + added.x, pair[1] + added.y);
      }
      // Both count in eights.
      const int features = first + lane / 16;
      const int start = (8 * (kRowMajor ? tokens : features) + lane % 8) * kRowBytes;
      const int chunk = (kRowMajor ? features : tokens) ^ start / kBoxRowBytes % (kRowBytes / 16);
      ptx::store_matrices<!kRowMajor>(ptx::shared_address(piece) + start + 16 * chunk, matrices);
    }
  }

  const Arguments& args_;
  Shared& own_;
  const Loop loop_;
};

template <class Loop>
__global__ __launch_bounds__(kThreads,
                             1) void linear_kernel(const __grid_constant__ Arguments args) {
  LinearBlock<Loop> block(args, ptx::shared_memory());
  const int warp = ptx::uniform(threadIdx.x / kWarpThreads);
  if (warp / kGroupWarps == kConsumers) {
    ptx::shrink_registers<56>();
    if (warp % kGroupWarps == 0) block.produce();
  } else {
    ptx::grow_registers<224>();
    block.consume(warp / kGroupWarps);
  }
}

}  // namespace

void hopper_linear(const Context& context, const Task& task, const LinearCall& call) {
  const Pattern& pattern = call.pattern;
  const int height = static_cast<int>(pattern.block_rows);
  const int width = static_cast<int>(pattern.block_cols);
  const int depth = smaller(width, kDepth);
  const DType dtype = call.x.dtype;
  // The blocks, one below or beside the other.
  const MatrixView values =
      pattern.column_major_blocks
          ? MatrixView::row_major(call.values.data, dtype, pattern.kept * width, height).t()
          : MatrixView::row_major(call.values.data, dtype, pattern.kept * height, width);
  const bool row_major = storage_of(call.y) == Storage::kRowMajor;
  const int piece_rows = smaller(height, 64);
  const Arguments arguments = {
      Operand::of(call.x, kLines, kLines, depth),
      Operand::of(values, height, height, depth),
      row_major ? tensor_map(call.y, kSlabLines, piece_rows) : tensor_map(call.y.t(), piece_rows),
      row_major,
      pattern,
      call.bias,
      LinearSchedule::of(index_rows(pattern), ceil_div(call.x.rows, kLines),
                         2 * kLines * pattern.cols),
      width > kDepth ? 1 : 0};
  const int blocks = smaller(arguments.schedule.jobs(), task.target.multiprocessors);
  visit_block(dtype, height, [&]<class T>(T, auto rows) {
    using Loop = Mainloop<T, kLines, rows(), kOtherBytes>;
    launch<linear_kernel<Loop>>(context, {blocks, kThreads, Loop::kSharedBytes}, arguments);
  });
}

}  // namespace thinly::cuda::block
