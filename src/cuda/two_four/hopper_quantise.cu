#include "cuda/two_four/prepare.cuh"
#include "cuda/two_four/quantised.h"

namespace thinly::cuda::two_four {

void quantise(const Context& context, const MatrixView& matrix, fp8::Maxima maxima,
              const fp8::Outputs& outputs, Workspace workspace) {
  if (const fp8::Matrix& to = outputs.plain; to.each_row) {
    const RoundedTokens rows = {static_cast<std::byte*>(to.data), fp8::row_bytes(to.cols),
                                to.scale};
    if (to.rows > 0) round_tokens(context, matrix, rows);
    return;
  }
  visit_on_gpu(matrix.dtype, [&]<class T>(T) {
    if constexpr (sizeof(T) == 2) {
      if (outputs.sampled_t.values != nullptr) {
        return prepare<T, true, true>(context, {matrix, {maxima}, outputs}, workspace);
      }
    }
    PassMaxima::for_each(maxima, [&](PassMaxima pass) {
      prepare<T, true, false>(context, {matrix, pass, outputs}, workspace);
    });
  });
}

}  // namespace thinly::cuda::two_four
