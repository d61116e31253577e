#include "cuda/two_four/hopper_launch.cuh"

namespace thinly::cuda::two_four::hopper {

template void launch_product<BFloat16>(const Context&, const LinearCall&);

}  // namespace thinly::cuda::two_four::hopper
