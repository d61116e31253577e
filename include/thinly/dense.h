// The dense operations that a sparse layer needs around its products.
#pragma once

#include "thinly/context.h"
#include "thinly/view.h"

namespace thinly::dense {

/// The workspace that `column_sums` needs.
int64_t column_sums_workspace(const Target& target, int64_t rows, int64_t cols);

/// Adds up each column in a fixed order, in fp32 or better: a layer's bias gradient.
/// `sums` may have any dtype.
void column_sums(const Context& context, const MatrixView& matrix, const MutableVectorView& sums,
                 Workspace workspace);

}  // namespace thinly::dense
