#include "cuda/two_four/hopper_product.cuh"

namespace thinly::cuda::two_four::hopper {

template void launch_product<BFloat16, true>(const Context&, const Operands&, int, bool,
                                             const MutableMatrixView&);

}  // namespace thinly::cuda::two_four::hopper
