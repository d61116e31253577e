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
  bool guesses;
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
    running = larger<T>(running, uint32_t{static_cast<const BitsOf<T>*>(args.elements.data)[tail]});
  }

  of_warps[threadIdx.x / 32] = of_warp<T>(running);
  __syncthreads();
  const uint32_t bits = __reduce_max_sync(~0U, of_warps[threadIdx.x % 32]);
  if (threadIdx.x != 0) return;
  const auto largest = bit_cast<float>(bits);
  args.maxima[blockIdx.x] = args.guesses ? fp8::guess_from(largest) : largest;
  if (args.guesses) args.maxima[fp8::kMaximaCount + blockIdx.x] = 0;
}

void launch_maxima(const Context& context, const Arguments& arguments) {
  visit_on_gpu(arguments.elements.dtype, [&]<class T>(T) {
    launch<maxima_kernel<T>>(context, {fp8::kMaximaCount, kThreads}, arguments);
  });
}

}  // namespace

void find_maxima(const Context& context, const VectorView& elements, float* maxima) {
  launch_maxima(context, {elements, maxima, false});
}

void guess_maxima(const Context& context, const VectorView& elements, float* room) {
  const VectorView first = {elements.data, elements.dtype, elements.size / fp8::kGuessParts};
  launch_maxima(context, {first, room, true});
}

}  // namespace thinly::cuda::two_four
