// What the recipe and FP8 operators share.
#pragma once

#include <tuple>

#include "thinly/fused.h"
#include "torch/tensors.h"

namespace thinly::adapter {

using Part = std::optional<Tensor>;

/// The tensor, contiguous and on a 16-byte boundary.
Tensor aligned(const Tensor& tensor);

/// A contiguous tensor's view. torch allows any stride for a side of one, and this does not.
MatrixView contiguous_matrix_of(const Tensor& tensor);

Part checked_bias(const Call& call, const Part& bias);

mvue::Draw draw_of(const Call& call, const Tensor& seed, int64_t stream);

/// None if `dtype` is negative.
Part empty_sums(const Call& call, int64_t features, int64_t dtype);
Workspace sums_workspace(Call& call, const MatrixView& matrix, const Part& sums);

/// The last arguments of a fused operator, and its results.
#define THINLY_EPILOGUE_SCHEMA                                                                  \
  "int activation, bool backward, Tensor? pre, Tensor? up, bool keep_product, int sums_dtype) " \
  "-> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)"

struct EpilogueRequest {
  int64_t activation;
  bool backward;
  Part pre;
  Part up;
  bool keep_product;
  int64_t sums_dtype;
};

/// Owns what a `fused::Epilogue` reads and writes.
class EpilogueTensors {
 public:
  /// The two outputs, their sums and their maxima.
  using Results = std::tuple<Part, Part, Part, Part, Part, Part>;

  EpilogueTensors(const Call& call, const two_four::Problem& problem,
                  const EpilogueRequest& request, bool with_maxima);

  const fused::Epilogue& epilogue() const { return epilogue_; }
  Results results() const {
    return {outputs_[0], outputs_[1], sums_[0], sums_[1], maxima_[0], maxima_[1]};
  }

 private:
  std::array<Part, 2> inputs_;
  std::array<Part, 2> outputs_;
  std::array<Part, 2> sums_;
  std::array<Part, 2> maxima_;
  fused::Epilogue epilogue_;
};

}  // namespace thinly::adapter
