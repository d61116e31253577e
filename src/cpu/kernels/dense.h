// This instruction set's kernels for dense matrices.
#pragma once

#include "core/dense_kernels.h"

namespace thinly::cpu::THINLY_ISA {

void column_sums(const Context& context, const MatrixView& matrix, const MutableVectorView& sums,
                 Workspace workspace);

inline constexpr dense::Kernels kDense = {.column_sums = column_sums};

}  // namespace thinly::cpu::THINLY_ISA
