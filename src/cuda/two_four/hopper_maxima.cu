// The partial maxima of a run of 16-bit numbers: one for each block.
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime.h"
#include "cuda/two_four/launchers.h"
#include "cuda/two_four/maxima.cuh"

namespace thinly::cuda::two_four {
namespace {

constexpr int kThreads = 1024;
constexpr int kLoadsInFlight = 4;

struct Arguments {
  VectorView elements;
  float* maxima;
};

template <class T>
__global__ __launch_bounds__(kThreads, 2) void maxima_kernel(const Arguments args) {
  __shared__ uint32_t of_warps[kThreads / 32];
  constexpr int kStride = fp8::kMaximaCount * kThreads;
  const auto* vectors = static_cast<const uint4*>(args.elements.data);
  const int64_t count = args.elements.size / 8;
  ptx::wait_for_previous_kernel();

  // From the end, which the kernel that wrote the elements left in L2, to the start, where the
  // kernel that quantises them begins.
  uint32_t running = 0;
  for (int64_t at = count - 1 - (blockIdx.x * kThreads + threadIdx.x); at >= 0;
       at -= kLoadsInFlight * kStride) {
    uint4 loaded[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (at >= i * kStride) loaded[i] = vectors[at - i * kStride];
    }
#pragma unroll
    for (const uint4& four : loaded) {
      running = larger_pairs(larger_pairs(running, four.x), four.y);
      running = larger_pairs(larger_pairs(running, four.z), four.w);
    }
  }
  if (const int64_t tail = 8 * count + threadIdx.x; tail < args.elements.size) {
    running = larger_pairs(running, static_cast<const uint16_t*>(args.elements.data)[tail]);
  }

  of_warps[threadIdx.x / 32] = warp_maximum<T>(running);
  __syncthreads();
  const uint32_t bits = __reduce_max_sync(~0U, of_warps[threadIdx.x % 32]);
  if (threadIdx.x == 0) args.maxima[blockIdx.x] = bit_cast<float>(bits);
}

}  // namespace

void find_maxima(const Context& context, const VectorView& elements, float* maxima) {
  const LaunchShape shape = {fp8::kMaximaCount, kThreads};
  if (elements.dtype == DType::kFloat16) {
    launch<maxima_kernel<Half>>(context, shape, Arguments{elements, maxima});
  } else {
    launch<maxima_kernel<BFloat16>>(context, shape, Arguments{elements, maxima});
  }
}

}  // namespace thinly::cuda::two_four
