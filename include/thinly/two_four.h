// 2:4 sparsity: choosing masks and packing, for `sparse::linear`. docs/cpp.md gives the layouts.
//
// Bad arguments throw std::invalid_argument before any kernel runs. Nothing here allocates device
// memory or synchronises.
#pragma once

#include "thinly/context.h"
#include "thinly/view.h"

namespace thinly::two_four {

/// How the entries of a 4x4 tile are ranked. kRows keeps each row's two largest magnitudes whatever
/// the other rows keep, so its mask is 2:4 along rows only, and has no packed transpose.
enum class Algorithm : int { kMagnitude, kSigned, kCausal, kRows };

int64_t tile_mask_bytes(int64_t rows, int64_t cols);
int64_t values_bytes(int64_t rows, int64_t cols, DType dtype);
int64_t metadata_bytes(int64_t rows, int64_t cols);

/// A matrix that is 2:4 along its rows, ready for `sparse::linear`. Null `values` means absent.
template <class Void>
struct BasicPacked {
  Void* values = nullptr;
  Void* metadata = nullptr;
  DType dtype = DType::kFloat32;
  int64_t rows = 0;
  int64_t cols = 0;

  template <AddsConst<Void> To>
  constexpr operator BasicPacked<To>() const {
    return {values, metadata, dtype, rows, cols};
  }
};
using Packed = BasicPacked<const void>;
using MutablePacked = BasicPacked<void>;

/// What one pass over a matrix writes. Any part may be absent. Those present share one dtype: the
/// matrix's own or, unless that is fp64, a 16-bit one.
struct Outputs {
  MutablePacked packed = {};
  MutablePacked packed_t = {};   ///< The transpose.
  MutableMatrixView dense = {};  ///< The matrix with its pruned entries set to zero.
  uint8_t* tile_mask = nullptr;
};

/// Chooses a mask, ranking in `matrix`'s own dtype, and writes `outputs`.
void tile(const Context& context, const MatrixView& matrix, Algorithm algorithm,
          const Outputs& outputs);

/// The same under a mask that `tile` chose. Of a row or column of a tile with more than two bits
/// set, packing keeps only two entries.
void apply(const Context& context, const MatrixView& matrix, const uint8_t* tile_mask,
           const Outputs& outputs);

/// Matrices of one shape, such as the weights of a mixture's experts.
struct Stack {
  MatrixView first;
  int64_t count = 0;
  int64_t stride = 0;  ///< From one to the next, in elements.
};

/// The arrays of a `sparse::Format::kTwoFour` pattern. On a GPU they start on a 16-byte boundary.
struct Stored {
  void* values = nullptr;
  uint8_t* bitmask = nullptr;
};

/// Writes each matrix under `tile`'s mask as the weight of a grouped product, in `dtype`, and its
/// transpose if `transposes` is given. Zeros make each group up to two, which multiplies faster.
void tile_stack(const Context& context, const Stack& stack, Algorithm algorithm, DType dtype,
                const Stored& matrices, const Stored& transposes = {});

/// Masked decay: adds `rate` times the entries that `tile` would prune to `grad`, a matrix of the
/// same shape and dtype. `scale` is optional, lies on the device, and multiplies the rate.
void add_pruned(const Context& context, const MatrixView& matrix, Algorithm algorithm, double rate,
                const float* scale, const MutableMatrixView& grad);

/// Writes `packed` out in full, with zeros where it is pruned.
void unpack(const Context& context, const Packed& packed, const MutableMatrixView& dense);

}  // namespace thinly::two_four
