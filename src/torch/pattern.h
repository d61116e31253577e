// How a fixed pattern crosses from Python.
//
// It comes as `first` (its bitmask or its offsets), `columns`, `sources` and `sizes`: its format,
// rows, cols, block rows, block cols, slots, and whether its blocks or its 2:4 groups are stored
// transposed. A bitmask's `columns` are its gaps, and its `sources` its row offsets.
#pragma once

#include "core/check.h"
#include "thinly/sparse.h"
#include "torch/tensors.h"

#define THINLY_PATTERN "Tensor first, Tensor? columns, Tensor? sources, int[] sizes"

namespace thinly::adapter {

using Optional = std::optional<Tensor>;

/// A pattern without its arrays, which is enough for planning.
sparse::Pattern sized(const Shape& sizes);

sparse::Pattern pattern_of(const Tensor& first, const Optional& columns, const Optional& sources,
                           const Shape& sizes);

template <class T>
T* array_of(const char* name, const Tensor& tensor, torch::headeronly::ScalarType type,
            int64_t count) {
  require(tensor.scalar_type() == type, name, " has the wrong dtype");
  require(tensor.numel() == count, name, " has ", tensor.numel(), " elements, but must have ",
          count);
  return static_cast<T*>(buffer_of(name, tensor, count * int64_t{sizeof(T)}));
}

}  // namespace thinly::adapter
