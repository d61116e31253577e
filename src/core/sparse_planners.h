// Each device's planning of the products on fixed patterns. The arguments have been checked.
#pragma once

#include <optional>

#include "thinly/sparse.h"

namespace thinly::sparse {

inline constexpr const char* kDenseIsFaster =
    "it keeps so many weights that a dense product is faster";

/// A CSR matrix of more entries than this is never written out in full.
inline constexpr int64_t kMostExpanded = int64_t{1} << 28;

/// The share of the matrix that a sparse kernel multiplies.
inline double density_of(const Pattern& pattern) {
  const double size = static_cast<double>(pattern.rows) * static_cast<double>(pattern.cols);
  const int64_t multiplied = pattern.kept * pattern.block_rows * pattern.block_cols;
  return size == 0 ? 0 : static_cast<double>(multiplied) / size;
}

Plan cpu_plan(const Target& target, const Pattern& pattern, const Problem& problem);
Plan cpu_sparse_plan(const Target& target, const Pattern& pattern, const Problem& problem);

/// Empty where no sparse kernel can run the problem.
std::optional<Plan> gpu_sparse_plan(const Target& target, const Pattern& pattern,
                                    const Problem& problem);
std::optional<Plan> gpu_plan_with(const Target& target, const Pattern& pattern,
                                  const Problem& problem, Kernel kernel, int setting);
std::vector<Plan> gpu_sparse_plans(const Target& target, const Pattern& pattern,
                                   const Problem& problem);
Plan gpu_plan(const Target& target, const Pattern& pattern, const Problem& problem);
std::string describe_gpu(const Target& target, const Plan& plan);

}  // namespace thinly::sparse
