// The block products for sm_80 and later: on mma.sync in 16 bits, and in true fp32.
//
// schedule.h says what lines and depth are. A block multiplies 128 lines, 32 in each of its warps,
// by up to 64 rows. A stage holds 32 of the depth of both, laid out as they are in memory. All
// threads copy and all multiply, with one barrier in each step.
#include "cuda/block/sampled_job.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/vectors.cuh"
#include "cuda/runtime.h"

namespace thinly::cuda::block {
namespace {

constexpr int kLines = PortableTile::kLines;
constexpr int kMostRows = PortableTile::kMostRows;
constexpr int kThreads = 128;
constexpr int kDepth = 32;
constexpr int kStages = 3;

/// kCount lines of an operand. A vector of padding spreads them over the banks.
template <class T, int kCount>
struct alignas(kVectorBytes) Tile {
  static constexpr int kVector = kVectorElements<T>;
  static constexpr int kLinePitch = kDepth + kVector;
  static constexpr int kDepthPitch = kCount + kVector;

  T elements[kCount * kLinePitch];

  __device__ __forceinline__ const T& at(bool by_line, int line, int k) const {
    return elements[by_line ? line * kLinePitch + k : k * kDepthPitch + line];
  }

  /// Sixteen lines by sixteen of the depth, as four matrices of which the second has later lines.
  __device__ __forceinline__ void fragment(bool by_line, int line, int k, uint32_t (&m)[4]) const {
    const int lane = threadIdx.x % kWarpThreads;
    line += lane / 8 % 2 * 8;
    k += lane / 16 * 8;
    if (by_line) {
      ptx::load_matrices<false>(ptx::shared_address(&at(true, line + lane % 8, k)), m);
    } else {
      ptx::load_matrices<true>(ptx::shared_address(&at(false, line, k + lane % 8)), m);
    }
  }
};

/// Sixteen of a step's depth: where they start within a line, and how many of them there are.
struct Stretch {
  int64_t offset;
  int present;
};

/// One thread's part in copying a tile, step after step. Depth that is not present arrives as
/// zeros, and lines that are not present hold anything.
template <class T, int kCount>
class Loader {
  using Into = Tile<T, kCount>;
  static constexpr int kVector = Into::kVector;
  static constexpr int kVectors = kCount * kDepth / kVector / kThreads;

 public:
  /// For a matrix of (lines, depth). `source` maps a line of the tile to one of the matrix, and
  /// keeps aligned runs of sixteen together.
  template <class Source>
  __device__ __forceinline__ Loader(const MatrixView& matrix, bool by_line, const Source& source)
      : by_line_(by_line) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int line = by_line ? line_of<true>(i) : line_of<false>(i);
      const int k = by_line ? k_of<true>(i) : k_of<false>(i);
      starts_[i] = &at<T>(matrix, source(line), k % 16);
      lines_left_[i] = static_cast<int>(matrix.rows) - source(line);
      ragged_ |= !by_line && lines_left_[i] > 0 && lines_left_[i] < kVector;
      // The compiler would otherwise work both out again in each step.
      asm volatile("" : "+l"(starts_[i]), "+r"(lines_left_[i]));
    }
  }

  __device__ __forceinline__ void load(Into& tile, const Stretch (&halves)[2]) const {
    if (!ragged_ && halves[0].present >= 16 && halves[1].present >= 16) {
      by_line_ ? load_as<true, true>(tile, halves) : load_as<false, true>(tile, halves);
    } else {
      by_line_ ? load_as<true, false>(tile, halves) : load_as<false, false>(tile, halves);
    }
  }

 private:
  template <bool kByLine>
  __device__ __forceinline__ static int line_of(int i) {
    const unsigned element = (threadIdx.x % kThreads + i * kThreads) * kVector;
    return kByLine ? element / kDepth : element % kCount;
  }

  template <bool kByLine>
  __device__ __forceinline__ static int k_of(int i) {
    const unsigned element = (threadIdx.x % kThreads + i * kThreads) * kVector;
    return kByLine ? element % kDepth : element / kCount;
  }

  template <bool kByLine, bool kWhole>
  __device__ __forceinline__ void load_as(Into& tile, const Stretch (&halves)[2]) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int k = k_of<kByLine>(i);
      const Stretch half = k < 16 ? halves[0] : halves[1];
      const int deep = half.present - k % 16;
      if (lines_left_[i] <= 0) continue;
      const int present = kWhole ? kVector : kByLine ? deep : deep > 0 ? lines_left_[i] : 0;
      ptx::copy_vector(const_cast<T*>(&tile.at(kByLine, line_of<kByLine>(i), k)),
                       starts_[i] + half.offset, present);
    }
  }

  bool by_line_;
  bool ragged_ = false;
  const T* starts_[kVectors];
  int lines_left_[kVectors];
};

template <class T>
struct Stage {
  Tile<T, kLines> lines;
  Tile<T, kMostRows> rows;
};

/// Whether each operand's depth is contiguous, and the rows of a tile.
struct Steps {
  bool lines_by_line;
  bool rows_by_line;
  int rows;
};

/// Sixteen lines, then eight rows.
using Sums = float[2][kMostRows / 8][4];

template <class T>
__device__ __forceinline__ void multiply(const Stage<T>& stage, const Steps& steps, Sums& sums) {
  const int first = threadIdx.x / kWarpThreads * 32;
#pragma unroll
  for (int k = 0; k < kDepth; k += 16) {
    uint32_t a[2][4];
#pragma unroll
    for (int i = 0; i < 2; ++i) stage.lines.fragment(steps.lines_by_line, first + 16 * i, k, a[i]);
#pragma unroll
    for (int row = 0; row < kMostRows; row += 16) {
      if (row >= steps.rows) break;
      uint32_t b[4];
      stage.rows.fragment(steps.rows_by_line, row, k, b);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::mma<T>(sums[i / 2][row / 8 + i % 2], a[i / 2], b[i % 2], b[i % 2 + 2]);
      }
    }
  }
}

/// Four of the depth of lines `line` and `line + kApart`.
template <int kApart, int kCount>
__device__ __forceinline__ void load_pair(const Tile<float, kCount>& tile, bool by_line, int line,
                                          int k, Run<float> (&pair)[2]) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (by_line) {
      pair[i] = Run<float>::at(&tile.at(true, line + i * kApart, k));
    } else {
#pragma unroll
      for (int j = 0; j < 4; ++j)
        pair[i].words[j] = __float_as_uint(tile.at(false, line + i * kApart, k + j));
    }
  }
}

__device__ __forceinline__ void multiply(const Stage<float>& stage, const Steps& steps,
                                         Sums& sums) {
  const int lane = threadIdx.x % kWarpThreads;
  const int first = threadIdx.x / kWarpThreads * 32 + lane / 4;
#pragma unroll 1
  for (int k = 0; k < kDepth; k += 4) {
    Run<float> a[2][2];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      load_pair<8>(stage.lines, steps.lines_by_line, first + 16 * i, k, a[i]);
#pragma unroll
    for (int row = 0; row < kMostRows; row += 8) {
      if (row % 16 == 0 && row >= steps.rows) break;
      Run<float> b[2];
      load_pair<1>(stage.rows, steps.rows_by_line, row + lane % 4 * 2, k, b);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
#pragma unroll
        for (int i = 0; i < 8; ++i)
          sums[i / 4][row / 8][i % 4] += a[i / 4][i / 2 % 2][j] * b[i % 2][j];
      }
    }
  }
}

/// `load(step, stage)` starts a step's copies. Only the first `lines` of the tile are wanted.
template <class T, class Load>
__device__ __forceinline__ void run(const Steps& steps, int count, int lines, const Load& load,
                                    Sums& sums) {
  auto* stages = reinterpret_cast<Stage<T>*>(ptx::shared_memory());
#pragma unroll 1
  for (int step = 1 - kStages; step < count; ++step) {
    if (step >= 0) {
      ptx::wait_for_copies<kStages - 2>();
      __syncthreads();
    }
    const int ahead = step + kStages - 1;
    if (ahead < count) load(ahead, stages[ahead % kStages]);
    ptx::commit_copies();
    if (step >= 0 && threadIdx.x / kWarpThreads * 32 < lines) {
      multiply(stages[step % kStages], steps, sums);
    }
  }
}

struct LinearArguments {
  LinearCall call;
  Steps steps;
};

template <class T>
__global__ __launch_bounds__(kThreads,
                             3) void linear_kernel(const __grid_constant__ LinearArguments args) {
  const auto& [call, steps] = args;
  const Pattern& pattern = call.pattern;
  const int width = static_cast<int>(pattern.block_cols);
  const int height = static_cast<int>(pattern.block_rows);
  const unsigned down = ceil_div(static_cast<int>(pattern.rows), steps.rows);
  const int top = blockIdx.x % down * steps.rows;
  const int token = blockIdx.x / down * kLines;
  const int tokens = static_cast<int>(call.x.rows) - token;
  const int shift = __ffs(width) - 1;
  const int within = top & (height - 1);
  const auto place = BlockPlace::of({.block_rows = height,
                                     .block_cols = width,
                                     .column_major_blocks = pattern.column_major_blocks},
                                    0);
  const Loader<T, kLines> x(call.x, steps.lines_by_line, [&](int line) { return token + line; });
  const Loader<T, kMostRows> w({call.values.data, call.values.dtype, within + steps.rows, width,
                                place.row_stride, place.col_stride},
                               steps.rows_by_line, [&](int line) { return within + line; });
  ptx::wait_for_previous_kernel();

  const int64_t first = pattern.row_offsets[top / height];
  const int depth = static_cast<int>(pattern.row_offsets[top / height + 1] - first) << shift;
  Sums sums = {};
  const auto load = [&](int step, Stage<T>& stage) {
    Stretch of_x[2];
    Stretch of_w[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int k = step * kDepth + 16 * i;
      const int64_t block = first + (smaller(k, depth - 1) >> shift);
      const int col = pattern.column_indices[block] * width + (k & (width - 1));
      const int present = k < depth ? static_cast<int>(pattern.cols) - col : 0;
      of_x[i] = {col * call.x.col_stride, present};
      of_w[i] = {source_of(pattern, block) * (height * width) +
                     (k & (width - 1)) * static_cast<int>(place.col_stride),
                 present};
    }
    x.load(stage.lines, of_x);
    w.load(stage.rows, of_w);
  };
  run<T>(steps, ceil_div(depth, kDepth), tokens, load, sums);

  const int lane = threadIdx.x % kWarpThreads;
  const int line = threadIdx.x / kWarpThreads * 32 + lane / 4;
#pragma unroll
  for (int j = 0; j < kMostRows / 4; ++j) {
    const int row = top + j / 2 * 8 + lane % 4 * 2 + j % 2;
    if (j / 2 * 8 >= steps.rows || row >= pattern.rows) continue;
    const float bias = row < call.bias.size ? read<float>(call.bias, row) : 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (line + 8 * i >= tokens) break;
      at<T>(call.y, token + line + 8 * i, row) =
          convert<T>(sums[i / 2][j / 2][i % 2 * 2 + j % 2] + bias);
    }
  }
}

struct SampledArguments {
  SampledCall call;
  Steps steps;
  SampledSchedule schedule;
};

template <class T>
__global__ __launch_bounds__(kThreads,
                             3) void sampled_kernel(const __grid_constant__ SampledArguments args) {
  __shared__ int sources[kLines / 16];
  const auto& [call, steps, schedule] = args;
  const Pattern& pattern = call.pattern;
  const int width = static_cast<int>(pattern.block_cols);
  const unsigned parts = static_cast<int>(pattern.block_rows) / steps.rows;
  const int top = blockIdx.x % parts * steps.rows;
  ptx::wait_for_previous_kernel();

  const auto job = SampledJob::of(pattern, schedule, blockIdx.x / parts);
  if (job.blocks <= 0) return;
  if (const int line = 16 * threadIdx.x; line < kLines) {
    sources[threadIdx.x] =
        line / width < job.blocks
            ? pattern.column_indices[job.first + line / width] * width + line % width
            : static_cast<int>(pattern.cols);
  }
  __syncthreads();

  const int first_row = job.row * static_cast<int>(pattern.block_rows) + top;
  const Loader<T, kLines> rhs(call.rhs, steps.lines_by_line,
                              [&](int line) { return sources[line / 16] + line % 16; });
  const Loader<T, kMostRows> lhs(call.lhs, steps.rows_by_line, [&](int line) {
    return line < steps.rows ? first_row + line : static_cast<int>(pattern.rows);
  });
  Sums sums = {};
  const auto load = [&](int step, Stage<T>& stage) {
    const auto half = [&](const MatrixView& matrix, int k) {
      return Stretch{k * matrix.col_stride, static_cast<int>(matrix.cols) - k};
    };
    const int k = step * kDepth;
    rhs.load(stage.lines, {half(call.rhs, k), half(call.rhs, k + 16)});
    lhs.load(stage.rows, {half(call.lhs, k), half(call.lhs, k + 16)});
  };
  run<T>(steps, ceil_div(static_cast<int>(call.lhs.cols), kDepth), job.blocks * width, load, sums);

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    job.write<T, kMostRows>(pattern, call.values.data, threadIdx.x / kWarpThreads * 32 + 16 * half,
                            top, steps.rows, [&](int i) { return sums[half][i / 4][i % 4]; });
  }
}

bool is_by_line(const MatrixView& matrix) { return storage_of(matrix) == Storage::kRowMajor; }

int rows_of(const Pattern& pattern) {
  return static_cast<int>(smaller(pattern.block_rows, kMostRows));
}

}  // namespace

void portable_linear(const Context& context, const LinearCall& call) {
  const Pattern& pattern = call.pattern;
  const Steps steps = {is_by_line(call.x), !pattern.column_major_blocks, rows_of(pattern)};
  const int64_t blocks = ceil_div(pattern.rows, steps.rows) * ceil_div(call.x.rows, kLines);
  visit_on_gpu(call.x.dtype, [&]<class T>(T) {
    launch<linear_kernel<T>>(context, {blocks, kThreads, kStages * sizeof(Stage<T>)},
                             LinearArguments{call, steps});
  });
}

void portable_sampled(const Context& context, const SampledCall& call) {
  const Pattern& pattern = call.pattern;
  const Steps steps = {is_by_line(call.rhs), is_by_line(call.lhs), rows_of(pattern)};
  const auto schedule = SampledSchedule::of(pattern, kLines);
  const int64_t blocks = schedule.jobs(pattern) * (pattern.block_rows / steps.rows);
  visit_on_gpu(call.lhs.dtype, [&]<class T>(T) {
    launch<sampled_kernel<T>>(context, {blocks, kThreads, kStages * sizeof(Stage<T>)},
                              SampledArguments{call, steps, schedule});
  });
}

}  // namespace thinly::cuda::block
