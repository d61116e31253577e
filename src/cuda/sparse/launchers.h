// The CUDA kernels for fixed patterns.
#pragma once

#include "core/sparse_kernels.h"
#include "cuda/sparse/variants.h"
#include "thinly/two_four.h"

namespace thinly::cuda::sparse {

void linear(const Context& context, const LinearCall& given);
void sampled(const Context& context, const SampledCall& call);
void expand(const Context& context, const Pattern& pattern, const VectorView& values,
            const MutableMatrixView& dense);
void gather(const Context& context, const Pattern& pattern, const MatrixView& dense,
            const MutableVectorView& values);

// The kernels get patterns that keep something, and calls with tokens. An absent bias has no size.
void rows_linear(const Context& context, const Task& task, const LinearCall& call);
void gaps_linear(const Context& context, const Task& task, const LinearCall& call);
void few_bitmask_linear(const Context& context, const Task& task, const LinearCall& call);
void few_two_four_linear(const Context& context, const Task& task, const LinearCall& call);
void csr_linear(const Context& context, const Task& task, const LinearCall& call);
void csr_sampled(const Context& context, const Task& task, const SampledCall& call);

/// Packs a 16-bit kTwoFour matrix, flipped or not.
void pack(const Context& context, const Pattern& pattern, const VectorView& values,
          const thinly::two_four::MutablePacked& packed);

/// Sets all the values to zero.
void clear(const Context& context, const MutableVectorView& values);

inline constexpr thinly::sparse::Kernels kTable = {.count_rows = nullptr,
                                                   .linear = linear,
                                                   .sampled = sampled,
                                                   .expand = expand,
                                                   .gather = gather};

}  // namespace thinly::cuda::sparse
