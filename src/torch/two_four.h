// The passes and products that 2:4 training is made of, in a layer's own dtype or in FP8.
#pragma once

#include "thinly/fused.h"
#include "thinly/sparse.h"
#include "torch/tensors.h"

namespace thinly::adapter {

using Part = std::optional<Tensor>;

/// A tensor of bytes, from `offset` on.
struct Bytes {
  Tensor owner;
  int64_t offset;

  Bytes(Tensor bytes, int64_t from = 0) : owner(std::move(bytes)), offset(from) {}
};

/// A dense matrix as a product reads it. In FP8 its owner is bytes that end with its scale, and
/// `matrix.view` gives only its shape.
struct Dense {
  Matrix matrix;
  fp8::Matrix rounded = {};

  static int64_t fp8_bytes(int64_t rows, int64_t cols);
  static Dense fp8_in(const Bytes& bytes, int64_t rows, int64_t cols);

  sparse::Input input() const;
};

/// A 2:4 matrix as a product reads it. One of the three forms is present.
struct Sparse {
  Tensor owner;
  two_four::MutablePacked packed = {};
  fp8::Packed rounded = {};
  std::optional<MutableMatrixView> expanded = {};

  /// Its values, its metadata and in FP8 its scale, in this order.
  static int64_t bytes(int64_t rows, int64_t cols, DType dtype);
  static Sparse in(const Bytes& bytes, int64_t rows, int64_t cols, DType dtype);

  sparse::Weight weight() const;
};

/// The forms to make of a dense matrix in one pass.
struct Wanted {
  bool plain = true;
  bool transpose = false;
  std::optional<mvue::Draw> draw = {};  ///< Asks for the sample.
  std::optional<DType> sums = {};
  bool is_weight = false;
};

struct Forms {
  std::optional<Dense> plain;
  std::optional<Dense> transpose;
  std::optional<Sparse> sampled_t;
  Part sums;
};

/// A new mask by `algorithm`, which is written to `mask` unless that is null; or, with no
/// algorithm, the one that `mask` holds.
struct Masking {
  std::optional<two_four::Algorithm> algorithm;
  uint8_t* mask = nullptr;
  bool is_weight = true;
};

/// An operator call whose products give `dtype`. With `each_row`, FP8 has a scale for each row of
/// all but a 2:4 weight, so that no token affects another, and there is no transpose or sample.
class Products : public Call {
 public:
  Products(const Tensor& first, DType dtype, bool fp8, bool each_row = false)
      : Call(first), dtype_(dtype), fp8_(fp8), each_row_(each_row) {}

  DType dtype() const { return dtype_; }
  bool fp8() const { return fp8_; }
  bool each_row() const { return each_row_; }
  DType operand_dtype() const { return fp8_ ? DType::kFloat8 : dtype_; }

  /// In FP8, one of three places for a matrix's maxima. The passes here use the first. Else null.
  float* maxima(int place);

  /// From now on, small temporaries share one allocation, which spares the host a dozen in FP8.
  void pool_temporaries() { pool_ = empty_bytes({kPoolBytes}); }

  /// Room that ends with the call, and room whose owner holds nothing else.
  Sparse room(int64_t rows, int64_t cols, DType dtype);
  Sparse lasting_room(int64_t rows, int64_t cols, DType dtype) const;

  /// Room for `like` under a mask, in the form that its product with x will read.
  Sparse room_to_multiply(const Dense& x, const MatrixView& like);
  bool expands(const Dense& x, int64_t out_features) const;

  /// Masks `matrix` into whichever of the two is not null.
  void pack(const Matrix& matrix, const Masking& masking, const Sparse* plain,
            const Sparse* transpose);

  /// `wide` as a product reads it. `found` is its maxima, or null to find them.
  Sparse as_operand(const Sparse& wide, const float* found);
  Forms forms(const Matrix& x, const float* found, const Wanted& wanted);
  Matrix expanded(const Sparse& wide) const;

  /// The matrix in `dtype()`, copied if need be.
  Matrix converted(const Matrix& matrix) const;

  /// y = x w^T + bias. `choice` indexes the core's sparse plans; -1 leaves it to the store.
  void multiply(const Dense& x, const Sparse& w, const Part& bias, const Matrix& y,
                int64_t choice = -1);
  void multiply(const Dense& x, const Sparse& w, const Part& bias, const fused::Epilogue& epilogue);
  void multiply(const Dense& x, const Dense& w, const Part& bias, const Matrix& y) const;

 private:
  static constexpr int64_t kPoolBytes = 1 << 20;

  /// The offset of that many bytes in the pool, if they fit.
  std::optional<int64_t> pooled(int64_t bytes);
  Bytes temporary(int64_t bytes);
  int64_t row_scale_bytes(int64_t rows) const {
    return each_row_ ? rows * int64_t{sizeof(float)} : 0;
  }
  Workspace scratch(int64_t bytes);
  const float* find_maxima(const two_four::Packed& packed);
  /// Null where the pass that rounds x finds them itself.
  fp8::Maxima find_maxima(const Matrix& x, bool is_weight);

  DType dtype_;
  bool fp8_;
  bool each_row_;
  std::optional<Bytes> maxima_;
  Part pool_;
  int64_t pooled_ = 0;
};

mvue::Draw draw_of(const Call& call, const Tensor& seed, int64_t stream);

/// Python names these by their places in the lists, which it reads from `two_four_names`.
template <class Value>
struct Named {
  const char* name;
  Value value;
};

template <class Value, size_t kCount>
Value named(const Named<Value> (&list)[kCount], int64_t place) {
  if (place < 0 || place >= int64_t{kCount}) throw std::invalid_argument("thinly: unknown setting");
  return list[place].value;
}

inline constexpr Named<two_four::Algorithm> kAlgorithms[] = {
    {"magnitude", two_four::Algorithm::kMagnitude},
    {"signed", two_four::Algorithm::kSigned},
    {"causal", two_four::Algorithm::kCausal},
    {"rows", two_four::Algorithm::kRows}};

inline constexpr Named<fused::Activation> kFunctions[] = {
    {"gelu", fused::Activation::kGelu},
    {"gelu_tanh", fused::Activation::kGeluTanh},
    {"relu", fused::Activation::kRelu},
    {"squared_relu", fused::Activation::kSquaredRelu},
    {"silu", fused::Activation::kSilu}};

/// Which operand of a layer is 2:4.
enum class Operand : int { kWeights, kNone, kInput, kActivations };

inline constexpr Named<Operand> kOperands[] = {{"weights", Operand::kWeights},
                                               {"none", Operand::kNone},
                                               {"input", Operand::kInput},
                                               {"activations", Operand::kActivations}};

}  // namespace thinly::adapter
