// The operands of a 2:4 product in FP8 (e4m3), on Hopper or a CPU.
//
// A matrix is quantised in two passes: one finds its maxima, and one rounds
// x * (448 / largest). An Inf or NaN anywhere makes the scale, and so the whole product, not
// finite. With `each_row`, one pass does the same for every row alone, and reads no maxima.
#pragma once

#include "thinly/mvue.h"

namespace thinly::fp8 {

/// A pass leaves this many partial maxima of |x|, which spares it atomics and a cleared buffer.
inline constexpr int kMaximaCount = 256;

/// An MVUE sample is at most this many times the largest of what was sampled.
inline constexpr float kSampleHeadroom = 2;

constexpr int64_t row_bytes(int64_t cols) { return (cols + 127) / 128 * 128; }
int64_t values_bytes(int64_t rows, int64_t cols);
int64_t metadata_bytes(int64_t rows, int64_t cols);

/// Rows of `row_bytes(cols)`. An element stands for its value times `*scale`. Null `data` is
/// absent.
struct Matrix {
  void* data = nullptr;
  float* scale = nullptr;
  int64_t rows = 0;
  int64_t cols = 0;
  bool each_row = false;  ///< Whether `scale` has one for each row.
};

/// A 2:4 matrix in records of 64 x 128. Null `values` is absent.
struct Packed {
  void* values = nullptr;
  void* metadata = nullptr;
  float* scale = nullptr;
  int64_t rows = 0;
  int64_t cols = 0;
  bool each_row = false;  ///< Whether `scale` has one for each row.
};

/// Why the target cannot run FP8 products whose results have this dtype, or null. A result may also
/// be fp32 if it has no epilogue, and so may what is rounded, unless it is sampled or packed.
const char* unsupported_reason(const Target& target, DType dtype);

/// On a GPU, `elements` must be 16-byte aligned.
void find_maxima(const Context& context, const VectorView& elements, float* maxima);

/// What `quantise` and `tile` scale by: a matrix's maxima, or a guess at them.
struct Maxima {
  const float* values;
  float* exceeding = nullptr;  ///< With a guess: zeros, where a pass notes any size above it.

  Maxima(const float* found) : values(found) {}
};

/// Spares a large weight most of its first pass. The scale is then for four times the largest of
/// the first sixteenth of `elements`, or for the true largest if that is more. In that case a GPU
/// rounds twice. `room` takes twice `kMaximaCount`.
Maxima guess_maxima(const Context& context, const VectorView& elements, float* room);

/// What one pass over a dense matrix writes. Any part may be absent. Only `plain` may have a
/// scale for each row, and it must then come alone.
struct Outputs {
  Matrix plain = {};
  Matrix transpose = {};
  Packed sampled_t = {};  ///< As `mvue::sample`, scaled for twice the largest: the bound.
  mvue::Draw draw = {};
  MutableVectorView sums = {};  ///< Of the columns before rounding. Needs `mvue::sums_workspace`.
};

void quantise(const Context& context, const MatrixView& matrix, Maxima maxima,
              const Outputs& outputs, Workspace workspace);

/// As `two_four::Outputs`. Any part may be absent.
struct TileOutputs {
  Packed packed = {};
  Packed packed_t = {};
  uint8_t* tile_mask = nullptr;
};

int64_t tile_workspace(const Target& target, const MatrixView& matrix);

/// `two_four::tile` with results in FP8, given the whole matrix's maxima. With `given`, a tile
/// mask, it is `two_four::apply`.
void tile(const Context& context, const MatrixView& matrix, two_four::Algorithm algorithm,
          const uint8_t* given, Maxima maxima, const TileOutputs& outputs, Workspace workspace);

/// Quantises a packed matrix, given the maxima of its values.
void quantise(const Context& context, const two_four::Packed& from, const float* maxima,
              const Packed& to);

}  // namespace thinly::fp8
