// Copies rows of bytes into longer, aligned ones that end in zeros. A thread writes one vector.
#include "cuda/backend.h"
#include "cuda/dense/launchers.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/vectors.cuh"
#include "cuda/runtime.h"
#include "formats/groups.h"

namespace thinly::cuda {
namespace {

constexpr int kThreads = 256;

struct Arguments {
  ByteRows from;
  uint4* to;
  int64_t row_vectors;
};

/// Where a thread's vector lies in its matrix.
struct Spot {
  int64_t row;
  int64_t vector;

  __device__ __forceinline__ static Spot of(const Arguments& args, int64_t block) {
    const int64_t index = block * kThreads + threadIdx.x;
    return {index / args.row_vectors, index % args.row_vectors};
  }
};

template <class Word>
__device__ __forceinline__ void pad_vector(const Arguments& args, int64_t row, int64_t vector) {
  constexpr int kWords = kVectorBytes / sizeof(Word);
  if (row >= args.from.rows) return;
  const int64_t start = vector * kVectorBytes;
  const auto* from = reinterpret_cast<const Word*>(args.from.row(row) + start);
  const int64_t present = (args.from.bytes - start) / int{sizeof(Word)};
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    if (i < present) words[i * 4 / kWords] |= uint32_t{from[i]} << 8 * (i * sizeof(Word) % 4);
  }
  args.to[row * args.row_vectors + vector] = {words[0], words[1], words[2], words[3]};
}

template <class Word>
__global__ __launch_bounds__(kThreads) void pad_rows_kernel(
    const __grid_constant__ Arguments args) {
  const Spot spot = Spot::of(args, blockIdx.x);
  ptx::wait_for_previous_kernel();
  pad_vector<Word>(args, spot.row, spot.vector);
}

struct GroupArguments {
  Arguments all;
  BusyRows busy;
  int64_t group_rows;
  int slices;  ///< The sets of blocks among which the groups are dealt out.
};

/// A thread writes the same vector of each busy group of its slice. A warp looks at 32 at once.
template <class Word>
__global__ __launch_bounds__(kThreads) void pad_groups_kernel(
    const __grid_constant__ GroupArguments args) {
  const sparse::Groups& groups = args.busy.groups;
  const Spot spot = Spot::of(args.all, blockIdx.x / args.slices);
  ptx::wait_for_previous_kernel();
  for (int base = blockIdx.x % args.slices; base < groups.count;
       base += kWarpThreads * args.slices) {
    const int own = base + threadIdx.x % kWarpThreads * args.slices;
    const bool has_tokens =
        own < groups.count && sparse::GroupTokens::of(groups.ends, own, args.busy.tokens).count > 0;
    for (uint32_t left = __ballot_sync(~0U, has_tokens); left != 0; left &= left - 1) {
      const int group = base + (__ffs(static_cast<int>(left)) - 1) * args.slices;
      pad_vector<Word>(args.all, group * args.group_rows + spot.row, spot.vector);
    }
  }
}

}  // namespace

void pad_rows(const Context& context, const ByteRows& from, std::byte* to, int64_t bytes,
              const BusyRows& busy) {
  const Arguments all = {from, reinterpret_cast<uint4*>(to), bytes / kVectorBytes};
  const auto launch_for = [&]<class Word>(Word) {
    if (busy.groups.count == 0) {
      const LaunchShape shape = {ceil_div(from.rows * all.row_vectors, kThreads), kThreads};
      return launch<pad_rows_kernel<Word>>(context, shape, all);
    }
    const int64_t rows = from.rows / busy.groups.count;
    const int64_t blocks = ceil_div(round_up(rows, busy.tile_rows) * all.row_vectors, kThreads);
    const int64_t slices =
        smaller(ceil_div(8 * int64_t{current_target().multiprocessors}, blocks), busy.groups.count);
    launch<pad_groups_kernel<Word>>(context, {blocks * slices, kThreads},
                                    GroupArguments{all, busy, rows, static_cast<int>(slices)});
  };
  from.bytes % 4 == 0 ? launch_for(uint32_t{}) : launch_for(uint8_t{});
}

}  // namespace thinly::cuda
