#include "cpu/backend.h"

namespace thinly::cpu {

Backend best_backend() {
  static const Backend best = [] {
    __builtin_cpu_init();
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) {
      return Backend::kBaseline;
    }
    const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return wide ? Backend::kAvx512 : Backend::kAvx2;
  }();
  return best;
}

const Kernels& kernels(Backend backend) {
  if (backend == Backend::kAvx512) return avx512::kKernels;
  return backend == Backend::kAvx2 ? avx2::kKernels : baseline::kKernels;
}

}  // namespace thinly::cpu
