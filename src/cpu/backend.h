// The CPU back ends: one source, compiled once for each instruction set.
#pragma once

#include "core/kernels.h"

namespace thinly::cpu {

/// The widest instruction set that both this build and this processor have.
Backend best_backend();

const Kernels& kernels(Backend backend);

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

}  // namespace thinly::cpu
