// The sampled block product on Hopper. hopper_mainloop.cuh has the layout and the roles.
//
// A block does one job. Jobs are long and equal, so the hardware's own order balances them, and the
// sums can go straight from the registers to the values.
#include "cuda/block/hopper_mainloop.cuh"
#include "cuda/block/sampled_job.cuh"

namespace thinly::cuda::block {
namespace {

constexpr int kLines = HopperTile::kSampledLines;
constexpr int kBarrierBytes = 1024;

struct Arguments {
  Operand lines;
  Operand rows;
  Pattern pattern;
  SampledSchedule schedule;
  void* values;
  int steps;
};

template <class Loop>
__global__ __launch_bounds__(kThreads,
                             1) void sampled_kernel(const __grid_constant__ Arguments args) {
  const Pattern& pattern = args.pattern;
  std::byte* shared = ptx::shared_memory();
  const Loop loop = {args.lines, args.rows, shared,
                     *reinterpret_cast<Ring<Loop::kSlots>*>(shared + Loop::kRingBytes)};
  const int warp = ptx::uniform(threadIdx.x / kWarpThreads);
  const int lane = threadIdx.x % kWarpThreads;
  loop.start();
  const auto job = SampledJob::of(pattern, args.schedule, blockIdx.x);
  if (job.blocks <= 0) return;

  typename Loop::Position position;
  if (warp == kConsumers * kGroupWarps) {
    const int width = static_cast<int>(pattern.block_cols);
    const int left =
        lane < job.blocks ? pattern.column_indices[job.first + lane] * width : outside(pattern);
    for (int step = 0; step < args.steps; ++step) {
      loop.fill(position, [&](std::byte* lines, std::byte* rows, Barrier& landed) {
        const int k = step * kDepth;
        if (lane < args.schedule.group())
          args.lines.load(lines, 0, lane * width, width, left, k, landed);
        if (lane == 0) args.rows.load(rows, 0, 0, Loop::kRows, job.row * Loop::kRows, k, landed);
      });
    }
  } else if (warp < kConsumers * kGroupWarps) {
    typename Loop::Sums sums;
    loop.multiply(warp / kGroupWarps, args.steps, position, sums, [] {});
    job.write<typename Loop::Element, Loop::kRows>(pattern, args.values, 16 * warp, 0, Loop::kRows,
                                                   [&](int i) { return sums[0][i]; });
  }
}

}  // namespace

void hopper_sampled(const Context& context, const SampledCall& call) {
  const Pattern& pattern = call.pattern;
  const int height = static_cast<int>(pattern.block_rows);
  const Arguments arguments = {
      Operand::of(call.rhs, kLines, static_cast<int>(pattern.block_cols), kDepth),
      Operand::of(call.lhs, height, height, kDepth),
      pattern,
      SampledSchedule::of(pattern, kLines),
      call.values.data,
      static_cast<int>(ceil_div(call.lhs.cols, kDepth))};
  visit_block(call.lhs.dtype, height, [&]<class T>(T, auto rows) {
    using Loop = Mainloop<T, kLines, rows(), kBarrierBytes>;
    launch<sampled_kernel<Loop>>(
        context, {arguments.schedule.jobs(pattern), kThreads, Loop::kSharedBytes}, arguments);
  });
}

}  // namespace thinly::cuda::block
