// What a back end provides for dense matrices.
#pragma once

#include "thinly/dense.h"

namespace thinly::dense {

struct Kernels {
  void (*column_sums)(const Context&, const MatrixView&, const MutableVectorView&, Workspace);
};

}  // namespace thinly::dense
