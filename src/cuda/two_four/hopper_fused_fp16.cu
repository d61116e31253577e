#include "cuda/two_four/hopper_fused.cuh"

namespace thinly::cuda::two_four::hopper {

template void launch_fused<Half, false>(const Context&, const Operands&, const fused::Epilogue&,
                                        const std::array<float*, 2>&);

}  // namespace thinly::cuda::two_four::hopper
