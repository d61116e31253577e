#include "cpu/backend.h"

namespace thinly::cpu {

Backend best_backend() { return Backend::kBaseline; }

const Kernels& kernels(Backend /*backend*/) { return baseline::kKernels; }

}  // namespace thinly::cpu
