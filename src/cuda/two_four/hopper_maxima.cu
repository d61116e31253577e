// The partial maxima of a run of numbers: one for each block.
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime.h"
#include "cuda/two_four/launchers.h"
#include "cuda/two_four/read_maxima.cuh"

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
  constexpr int kVectorElements = sizeof(uint4) / sizeof(T);
  const int64_t count = args.elements.size / kVectorElements;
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
    for (const uint4& four : loaded) running = larger<T>(running, four);
  }
  if (const int64_t tail = kVectorElements * count + threadIdx.x; tail < args.elements.size) {
    running = larger<T>(running, {static_cast<const BitsOf<T>*>(args.elements.data)[tail]});
  }

  of_warps[threadIdx.x / 32] = of_warp<T>(running);
  __syncthreads();
  const uint32_t bits = __reduce_max_sync(~0U, of_warps[threadIdx.x % 32]);
  if (threadIdx.x == 0) args.maxima[blockIdx.x] = bit_cast<float>(bits);
}

}  // namespace

void find_maxima(const Context& context, const VectorView& elements, float* maxima) {
  const LaunchShape shape = {fp8::kMaximaCount, kThreads};
  visit_on_gpu(elements.dtype, [&]<class T>(T) {
    launch<maxima_kernel<T>>(context, shape, Arguments{elements, maxima});
  });
}

}  // namespace thinly::cuda::two_four
