// An MLP's hidden activation in 2:4. Of each aligned four features, a token keeps the two largest
// magnitudes once they are rounded, with ties to the lower index. The others get no gradient.
//
// The activation and its gradients are packed matrices of (tokens, features) with one metadata.
#pragma once

#include "thinly/fused.h"

namespace thinly::hidden {

/// What forward leaves. `pre` and `up` are the activation's arguments at the kept places, laid out
/// as `hidden.values`. They are optional, but `deactivate` needs them.
struct Kept {
  two_four::MutablePacked hidden;
  void* pre = nullptr;
  void* up = nullptr;
};

/// Keeps two of four of f(pre), or of f(pre) * up if `up` has data. `maxima` is optional, and as
/// `fp8::find_maxima` gives them.
void activate(const Context& context, fused::Activation activation, const MatrixView& pre,
              const MatrixView& up, const Kept& kept, float* maxima);

/// From the hidden activation's gradient to the values of those of `pre` and, if it was kept, `up`.
void deactivate(const Context& context, fused::Activation activation, const MatrixView& grad,
                const Kept& kept, const std::array<void*, 2>& values,
                const std::array<float*, 2>& maxima);

/// What `mvue::sample` or `fp8::quantise` would give of a matrix that is packed.
struct Sample {
  mvue::Draw draw;
  two_four::MutablePacked packed_t = {};  ///< Either this, or the next two.
  fp8::Packed rounded_t = {};
  const float* maxima = nullptr;
  MutableVectorView sums = {};
  fp8::Packed rounded = {};  ///< Optional, beside `rounded_t`: the matrix itself in FP8.
};

int64_t sample_workspace(const Target& target, const two_four::Packed& from);

void sample(const Context& context, const two_four::Packed& from, const Sample& sample,
            Workspace workspace);

}  // namespace thinly::hidden
