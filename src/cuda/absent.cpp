#include "core/check.h"
#include "cuda/backend.h"

namespace thinly::cuda {
namespace {

[[noreturn]] void refuse() {
  reject(
      "this build has no CUDA kernels, because nvcc was not found: put nvcc on PATH and "
      "reinstall, or move the tensors to the CPU");
}

}  // namespace

Target current_target() { refuse(); }

const Kernels& kernels() { refuse(); }

}  // namespace thinly::cuda
