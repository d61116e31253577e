// The kernels as planning sees them: which problems each setting takes, how
// it divides the work, and what that costs. Plain host code.
#pragma once

#include <optional>

#include "cuda/dense/aligned.h"
#include "cuda/limits.h"
#include "formats/groups.h"
#include "formats/sparse_layout.h"

namespace thinly::sparse {

/// A product to be planned or launched. Its pattern is already that of the product's own rows.
struct Task {
  Target target;
  Pattern pattern;
  Problem problem;

  bool is(Format format, Encoding encoding = Encoding::kPlain) const {
    return pattern.format == format && problem.encoding == encoding;
  }

  /// Plain values on a fixed pattern, as it is stored.
  bool is_plain_and_fixed() const {
    return is(pattern.format) && pattern.format != Format::kPacked && !pattern.flipped;
  }
  bool is_linear() const { return problem.product != Product::kSampled; }
  bool is_narrow() const { return size_of(problem.dtype) == 2; }
  bool is_grouped() const { return problem.groups > 0; }

  /// The columns of y: the pattern's rows, or those of one group.
  int64_t features() const { return group_rows(pattern, problem.groups); }
  int element_bytes() const { return static_cast<int>(size_of(problem.dtype)); }
  double size() const {
    return static_cast<double>(pattern.rows) * static_cast<double>(pattern.cols);
  }

  /// The workspace of a kernel that needs x row-major.
  int64_t row_major_x_bytes() const {
    return problem.storage[0] == Storage::kRowMajor
               ? 0
               : cuda::aligned_bytes(problem.tokens, pattern.cols, problem.dtype);
  }

  /// Microseconds for work that the whole card shares, at an H100's or an A100's rates.
  double moving(double bytes) const;
  double multiplying(double products) const;

  /// Microseconds for `jobs` that each take one multiprocessor so many cycles.
  double running(int64_t jobs, double cycles) const;
};

/// The share of the matrix that a sparse kernel multiplies.
inline double density_of(const Pattern& pattern) {
  const double size = static_cast<double>(pattern.rows) * static_cast<double>(pattern.cols);
  const int64_t multiplied = pattern.kept * pattern.block_rows * pattern.block_cols;
  return size == 0 ? 0 : static_cast<double>(multiplied) / size;
}

struct Estimate {
  double microseconds;
  int64_t workspace_bytes = 0;
  bool needs_csr = false;
};

/// Whether a kernel takes products with `Groups`.
enum class Grouping : int { kNever, kAlways, kEither };

/// One kernel. `estimate` is empty for a setting that cannot run the task.
struct Variants {
  Kernel kernel;
  int settings;
  std::optional<Estimate> (*estimate)(const Task&, int setting);
  std::string (*describe)(const Target&, int setting);
  Grouping grouping = Grouping::kNever;
};

}  // namespace thinly::sparse

namespace thinly::cuda {

using namespace thinly::sparse;

inline constexpr int kFewTokens = 32;

/// These kernels take more tokens in several passes, each of kFewTokens.
constexpr bool runs_in_passes(Kernel kernel) {
  return kernel == Kernel::kGpuFewBitmask || kernel == Kernel::kGpuFewTwoFour ||
         kernel == Kernel::kGpuFewBlocks;
}
inline constexpr int kMostPasses = 4;

inline constexpr double kLaunchMicroseconds = 3;

}  // namespace thinly::cuda
