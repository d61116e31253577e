// y = x w^T + bias on Hopper, for a fixed 2:4 weight in 16 bits or FP8 that is read where it lies.
// in_place_mainloop.cuh has the data layout.
//
// Wide tiles of the whole depth run in the persistent kernel of hopper_product.cuh. The kernel here
// has one job for each cluster, whose blocks may split its depth. Two blocks of a narrow tile fit
// on a multiprocessor, so the next product can begin to fetch while this one ends.
//
// Roles. The first warpgroups are the consumers, and one thread after them produces. For a few
// tokens in FP8 the consumers first round x themselves, while the weights are on their way.
//
// Barriers. The consumers put their sums where the ring was. After the cluster's first barrier each
// block adds up a share of the tile from all parts, in their order, and writes it. The second keeps
// every block alive while the others read it.
#pragma once

#include "cuda/two_four/hopper_product.cuh"
#include "cuda/two_four/in_place_mainloop.cuh"
#include "cuda/two_four/token_rounding.cuh"

namespace thinly::cuda::two_four::in_place {

struct JobArguments {
  Operands operands;
  MutableMatrixView y;
  bool y_row_major;
};

template <class S>
struct JobConfig : S {
  static constexpr int kThreads = S::kConsumerThreads + (S::kNarrow ? kWarpThreads : kGroupThreads);
  static constexpr int kConsumerWarps = S::kConsumerThreads / kWarpThreads;
  static constexpr int kBlocks = S::kNarrow ? 2 : 1;
  static constexpr int kTailBytes = S::kNarrow ? 1024 : 2048;

  /// The system takes a kilobyte for each block.
  static constexpr int kRoom = (hopper::kBlockSharedBytes + 1024) / kBlocks - 1024 - kTailBytes;
  static constexpr int kSlots = hopper::most_slots<S>(kRoom);
  static constexpr int kSharedBytes = S::loop_bytes(kSlots) + kTailBytes;

  /// A part of a sum. Reading from other blocks is slow, at 20 bytes a nanosecond, and the tensor
  /// core's own sums in FP8 are hardly more exact than a half.
  using Part = std::conditional_t<S::kFp8 && S::kTokens >= 16, Half, float>;
  static constexpr int kRun = kVectorElements<Part>;

  /// A token's sums, padded so that a warp's stores fall into different banks.
  static constexpr int kPitch = S::kRows + kRun;
  static_assert((S::kTokens + 4) * kPitch * sizeof(Part) <= kSlots * S::kSlotBytes);
};

template <class C>
class JobBlock {
  using Loop = Mainloop<C>;

  struct Tail {
    Ring<C::kSlots> ring;
    float token_scales[C::kTokens];
    uint32_t largest[C::kConsumerWarps];
  };
  static_assert(sizeof(Tail) <= C::kTailBytes);

  using Part = typename C::Part;
  static constexpr int kRun = C::kRun;
  static constexpr int kRuns = C::kRows / kRun;
  static constexpr int kTokensAtOnce = C::kConsumerThreads / kRuns;

 public:
  __device__ __forceinline__ JobBlock(const JobArguments& arguments, std::byte* shared)
      : args_(arguments),
        schedule_(arguments.operands.schedule),
        sums_(reinterpret_cast<Part*>(shared)),
        tail_(*reinterpret_cast<Tail*>(shared + C::kSharedBytes - C::kTailBytes)),
        loop_(arguments.operands, shared, tail_.ring) {
    loop_.start();
  }

  /// Under groups, the launch has blocks for the most jobs that there can be.
  __device__ __forceinline__ bool has_job() const { return loop_.first_job() < loop_.jobs(); }

  __device__ __forceinline__ void produce() {
    typename Loop::Position position;
    if (threadIdx.x == C::kConsumerThreads) loop_.load(loop_.first_job(), position);
    __syncwarp();
    if (schedule_.cluster() > 1) {
      meet_cluster();
      meet_cluster();
    }
  }

  __device__ __forceinline__ void consume(int consumer) {
    const Operands& operands = args_.operands;
    const auto corner = loop_.corner(loop_.first_job());
    const int feature = corner.slab * kRecordSide + threadIdx.x % kRuns * kRun;
    ptx::wait_for_previous_kernel();
    // Each thread fetches a few of the epilogue's constants, and holds them behind the MMAs.
    const int row = smaller<int>(corner.row + threadIdx.x % C::kRows, operands.rows - 1);
    const uint32_t bias = operands.bias.data != nullptr ? raw_bias(operands.bias, row) : 0;
    const float row_scale = C::kFp8 ? operands.row_scales[row] : 1;
    const int own_token = smaller<int>(corner.token + threadIdx.x, operands.tokens - 1);
    const float token_scale = C::kFp8 && !C::kRounds ? operands.token_scales[own_token] : 1;
    if constexpr (C::kRounds) {
      operands.unrounded_x.dtype == DType::kFloat16 ? round_x<Half>() : round_x<BFloat16>();
    }

    typename Loop::Position position;
    typename Loop::Sums sums;
    loop_.accumulate(consumer, corner, position, sums);

    ptx::sync_group<1, C::kConsumerThreads>();
    put(sums[0]);
    constants()[threadIdx.x] =
        threadIdx.x < C::kRows ? row_scale : widen_bias(operands.bias.dtype, bias);
    if (!C::kRounds && threadIdx.x < C::kTokens) tail_.token_scales[threadIdx.x] = token_scale;
    ptx::sync_group<1, C::kConsumerThreads>();
    if (schedule_.cluster() > 1) meet_cluster();
    if (feature < operands.features) add_up(corner.token, corner.end, feature);
    if (schedule_.cluster() > 1) meet_cluster();
  }

 private:
  /// The rows' scales and then their bias, behind the sums.
  __device__ __forceinline__ float* constants() const {
    return reinterpret_cast<float*>(sums_ + C::kTokens * C::kPitch);
  }

  /// The parts count in a power of two that brings any sum into a half's range: a chunk adds at
  /// most 128 * 448 * 448. `sign` -1 gives the inverse.
  __device__ __forceinline__ float unit(int sign = 1) const {
    const int exponent = 9 + 32 - __clz(args_.operands.chunks - 1);
    return std::is_same_v<Part, Half> ? bit_cast<float>((127 + sign * exponent) << 23) : 1;
  }

  /// Warps share out the tokens. Each token's scale needs its whole row, but only this block's part
  /// of the depth is rounded.
  template <class T>
  __device__ __forceinline__ void round_x() {
    constexpr int kInFlight = 8;
    const MatrixView& x = args_.operands.unrounded_x;
    const int cols = static_cast<int>(x.cols);
    const int shift = 32 - __clz(args_.operands.tokens - 1);
    const int warp = threadIdx.x / kWarpThreads;
    const int token = warp & ((1 << shift) - 1);
    const int start = 8 * ((warp >> shift) * kWarpThreads + threadIdx.x % kWarpThreads);
    const int stride = 8 * C::kConsumerThreads >> shift;
    const T* row = &at<T>(x, smaller(token, args_.operands.tokens - 1), 0);

    Largest<T> largest;
#pragma unroll 1
    for (int col = start; col < cols; col += kInFlight * stride) {
      Eight<T> runs[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        runs[i] = col + i * stride < cols ? Eight<T>::at(row + col + i * stride) : Eight<T>{};
      }
#pragma unroll
      for (const Eight<T>& run : runs) largest.see(run);
    }
    tail_.largest[warp] = largest.of_warp();
    ptx::sync_group<1, C::kConsumerThreads>();
    const uint32_t other = tail_.largest[(threadIdx.x << shift | token) % 8];
    const Scaling scaling = token_scaling(__reduce_max_sync(~0U, other));
    if (start == 0) tail_.token_scales[token] = scaling.scale;

    const Span span = loop_.chunks();
    const int first = span.first * kChunkCols;
#pragma unroll 4
    for (int col = start; col < span.size() * kChunkCols; col += stride) {
      const Eight<T> run = first + col < cols ? Eight<T>::at(row + first + col) : Eight<T>{};
      const int place = col / kBoxRowBytes * C::kBoxBytes + token * kBoxRowBytes +
                        (col % kBoxRowBytes ^ token * kVectorBytes);
      *reinterpret_cast<uint2*>(loop_.resident_x() + place) = rounded(run, scaling);
    }
    ptx::fence_proxy_async(ptx::space_shared);
    ptx::sync_group<1, C::kConsumerThreads>();
  }

  __device__ __forceinline__ void put(const float (&sums)[C::kTokens / 2]) {
    const int lane = threadIdx.x % kWarpThreads;
    Part* rows = sums_ + threadIdx.x / kWarpThreads * 16;
    if constexpr (std::is_same_v<Part, Half>) {
      const float factor = unit(-1);
      const Part* mine = rows + (lane / 16 * 8 + lane % 8) * C::kPitch + lane / 8 % 2 * 8;
#pragma unroll
      for (int i = 0; i < C::kTokens / 16; ++i) {
        const auto pair = [&](int j) {
          return ptx::pack_pair<Half>(sums[8 * i + j] * factor, sums[8 * i + j + 1] * factor);
        };
        ptx::store_matrices<true>(ptx::shared_address(mine + 16 * i * C::kPitch),
                                  {pair(0), pair(2), pair(4), pair(6)});
      }
    } else {
      Part* mine = rows + lane % 4 * 2 * C::kPitch + lane / 4;
#pragma unroll
      for (int i = 0; i < C::kTokens / 2; ++i) {
        mine[(i / 4 * 8 + i % 2) * C::kPitch + i / 2 % 2 * 8] = sums[i];
      }
    }
  }

  /// A thread takes a run of features. Remote loads take long, so it has several in flight.
  __device__ __forceinline__ void add_up(int first_token, int end, int feature) {
    constexpr int kBatch = smaller(ceil_div(C::kTokens / 2, kTokensAtOnce), C::kNarrow ? 1 : 4);
    constexpr int kPartsAtOnce = C::kNarrow ? kMostCluster : C::kTall ? 2 : 4;
    const int parts = schedule_.parts;
    const int stride = parts * kTokensAtOnce;
    const int tokens = smaller(C::kTokens, end - first_token);
    const int side = loop_.rank() & (schedule_.sharers() - 1);
    const int own = schedule_.part(loop_.rank());
    const int start = threadIdx.x % kRuns * kRun;
    const auto scales = Run<float, kRun>::at(constants() + start);
    const auto bias = Run<float, kRun>::at(constants() + C::kRows + start);
    // Blocks take turns token by token, so that they have equal shares of a few.
#pragma unroll 1
    for (int first = threadIdx.x / kRuns * parts + own; first < tokens; first += kBatch * stride) {
      float total[kBatch][kRun] = {};
#pragma unroll 1
      for (int early = 0; early < parts; early += kPartsAtOnce) {
        Run<Part> runs[kPartsAtOnce][kBatch] = {};
#pragma unroll
        for (int j = 0; j < kPartsAtOnce && early + j < parts; ++j) {
          Part* local = sums_ + start;
          const int rank = (early + j) * schedule_.sharers() + side;
          const Part* part = ptx::generic(early + j == own ? local : ptx::in_block(local, rank));
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            const int token = first + i * stride;
            if (token < tokens) runs[j][i] = Run<Part>::at(part + token * C::kPitch);
          }
        }
#pragma unroll
        for (int j = 0; j < kPartsAtOnce && early + j < parts; ++j) {
#pragma unroll
          for (int i = 0; i < kBatch * kRun; ++i) {
            total[i / kRun][i % kRun] += runs[j][i / kRun][i % kRun] * unit();
          }
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float scale =
            C::kFp8 ? tail_.token_scales[smaller(first + i * stride, tokens - 1)] : 1;
#pragma unroll
        for (int j = 0; j < kRun; ++j) total[i][j] = total[i][j] * scale * scales[j] + bias[j];
      }
      write(first_token + first, stride, first_token + tokens, feature, total);
    }
  }

  /// A run of features of the tokens that lie `stride` apart, up to `end`.
  template <int kBatch>
  __device__ __forceinline__ void write(int token, int stride, int end, int feature,
                                        const float (&total)[kBatch][kRun]) const {
    const MutableMatrixView& y = args_.y;
    if (args_.y_row_major && feature + kRun <= args_.operands.features) {
      uint16_t* to = static_cast<uint16_t*>(y.data) + (token * y.row_stride + feature);
#pragma unroll
      for (int i = 0; i < kBatch; ++i, to += stride * y.row_stride) {
        const Packed run =
            y.dtype == DType::kFloat16 ? pack<Half>(total[i]) : pack<BFloat16>(total[i]);
        if (token + i * stride < end) *reinterpret_cast<Packed*>(to) = run;
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kRun * kBatch; ++i) {
      const int row = token + i / kRun * stride;
      const int col = feature + i % kRun;
      if (row < end && col < args_.operands.features) {
        thinly::write({y.data, y.dtype}, row * y.row_stride + col * y.col_stride,
                      total[i / kRun][i % kRun]);
      }
    }
  }

  using Packed = std::conditional_t<kRun == 8, uint4, uint2>;

  template <class T>
  __device__ __forceinline__ static Packed pack(const float (&run)[kRun]) {
    const auto pair = [&](int i) { return ptx::pack_pair<T>(run[i], run[i + 1]); };
    if constexpr (kRun == 8) {
      return {pair(0), pair(2), pair(4), pair(6)};
    } else {
      return {pair(0), pair(2)};
    }
  }

  const JobArguments& args_;
  const Schedule& schedule_;
  Part* sums_;
  Tail& tail_;
  Loop loop_;
};

template <class C>
__global__ __launch_bounds__(C::kThreads,
                             C::kBlocks) void job(const __grid_constant__ JobArguments args) {
  JobBlock<C> block(args, ptx::shared_memory());
  if (!block.has_job()) return;
  const int warp = ptx::uniform(threadIdx.x / kWarpThreads);
  if (warp >= C::kConsumerWarps) {
    if constexpr (!C::kNarrow) ptx::shrink_registers<40>();
    block.produce();
  } else {
    if constexpr (!C::kNarrow) ptx::grow_registers<C::kTall ? 152 : 232>();
    block.consume(warp / kGroupWarps);
  }
}

template <class Operand, int kTile = 0>
void launch_tile(const Context& context, const Operands& operands, int tile,
                 const MutableMatrixView& y) {
  if constexpr (kTile < kTiles.size()) {
    using S = Shape<Operand, kTile>;
    if (tile != kTile) return launch_tile<Operand, kTile + 1>(context, operands, tile, y);
    const Schedule& schedule = operands.schedule;
    const bool row_major = size_of(y.dtype) == 2 && storage_of(y) == Storage::kRowMajor;
    if constexpr (S::kTile.may_persist()) {
      if (row_major && schedule.parts == 1) {
        return visit_narrow(y.dtype, [&]<class T>(T) {
          if constexpr (S::kFp8 || std::is_same_v<T, Operand>) {
            hopper::launch_shape<Shape<Operand, kTile, T>>(context, operands, y,
                                                           operands.groups > 0);
          }
        });
      }
    }
    if constexpr (S::kFp8 || !S::kRounds) {
      using C = JobConfig<S>;
      const LaunchShape shape = {int64_t{schedule.jobs()} * schedule.cluster(), C::kThreads,
                                 C::kSharedBytes, schedule.cluster()};
      launch<job<C>>(context, shape, JobArguments{operands, y, row_major});
    }
  }
}

template <class Operand>
void launch_product(const Context& context, const Operands& operands, int tile,
                    const MutableMatrixView& y) {
  launch_tile<Operand>(context, operands, tile, y);
}

}  // namespace thinly::cuda::two_four::in_place
