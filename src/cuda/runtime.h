// The little that kernels need from the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>

#include "formats/number.h"
#include "thinly/context.h"

namespace thinly::cuda {

/// Throws std::runtime_error unless `status` is success.
void check(cudaError_t status, const char* action);

int current_device();

struct LaunchShape {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
};

/// On Hopper the kernel may start while the one before it drains, so it must call
/// `ptx::wait_for_previous_kernel()` before it touches global memory.
void launch_kernel(const Context& context, const void* kernel, const LaunchShape& shape,
                   void* argument);

/// Lifts the kernel's cap on shared memory. `devices` remembers where that has been done.
void allow_shared_memory(const void* kernel, std::atomic<uint64_t>& devices);

template <auto kKernel, class Argument>
void launch(const Context& context, const LaunchShape& shape, Argument argument) {
  static_assert(std::is_same_v<decltype(kKernel), void (*)(Argument)>);
  static std::atomic<uint64_t> devices;
  const auto* kernel = reinterpret_cast<const void*>(kKernel);
  if (shape.shared_bytes > 0) allow_shared_memory(kernel, devices);
  launch_kernel(context, kernel, shape, &argument);
}

/// Calls `visitor(T{})` with the type that a 16-bit dtype names.
template <class Visitor>
void visit_narrow(DType dtype, const Visitor& visitor) {
  dtype == DType::kFloat16 ? visitor(Half{}) : visitor(BFloat16{});
}

/// The same for any dtype that a GPU takes.
template <class Visitor>
void visit_on_gpu(DType dtype, const Visitor& visitor) {
  dtype == DType::kFloat32 ? visitor(float{}) : visit_narrow(dtype, visitor);
}

}  // namespace thinly::cuda
