// Sparse matrices and their products, in every format and encoding. docs/file-format.md and
// docs/cpp.md give the layouts.
//
// Bad arguments throw std::invalid_argument before any kernel runs. The products trust a pattern's
// indices, so pass those from a user or a file through `validate` first.
//
// On a GPU, a pattern's arrays lie in device memory, and values and bitmasks start on a 16-byte
// boundary.
#pragma once

#include <array>
#include <compare>
#include <string>
#include <vector>

#include "thinly/context.h"
#include "thinly/fused.h"
#include "thinly/view.h"

namespace thinly::sparse {

enum class Format : int {
  kCsr,      ///< Offsets and columns. Values are in the same order, unless it has `sources`.
  kBitmask,  ///< One bit for each entry. Values are in CSR order.
  kTwoFour,  ///< The same bits, with two slots of values for each group of four.
  kBlock,    ///< Offsets and columns of blocks, whose sides are each 16, 32, 64 or 128.
  kPacked,   ///< What `two_four::tile` packs. It serves only `linear`.
};

/// Which entries of a matrix are kept, and where their values lie. Planning reads no array.
struct Pattern {
  Format format = Format::kCsr;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t kept = 0;   ///< Entries, or blocks for kBlock. For kTwoFour, an upper bound will do.
  int64_t slots = 0;  ///< The length of its values, spare slots included.
  int64_t block_rows = 1;
  int64_t block_cols = 1;

  const uint8_t* bitmask = nullptr;         ///< (rows, ceil(cols / 8)), lowest bit first.
  const int64_t* row_offsets = nullptr;     ///< On a GPU, kBitmask needs those of `count_rows`.
  const int32_t* column_indices = nullptr;  ///< Ascending within a row.
  const int32_t* sources = nullptr;  ///< Optional: each entry's or block's place in the values.
  bool column_major_blocks = false;
  const void* gaps = nullptr;  ///< kBitmask: those of `find_gaps`, where a plan needs them.
  bool flipped = false;        ///< kTwoFour: the bitmask and the values are those of its transpose.

  /// kCsr, optional: `column_indices` again in 16 bits. A CPU then takes one token a fifth faster.
  const uint16_t* narrow_columns = nullptr;

  const void* metadata = nullptr;  ///< kPacked.

  constexpr bool has_bitmask() const {
    return format == Format::kBitmask || format == Format::kTwoFour;
  }
};

// A pattern of each format, with its counts worked out. Planning needs none of the arrays.

Pattern csr_pattern(int64_t rows, int64_t cols, int64_t kept, const int64_t* row_offsets = nullptr,
                    const int32_t* column_indices = nullptr);
Pattern bitmask_pattern(int64_t rows, int64_t cols, int64_t kept, const uint8_t* bitmask = nullptr);
Pattern two_four_pattern(int64_t rows, int64_t cols, const uint8_t* bitmask = nullptr);
Pattern block_pattern(int64_t rows, int64_t cols, int64_t block_rows, int64_t block_cols,
                      int64_t blocks, const int64_t* row_offsets = nullptr,
                      const int32_t* column_indices = nullptr);
Pattern packed_pattern(int64_t rows, int64_t cols, const void* metadata = nullptr);

// The functions on patterns alone run on the host, once for each pattern.

enum class Order : int { kAscending, kAny };

/// Throws, naming the row, unless the pattern is well formed. Returns whether its columns ascend;
/// under Order::kAny, only those that do are known to be free of repeats.
bool validate(const Pattern& pattern, Order order = Order::kAscending);

/// How many entries or blocks it keeps.
int64_t count_kept(const Pattern& pattern);

/// Writes where each row of a bitmask starts among the kept entries, and then their number.
void count_rows(const Pattern& pattern, int64_t* row_offsets);

/// A GPU multiplies few tokens by a kBitmask pattern through its gaps: about a byte for each entry,
/// on a 16-byte boundary. The pattern may have up to 65,536 columns.
int64_t gaps_bytes(const Pattern& pattern);
void find_gaps(const Pattern& pattern, void* gaps);

/// Whether a kTwoFour pattern keeps at most two of every aligned four in its columns too.
bool is_two_four_both_ways(const Pattern& pattern);

/// The transpose of such a pattern, over the same arrays. It serves `linear` on a GPU, in 16 bits.
Pattern flip(const Pattern& pattern);

/// Room for a derived pattern: an offset for each of its rows or block rows and one more, and
/// `count_kept` of each of the others.
struct Indices {
  int64_t* row_offsets = nullptr;
  int32_t* column_indices = nullptr;
  int32_t* sources = nullptr;  ///< Only `to_csr` of a kBitmask pattern needs none.
};

/// A pattern with a bitmask as kCsr, over the same values.
Pattern to_csr(const Pattern& pattern, const Indices& room);

/// The transpose of a kCsr or kBlock pattern, over the same values.
Pattern transpose(const Pattern& pattern, const Indices& room);

/// How values are stored, and what is done to x.
enum class Encoding : int {
  kPlain,  ///< The values, x and y share one dtype.
  kFp8,    ///< An `fp8::Matrix` times an `fp8::Packed`, each with one scale.

  /// kTwoFour values in kFloat8 with a scale for each row, as `quantise_rows` makes them, so
  /// with zero in spare slots. The product rounds each token of x by the same rule, and y = sum *
  /// token's scale * row's scale + bias. A token with an Inf or NaN gives NaN throughout, and
  /// touches no other.
  kFp8Rows,
};

/// Rounds the values of a kTwoFour pattern to kFloat8, on the CPU. With m = max(1e-30, a row's
/// largest size) in fp32, a value becomes the nearest to value * (448 / m), and the row's scale is
/// m / 448. Spare slots become zero. Throws, naming the row, if a kept value is not finite.
void quantise_rows(const Context& context, const Pattern& pattern, const VectorView& values,
                   void* quantised, float* scales);

// The operands of `linear`. Each converts from the forms in which it may come.

/// Rows of x that lie together, each group with a weight of its own, as a mixture's experts have.
/// Group g has the rows from `ends[g - 1]`, or 0, to `ends[g]`.
///
/// w is then one kTwoFour pattern, with the groups' rows stacked, and so are its scales and the
/// bias. y has the columns of one group. A group with no rows is not read. Rows of x from the last
/// end on have no effect, and those of y are not written. Ends that descend or lie outside x leave
/// y unspecified, but nothing outside the operands is touched.
struct Groups {
  int64_t count = 0;              ///< Zero if x is not grouped.
  const int32_t* ends = nullptr;  ///< On the operation's device. The host never reads a GPU's.
};

struct Input {
  MatrixView matrix;
  const float* scale = nullptr;
  bool each_row = false;  ///< Whether `scale` has one for each row.
  Groups groups;

  Input(const MatrixView& x, const Groups& sorted) : matrix(x), groups(sorted) {}
  Input(const MatrixView& x) : matrix(x) {}
  Input(const MutableMatrixView& x) : matrix(x) {}
  Input(const fp8::Matrix& x)
      : matrix{x.data, DType::kFloat8, x.rows, x.cols, fp8::row_bytes(x.cols), 1},
        scale(x.scale),
        each_row(x.each_row) {}
};

struct Weight {
  Pattern pattern;
  VectorView values;
  const float* scales = nullptr;  ///< Of kFloat8 values: one if it is packed, or else one a row.
  bool each_row = false;          ///< Whether a packed one has one a row too.

  Weight(const Pattern& on, const VectorView& kept, const float* row_scales = nullptr)
      : pattern(on), values(kept), scales(row_scales) {}
  Weight(const two_four::Packed& w)
      : pattern(packed_pattern(w.rows, w.cols, w.metadata)),
        values{w.values, w.dtype, pattern.slots} {}
  Weight(const two_four::MutablePacked& w) : Weight(two_four::Packed(w)) {}
  Weight(const fp8::Packed& w)
      : Weight(two_four::Packed{w.values, w.metadata, DType::kFloat8, w.rows, w.cols}) {
    scales = w.scale;
    each_row = w.each_row;
  }
};

/// y, or an epilogue with its own outputs, which must outlive the call.
struct Output {
  MutableMatrixView matrix;
  const fused::Epilogue* epilogue = nullptr;

  Output(const MutableMatrixView& y) : matrix(y) {}
  Output(const fused::Epilogue& fused) : matrix(fused.result()), epilogue(&fused) {}
};

enum class Product : int {
  kLinear,      ///< x w^T
  kTransposed,  ///< x w, which is `linear` on the `transpose` of the pattern
  kSampled,
};

struct Problem {
  Product product = Product::kLinear;
  DType dtype = DType::kFloat32;  ///< Of the result.
  int64_t tokens = 0;             ///< The rows of x, or the length of the sampled product's sums.

  /// Of x and y, or of lhs and rhs. Only a GPU's workspace depends on it, and kOther needs most.
  std::array<Storage, 2> storage = {Storage::kOther, Storage::kOther};
  Encoding encoding = Encoding::kPlain;
  bool fused = false;  ///< It ends in a `fused::Epilogue`, which takes a packed weight.
  int64_t groups = 0;  ///< `Groups::count`. `tokens` is then the rows of all groups together.

  static Problem of(const Input& x, const Weight& w, const Output& y);
  static Problem of_sampled(const MatrixView& lhs, const MatrixView& rhs);

  bool operator==(const Problem&) const = default;
};

enum class Kernel : int {
  kExpand,  ///< Use `expand`, `gather` or `two_four::unpack` with a dense product, or do not fuse.
  kCpuFewTokens,  ///< Reads the values in place.
  kCpuPanels,
  kGpuRows,  ///< This and the next four are for few tokens, and read the values in place.
  kGpuGaps,
  kGpuFewBitmask,
  kGpuFewTwoFour,
  kGpuFewBlocks,
  kGpuTwoFour,  ///< Packs the values for kGpuPacked.
  kGpuCsr,
  kPortableBlocks,
  kHopperBlocks,
  kGpuPacked,
  kHopperFused,
  kHopperInPlace,  ///< Reads a kTwoFour pattern and its values where they lie, in 16 bits or FP8.
  kPortableFp8,
  kCpuGroups,
  kPortableGroups,
};

struct Plan {
  Kernel kernel = Kernel::kExpand;
  bool needs_csr = false;  ///< The product takes the pattern's `to_csr`, and not its bitmask.
  int64_t workspace_bytes = 0;
  const char* reason = nullptr;  ///< Why it expands.
  int setting = 0;               ///< Which of the kernel's variants runs.
  bool needs_gaps = false;       ///< The product reads the pattern's `gaps`.

  /// `plan` preferred it to expanding on a target that is not `timed`, so time the two once.
  bool untimed = false;
};

/// All that a plan depends on. Planning searches and remembers nothing, so keep plans under these.
struct Key {
  std::array<int64_t, 8> words;

  auto operator<=>(const Key&) const = default;

  struct Hash {
    size_t operator()(const Key& key) const;
  };
};

Key key_of(const Target& target, const Pattern& pattern, const Problem& problem);

/// A CSR matrix of more entries than this is never written out in full.
inline constexpr int64_t kMostExpanded = int64_t{1} << 28;

/// Whether expanding is a choice. Otherwise `plan` answers so only where no sparse kernel runs.
bool may_expand(const Pattern& pattern, const Problem& problem);

/// The plan expected to be fastest.
Plan plan(const Target& target, const Pattern& pattern, const Problem& problem);

/// The best plan with a sparse kernel. Throws if the target has none.
Plan sparse_plan(const Target& target, const Pattern& pattern, const Problem& problem);

/// Every plan with a sparse kernel that can run the problem, the likeliest to win first.
std::vector<Plan> sparse_plans(const Target& target, const Pattern& pattern,
                               const Problem& problem);

/// The plan with this kernel and setting. Throws unless it can run the problem.
Plan plan_with(const Target& target, const Pattern& pattern, const Problem& problem, Kernel kernel,
               int setting);

/// A plan's kernel and setting in words, such as "csr staged 512x64".
std::string describe(const Target& target, const Plan& plan);

/// y = x w^T + bias, accumulated in fp32 or better; in FP8, a GPU's tensor cores keep fewer bits.
/// `bias` is optional and may have any dtype. For w @ d, pass d.t() and the result's t(). With an
/// epilogue on a GPU, x must be row-major.
void linear(const Context& context, const Plan& plan, const Input& x, const Weight& w,
            const VectorView& bias, const Output& y, Workspace workspace);

/// The same, where w is `values` on `pattern`.
inline void linear(const Context& context, const Plan& plan, const MatrixView& x,
                   const Pattern& pattern, const VectorView& values, const VectorView& bias,
                   const MutableMatrixView& y, Workspace workspace) {
  linear(context, plan, x, {pattern, values}, bias, y, workspace);
}

/// Writes the values of lhs rhs^T on the pattern, and zero to spare slots.
void sampled(const Context& context, const Plan& plan, const Pattern& pattern,
             const MatrixView& lhs, const MatrixView& rhs, const MutableVectorView& values,
             Workspace workspace);

/// The workspace that `expand` and `gather` need.
int64_t conversion_workspace(const Target& target, const Pattern& pattern);

/// Writes the matrix out in full, with zeros where it is pruned.
void expand(const Context& context, const Pattern& pattern, const VectorView& values,
            const MutableMatrixView& dense, Workspace workspace);

/// Takes the kept entries of a dense matrix, and writes zero to spare slots.
void gather(const Context& context, const Pattern& pattern, const MatrixView& dense,
            const MutableVectorView& values, Workspace workspace);

}  // namespace thinly::sparse
