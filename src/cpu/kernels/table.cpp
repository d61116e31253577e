#include "cpu/backend.h"
#include "cpu/kernels/dense.h"
#include "cpu/kernels/sparse.h"
#include "cpu/kernels/two_four.h"

namespace thinly::cpu::THINLY_ISA {

const Kernels kKernels = {.dense = kDense, .two_four = kTwoFour, .sparse = kSparse};

}  // namespace thinly::cpu::THINLY_ISA
