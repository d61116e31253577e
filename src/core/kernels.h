// What a back end provides: a table for each family of operations. The public functions validate
// their arguments once and then call through these, never with an empty result.
#pragma once

#include "core/dense_kernels.h"
#include "core/sparse_kernels.h"
#include "core/two_four_kernels.h"

namespace thinly {

struct Kernels {
  const dense::Kernels& dense;
  const two_four::Kernels& two_four;
  const sparse::Kernels& sparse;
};

const Kernels& kernels_of(Device device);

}  // namespace thinly
