#include "cuda/backend.h"
#include "cuda/dense/launchers.h"
#include "cuda/sparse/launchers.h"
#include "cuda/two_four/launchers.h"

namespace thinly::cuda {

const Kernels& kernels() {
  static constexpr Kernels kKernels = {
      .dense = kDense, .two_four = two_four::kTable, .sparse = sparse::kTable};
  return kKernels;
}

}  // namespace thinly::cuda
