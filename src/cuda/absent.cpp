#include "core/check.h"
#include "cuda/backend.h"
#include "cuda/memory.h"

namespace thinly::cuda {
namespace {

[[noreturn]] void refuse() {
  reject(
      "this build has no CUDA kernels: move the tensors to the CPU, or put nvcc 13 on PATH and "
      "build again (in the checkout, `THINLY_CUDA=ON pip install --force-reinstall --no-deps .`)");
}

}  // namespace

Target current_target() { refuse(); }

bool is_capturing(void* /*stream*/) { refuse(); }

void wait_for(void* /*stream*/) { refuse(); }

void* allocate(int64_t /*bytes*/) { refuse(); }

void release(void* /*memory*/) {}

void upload(void* /*stream*/, void* /*to*/, const void* /*from*/, int64_t /*bytes*/) { refuse(); }

const Kernels& kernels() { refuse(); }

void small_gradients(const Context& /*context*/, const two_four::SmallGradients& /*call*/) {
  refuse();
}

}  // namespace thinly::cuda
