// One pass that readies an input or a gradient for the products that read it: its FP8 form and that
// form's transpose, its MVUE sample, and its column sums, each if wanted.
//
// A block covers 128 tokens by 128 features, and a thread 8 by 8 of those in registers. A warp is 4
// threads down by 8 across, so that the FP8 forms go straight out in whole sectors either way. The
// sample and the sums pass through shared memory, behind one barrier. A matrix that comes packed
// gives those two, and its FP8 form stays packed. With few tokens, one more row of blocks takes the
// whole sums, which spares the host the launch that adds up their parts.
#pragma once

#include "cuda/backend.h"
#include "cuda/dense/launchers.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime.h"
#include "cuda/two_four/launchers.h"
#include "cuda/two_four/read_maxima.cuh"
#include "cuda/two_four/register_block.cuh"
#include "cuda/two_four/staged_record.cuh"
#include "formats/mvue_rule.h"

namespace thinly::cuda::two_four {

inline constexpr int kPrepareSide = PartialSums::kTokens;
inline constexpr int kPrepareThreads = 256;
inline constexpr int kMostSummedAtOnce = 4 * kPrepareSide;

struct PrepareArguments {
  MatrixView matrix;
  PassMaxima pass;       ///< For FP8. Null with a small matrix.
  fp8::Outputs outputs;  ///< Outside FP8, `sampled_t` holds the matrix's own type and no scale.
  Storage storage = Storage::kOther;
  float* partial_sums = nullptr;
  const void* metadata = nullptr;  ///< Of a packed matrix, whose values `matrix` then points to.
  fp8::Packed rounded = {};        ///< Optional: that matrix in FP8.

  static PrepareArguments of(const Packed& from, const float* maxima, const fp8::Outputs& outputs) {
    return {.matrix = {from.values, from.dtype, from.rows, from.cols},
            .pass = {maxima},
            .outputs = outputs,
            .metadata = from.metadata};
  }
};

/// `rounded` is the block at (token, feature), four elements to a word.
__device__ __forceinline__ void write_fp8(const uint32_t (&rounded)[kBlock][2],
                                          const Scaling& scaling, const fp8::Outputs& outputs,
                                          int token, int feature) {
  const auto write = [&](const fp8::Matrix& to, int row, int col, const auto& word) {
    if (to.data == nullptr) return;
    scaling.publish(to.scale);
    const int64_t stride = fp8::row_bytes(to.cols);
    const int rows = static_cast<int>(to.rows) - row;
    auto* line = static_cast<uint8_t*>(to.data) + row * stride + col;
#pragma unroll
    for (int r = 0; r < kBlock; ++r, line += stride) {
      if (r < rows) *reinterpret_cast<uint2*>(line) = {word(r, 0), word(r, 1)};
    }
  };
  write(outputs.plain, token, feature, [&](int r, int half) { return rounded[r][half]; });
  write(outputs.transpose, feature, token,
        [&](int c, int half) { return column_bytes(rounded, c, half); });
}

/// Stages the sample of column `c` of `block`, as row `r` of the 8x8 block at (row, col).
template <class T, class Kept>
__device__ __forceinline__ void stage_column(const RegisterBlock<T>& block, int c, uint32_t random,
                                             const Scaling& scaling, StagedRecord<Kept>& record,
                                             int row, int col, int r) {
  const auto group = [&](int g) {
    const auto element = [&](int e) { return widen(block(4 * g + e, c)); };
    return mvue::sample_group<float>({element(0), element(1), element(2), element(3)},
                                     random >> (16 * g) & 0xFFFFU);
  };
  const auto [early, early_positions] = group(0);
  const auto [late, late_positions] = group(1);
  const uint32_t positions = early_positions + 16 * late_positions;
  if constexpr (sizeof(Kept) == 1) {
    record.put(row, col, r, scaling.round(early[0], early[1], late[0], late[1]), positions);
  } else if constexpr (sizeof(Kept) == 2) {
    const uint2 four = {ptx::pack_pair<T>(early[0], early[1]), ptx::pack_pair<T>(late[0], late[1])};
    record.put(row, col, r, four, positions);
  } else {
    record.put(row, col, r, float4{early[0], early[1], late[0], late[1]}, positions);
  }
}

template <class T, class Kept>
__device__ __forceinline__ void stage_sample(RegisterBlock<T> block, const mvue::Draw& draw,
                                             const Scaling& scaling, unsigned token,
                                             unsigned feature, StagedRecord<Kept>& record) {
  const int64_t seed = *draw.seed;
  // Fully unrolled, the sixteen draws would interleave and run out of registers.
#pragma unroll 1
  for (unsigned first = 0; first < kBlock; first += 4, block.drop_four_columns()) {
    const auto random = mvue::random_words(seed, draw.stream, token, feature + first);
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      // Never taken. Without a branch between them, ptxas interleaves the columns and runs out of
      // predicate registers.
      if (c >= blockDim.x) break;
      stage_column(block, c, random.words[c], scaling, record, feature % kRecordSide,
                   token % StagedRecord<Kept>::kCols, (first + c) % kBlock);
    }
  }
}

template <class T>
__device__ __forceinline__ void stage_rounded(const PackedBlock<T>& block, const Scaling& scaling,
                                              StagedRecord<fp8::E4m3>& record, int row, int col) {
#pragma unroll
  for (int r = 0; r < kBlock; ++r) {
    const auto slot = [&](int i) {
      return ptx::unpack_pair<T>(i < 2 ? block.kept[r].x : block.kept[r].y, i % 2);
    };
    record.put(row, col, r, scaling.round(slot(0), slot(1), slot(2), slot(3)), block.positions[r]);
  }
}

/// A thread adds up every second token of one column.
template <class T>
__device__ __forceinline__ void sum_at_once(const PrepareArguments& args, int first_col,
                                            float (&of_odd)[kPrepareSide]) {
  constexpr int kInFlight = 32;
  const int place = threadIdx.x % kPrepareSide;
  const int odd = threadIdx.x / kPrepareSide;
  const int col = first_col + place;
  const int rows = col < args.matrix.cols ? static_cast<int>(args.matrix.rows) : 0;
  float total = 0;
#pragma unroll 1
  for (int row = odd; row < rows; row += 2 * kInFlight) {
    const T* from = &at<T>(args.matrix, row, col);
    float part = 0;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i, from += 2 * args.matrix.row_stride) {
      part += widen(row + 2 * i < rows ? *from : T{});
    }
    total += part;
  }
  if (odd) of_odd[place] = total;
  __syncthreads();
  if (!odd && col < args.matrix.cols) write(args.outputs.sums, col, total + of_odd[place]);
}

template <class T, bool kFp8, bool kSamples, bool kPacked>
__global__ __launch_bounds__(
    kPrepareThreads,
    sizeof(T) == 2 ? 3 - !kFp8
                   : 1 + kFp8) void prepare_kernel(const __grid_constant__ PrepareArguments args) {
  using Record = StagedRecord<std::conditional_t<kFp8, fp8::E4m3, T>>;
  constexpr int kSlabs = kPrepareSide / kRecordSide;
  constexpr int kSteps = kPrepareSide / Record::kCols;
  __shared__ Record records[kSamples ? kSlabs : 1][kSteps];
  __shared__ Record rounded_records[kFp8 && kPacked ? kSlabs : 1];
  __shared__ float sums[4][kPrepareSide];

  const MatrixView& matrix = args.matrix;
  const auto across = static_cast<unsigned>(ceil_div(matrix.cols, kPrepareSide));
  const unsigned block_row = blockIdx.x / across;
  const unsigned block_col = blockIdx.x % across;
  const unsigned warp = threadIdx.x / 32;
  const unsigned top = kBlock * (warp / 2 * 4 + threadIdx.x / 8 % 4);
  const unsigned left = kBlock * (warp % 2 * 8 + threadIdx.x % 8);
  const int token = block_row * kPrepareSide + top;
  const int feature = block_col * kPrepareSide + left;
  __builtin_assume(token >= 0 && feature >= 0);
  const BlockMask present =
      inside(static_cast<int>(matrix.rows) - token, static_cast<int>(matrix.cols) - feature);
  ptx::wait_for_previous_kernel();
  if (kFp8 && !kSamples && args.pass.is_needless()) return;
  if (!kPacked && block_row * kPrepareSide >= matrix.rows) {
    return sum_at_once<T>(args, block_col * kPrepareSide, sums[0]);
  }

  RegisterBlock<T> block;
  Scaling scaling = {};
  if constexpr (kPacked) {
    const auto packed = PackedBlock<T>::load(matrix, args.metadata, token, feature);
    if constexpr (kFp8) {
      scaling = Scaling::of(args.pass.maxima.values);
      if (args.rounded.values != nullptr) {
        scaling.publish(args.rounded.scale);
        stage_rounded(packed, scaling, rounded_records[top / kRecordSide], top % kRecordSide, left);
      }
    }
    block = packed.unpacked();
  } else {
    const float* maxima =
        kFp8 ? given_or_own<T, kPrepareThreads>(args.pass.maxima.values, matrix) : nullptr;
    block = load<T>(matrix, args.storage, token, feature, present);
    if constexpr (kFp8) scaling = Scaling::of(maxima);
    if constexpr (kFp8 && !kSamples) args.pass.check(block, scaling);
  }

  if (args.partial_sums != nullptr) {
#pragma unroll
    for (int c = 0; c < kBlock; ++c) {
      float total = 0;
#pragma unroll
      for (int r = 0; r < kBlock; ++r) total += widen(block(r, c));
      total = ptx::sum_every_eighth_lane(total);
      if (threadIdx.x % 32 < 8) sums[warp / 2][left + c] = total;
    }
  }
  block.forget_widened();

  if constexpr (kFp8) {
    if constexpr (!kPacked) {
      uint32_t rounded[kBlock][2];
      round_block(block, scaling, rounded);
      write_fp8(rounded, scaling, args.outputs, token, feature);
      block.forget_widened();
    }
    scaling = scaling.with_headroom(fp8::kSampleHeadroom);
    if constexpr (kSamples) scaling.publish(args.outputs.sampled_t.scale);
  }
  if constexpr (kSamples) {
    stage_sample(block, args.outputs.draw, scaling, token, feature,
                 records[left / kRecordSide][top / Record::kCols]);
  }
  __syncthreads();

  if (args.partial_sums != nullptr && threadIdx.x < kPrepareSide) {
    const int i = threadIdx.x;
    args.partial_sums[int64_t{blockIdx.x} * kPrepareSide + i] =
        sums[0][i] + sums[1][i] + sums[2][i] + sums[3][i];
  }
  if (kFp8 && kPacked && args.rounded.values != nullptr) {
    const Layout layout = fp8::layout_of(matrix.rows, matrix.cols);
#pragma unroll
    for (int i = 0; i < (kFp8 && kPacked ? kSlabs : 0); ++i) {
      const int64_t slab = block_row * kSlabs + i;
      if (slab >= layout.slabs) break;
      rounded_records[i].template write<kPrepareThreads>(args.rounded,
                                                         layout.record(slab, block_col));
    }
  }
  if constexpr (kSamples) {
    const Layout layout = {ceil_div(matrix.cols, kRecordSide),
                           ceil_div(matrix.rows, Record::kCols)};
#pragma unroll
    for (int i = 0; i < kSlabs * kSteps; ++i) {
      const int64_t slab = block_col * kSlabs + i / kSteps;
      const int64_t step = block_row * kSteps + i % kSteps;
      if (slab >= layout.slabs || step >= layout.steps) continue;
      records[i / kSteps][i % kSteps].template write<kPrepareThreads>(args.outputs.sampled_t,
                                                                      layout.record(slab, step));
    }
  }
}

template <class T, bool kFp8, bool kSamples, bool kPacked = false>
void prepare(const Context& context, PrepareArguments arguments, Workspace workspace) {
  const MatrixView& matrix = arguments.matrix;
  const PartialSums partial = {target_of(context.device).backend, matrix.rows, matrix.cols};
  arguments.storage = storage_of(matrix);
  const bool sums = arguments.outputs.sums.data != nullptr;
  const bool at_once = sums && !kPacked && matrix.rows <= kMostSummedAtOnce;
  if (sums && !at_once) arguments.partial_sums = reinterpret_cast<float*>(workspace.data());
  const int64_t blocks = (partial.rows() + at_once) * ceil_div(matrix.cols, kPrepareSide);
  if (blocks > 0) {
    launch<prepare_kernel<T, kFp8, kSamples, kPacked>>(context, {blocks, kPrepareThreads},
                                                       arguments);
  }
  if (!at_once) finish_sums(context, partial, arguments.outputs.sums, workspace);
}

}  // namespace thinly::cuda::two_four
