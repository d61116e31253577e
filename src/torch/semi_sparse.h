// A dense weight under the 2:4 mask of one training step, ready for one direction's product.
#pragma once

#include "torch/tuned.h"
#include "torch/two_four.h"

namespace thinly::adapter {

/// What forward keeps for backward, as one tensor of bytes: the packed transpose, unless backward
/// is to mask the weight again, and then the bitmask.
struct SavedMask {
  Tensor bytes;
  uint8_t* bitmask;
  two_four::MutablePacked packed_t;

  static SavedMask allocate(const Call& call, const MatrixView& weight, DType dtype,
                            bool with_transpose);
  static SavedMask of(const Call& call, const Tensor& bytes, const MatrixView& weight, DType dtype);
};

class MaskedWeight {
 public:
  /// Chooses the mask and packs the weight in `dtype`. With `keep_transpose`, the same pass packs
  /// the transpose for backward, provided that a sparse kernel will read it.
  static std::pair<MaskedWeight, SavedMask> choose(const Call& call, const MatrixView& weight,
                                                   DType dtype, two_four::Algorithm algorithm,
                                                   bool keep_transpose, Way way = kPlanned);

  /// The transpose of the weight that `choose` masked.
  static MaskedWeight transpose(const Call& call, const MatrixView& weight, DType dtype,
                                const Tensor& saved_bytes, Way way = kPlanned);

  /// y = x w^T + bias.
  void multiply(Call& call, const Matrix& x, const std::optional<Tensor>& bias,
                const Matrix& y) const;

 private:
  MaskedWeight(Tensor memory, const two_four::Outputs& parts, Way way)
      : memory_(std::move(memory)), packed_(parts.packed), expanded_(parts.dense), way_(way) {}

  Tensor memory_;
  two_four::MutablePacked packed_;
  MutableMatrixView expanded_;  ///< In use where the plan is to expand.
  Way way_;
};

}  // namespace thinly::adapter
