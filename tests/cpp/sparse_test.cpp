// Fixed patterns through the public API, against a loop in double precision.
#include "thinly/sparse.h"

#include <cmath>

#include "support.h"

namespace thinly::sparse {
namespace {

using test::Buffer;
using test::RandomMatrix;

constexpr Context kCpu = {};

/// Arrays for a derived pattern.
struct Room {
  std::vector<int64_t> offsets;
  std::vector<int32_t> columns;
  std::vector<int32_t> sources;

  explicit Room(const Pattern& pattern)
      : offsets(pattern.rows + pattern.cols + 1),
        columns(count_kept(pattern)),
        sources(columns.size()) {}
  Indices indices() { return {offsets.data(), columns.data(), sources.data()}; }
};

/// A random pattern with random values, and the matrix that they make. Spare slots hold NaN.
struct Matrix {
  Pattern pattern;
  std::vector<int64_t> offsets = {0};
  std::vector<int32_t> columns;
  std::vector<uint8_t> bits;
  std::vector<float> values;
  std::vector<int64_t> slot_at;  ///< For each entry of the matrix; -1 where it is pruned.

  Matrix(Format format, int64_t rows, int64_t cols)
      : pattern{.format = format, .rows = rows, .cols = cols},
        bits(rows * ceil_div(cols, 8)),
        slot_at(rows * cols, -1) {
    format == Format::kTwoFour ? fill_groups() : fill_blocks();
    const RandomMatrix numbers(rows, cols, 2);
    values.assign(pattern.slots, NAN);
    for (int64_t i = 0; i < rows * cols; ++i) {
      if (slot_at[i] < 0) continue;
      values[slot_at[i]] = numbers.values[i];
      bits[i / cols * ceil_div(cols, 8) + i % cols / 8] |= 1U << i % cols % 8;
    }
    if (pattern.has_bitmask()) {
      pattern.bitmask = bits.data();
    } else {
      pattern.row_offsets = offsets.data();
      pattern.column_indices = columns.data();
    }
  }

  double operator()(int64_t row, int64_t col) const {
    const int64_t slot = slot_at[row * pattern.cols + col];
    return slot < 0 ? 0 : values[slot];
  }
  VectorView view() const { return {values.data(), DType::kFloat32, pattern.slots}; }

 private:
  void fill_groups() {
    const int64_t groups = ceil_div(pattern.cols, 4);
    pattern.kept = pattern.slots = pattern.rows * groups * 2;
    std::mt19937 generator(1);
    for (int64_t group = 0; group < pattern.rows * groups; ++group) {
      for (int64_t i = 0, taken = 0; i < 4 && taken < 2; ++i) {
        const int64_t col = group % groups * 4 + i;
        if (col >= pattern.cols || generator() % 2 == 0) continue;
        slot_at[group / groups * pattern.cols + col] = 2 * group + (i == 3 ? 1 : taken);
        ++taken;
      }
    }
  }

  void fill_blocks() {
    const int64_t height = pattern.block_rows = pattern.format == Format::kBlock ? 32 : 1;
    const int64_t width = pattern.block_cols = pattern.format == Format::kBlock ? 16 : 1;
    std::mt19937 generator(1);
    for (int64_t top = 0; top < pattern.rows; top += height) {
      for (int64_t left = 0; left < pattern.cols; left += width) {
        if (top == height || generator() % 4 != 0) continue;
        columns.push_back(static_cast<int32_t>(left / width));
        for (int64_t i = 0; i < height * width; ++i, ++pattern.slots) {
          const int64_t row = top + i / width;
          const int64_t col = left + i % width;
          if (row < pattern.rows && col < pattern.cols) {
            slot_at[row * pattern.cols + col] = pattern.slots;
          }
        }
      }
      offsets.push_back(pattern.kept = std::ssize(columns));
    }
  }
};

template <class Term>
void expect_sum(double actual, int64_t count, const Term& term) {
  double sum = 0;
  double size = 0;
  for (int64_t i = 0; i < count; ++i) {
    sum += term(i);
    size += std::abs(term(i));
  }
  ASSERT_NEAR(actual, sum, 1e-6 * size);
}

constexpr std::array kFormats = {Format::kCsr, Format::kBitmask, Format::kTwoFour, Format::kBlock};

class SparseProducts : public test::OnEachCpu {
 protected:
  static constexpr int64_t kRows = 107;
  static constexpr int64_t kCols = 301;

  /// Calls `check(matrix, its pattern as the plan wants it, plan, workspace, tokens)` for each
  /// case.
  template <class Check>
  static void for_each_case(Product product, const Check& check) {
    for (const Format format : kFormats) {
      const Matrix w(format, kRows, kCols);
      ASSERT_TRUE(validate(w.pattern));
      for (const int64_t tokens : {1, 3, 5, 20, 70, 150, 600}) {
        SCOPED_TRACE(testing::Message() << "format " << static_cast<int>(format) << ", " << tokens);
        const Plan chosen =
            sparse_plan(target_of(Device::kCpu), w.pattern, {product, DType::kFloat32, tokens});
        Room room(w.pattern);
        const Buffer scratch(chosen.workspace_bytes);
        check(w, chosen.needs_csr ? to_csr(w.pattern, room.indices()) : w.pattern, chosen,
              scratch.workspace(), tokens);
      }
    }
  }
};

TEST_P(SparseProducts, Linear) {
  for_each_case(Product::kLinear, [](const Matrix& w, const Pattern& pattern, const Plan& chosen,
                                     Workspace workspace, int64_t tokens) {
    const RandomMatrix x(tokens, kCols, 3);
    const RandomMatrix bias(1, kRows, 4);
    const RandomMatrix y(tokens, kRows, 5);
    linear(kCpu, chosen, x.view, pattern, w.view(), {bias.view.data, DType::kFloat32, kRows},
           y.view, workspace);
    for (int64_t i = 0; i < tokens * kRows && !HasFailure(); ++i) {
      expect_sum(y.values[i], kCols + 1, [&](int64_t col) {
        return col == kCols ? bias(0, i % kRows) : x(i / kRows, col) * w(i % kRows, col);
      });
    }
  });
}

TEST_P(SparseProducts, OneTokenOnNarrowColumns) {
  constexpr int64_t kWidest = 1 << 16;
  Matrix w(Format::kCsr, 3, kWidest);
  const std::vector<uint16_t> narrow(w.columns.begin(), w.columns.end());
  w.pattern.narrow_columns = narrow.data();
  const RandomMatrix x(1, kWidest, 3);
  const RandomMatrix y(1, 3, 5);
  const Plan chosen = sparse_plan(target_of(Device::kCpu), w.pattern, {.tokens = 1});
  linear(kCpu, chosen, x.view, w.pattern, w.view(), {}, y.view,
         Buffer(chosen.workspace_bytes).workspace());
  for (int64_t row = 0; row < 3; ++row) {
    expect_sum(y.values[row], kWidest, [&](int64_t col) { return x(0, col) * w(row, col); });
  }
}

TEST_P(SparseProducts, Transposed) {
  for_each_case(Product::kTransposed, [](const Matrix& w, const Pattern& pattern,
                                         const Plan& chosen, Workspace workspace, int64_t tokens) {
    Room room(pattern);
    const Pattern transposed = transpose(pattern, room.indices());
    ASSERT_TRUE(validate(transposed));
    const RandomMatrix x(tokens, kRows, 3);
    const RandomMatrix y(tokens, kCols, 5);
    linear(kCpu, chosen, x.view, transposed, w.view(), {}, y.view, workspace);
    for (int64_t i = 0; i < tokens * kCols && !HasFailure(); ++i) {
      expect_sum(y.values[i], kRows,
                 [&](int64_t row) { return x(i / kCols, row) * w(row, i % kCols); });
    }
  });
}

TEST_P(SparseProducts, Sampled) {
  for_each_case(Product::kSampled, [](const Matrix& w, const Pattern& pattern, const Plan& chosen,
                                      Workspace workspace, int64_t tokens) {
    const RandomMatrix lhs(kRows, tokens, 3);
    const RandomMatrix rhs(tokens, kCols, 4);
    std::vector<float> values(pattern.slots, NAN);
    sampled(kCpu, chosen, pattern, lhs.view, rhs.view.t(),
            {values.data(), DType::kFloat32, pattern.slots}, workspace);
    for (int64_t i = 0; i < kRows * kCols && !HasFailure(); ++i) {
      if (w.slot_at[i] < 0) continue;
      expect_sum(std::exchange(values[w.slot_at[i]], 0), tokens,
                 [&](int64_t token) { return lhs(i / kCols, token) * rhs(token, i % kCols); });
    }
    EXPECT_EQ(std::count(values.begin(), values.end(), 0), pattern.slots);
  });
}

/// Stands for kThreads threads, of which the last ends first.
template <int64_t kThreads>
void in_reversed_ranges(int64_t count, void (*body)(int64_t, int64_t, void*), void* state) {
  for (int64_t i = kThreads; i > 0; --i)
    body(count * (i - 1) / kThreads, count * i / kThreads, state);
}

TEST_P(SparseProducts, GiveTheSameBitsOnAnyThreads) {
  for (const Product product : {Product::kLinear, Product::kSampled}) {
    for_each_case(product, [=](const Matrix& w, const Pattern& pattern, const Plan& chosen,
                               Workspace workspace, int64_t tokens) {
      const RandomMatrix x(tokens, kCols, 3);
      const auto result_on = [&](ParallelFor threads) {
        const Context context = {.parallel_for = threads};
        const RandomMatrix y(tokens, kRows, 4);
        std::vector<float> values(pattern.slots);
        if (product == Product::kLinear) {
          linear(context, chosen, x.view, pattern, w.view(), {}, y.view, workspace);
          return y.values;
        }
        sampled(context, chosen, pattern, y.view.t(), x.view.t(),
                {values.data(), DType::kFloat32, pattern.slots}, workspace);
        return values;
      };
      const std::vector<float> alone = result_on(nullptr);
      for (const auto threads : {in_reversed_ranges<2>, in_reversed_ranges<7>}) {
        EXPECT_TRUE(result_on(threads) == alone);
      }
    });
  }
}

TEST_P(SparseProducts, SampledOnATransposeInSeveralParts) {
  constexpr int64_t kSide = 700;
  for (const Format format : {Format::kCsr, Format::kBlock}) {
    const Matrix w(format, kSide, kSide);
    Room room(w.pattern);
    const Pattern transposed = transpose(w.pattern, room.indices());
    for (const int64_t tokens : {3, 70, 270}) {
      const RandomMatrix lhs(kSide, tokens, 3);
      const RandomMatrix rhs(kSide, tokens, 4);
      const Plan chosen = sparse_plan(target_of(Device::kCpu), transposed,
                                      {Product::kSampled, DType::kFloat32, tokens});
      std::vector<float> values(w.pattern.slots, NAN);
      sampled(kCpu, chosen, transposed, lhs.view, rhs.view,
              {values.data(), DType::kFloat32, w.pattern.slots},
              Buffer(chosen.workspace_bytes).workspace());
      for (int64_t i = 0; i < kSide * kSide && !HasFailure(); ++i) {
        if (w.slot_at[i] < 0) continue;
        expect_sum(values[w.slot_at[i]], tokens,
                   [&](int64_t token) { return lhs(i % kSide, token) * rhs(i / kSide, token); });
      }
    }
  }
}

TEST_P(SparseProducts, ExpandAndGather) {
  for (const Format format : kFormats) {
    const Matrix w(format, kRows, kCols);
    const Buffer scratch(conversion_workspace(target_of(Device::kCpu), w.pattern));
    const RandomMatrix plain(kRows, kCols, 3);
    const RandomMatrix transposed(kCols, kRows, 3);
    for (const MutableMatrixView& dense : {plain.view, transposed.view.t()}) {
      expand(kCpu, w.pattern, w.view(), dense, scratch.workspace());
      const auto* entries = static_cast<const float*>(dense.data);
      for (int64_t i = 0; i < kRows * kCols; ++i) {
        ASSERT_EQ(entries[i / kCols * dense.row_stride + i % kCols * dense.col_stride],
                  w(i / kCols, i % kCols));
      }
      std::vector<float> values(w.pattern.slots, NAN);
      gather({.parallel_for = in_reversed_ranges<7>}, w.pattern, dense,
             {values.data(), DType::kFloat32, w.pattern.slots}, scratch.workspace());
      for (int64_t i = 0; i < w.pattern.slots; ++i) {
        ASSERT_EQ(values[i], std::isnan(w.values[i]) ? 0 : w.values[i]);
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, SparseProducts, test::cpu_backends(), test::backend_name);

TEST(SparsePattern, ExactlyTheGroupsOfThreeOrFourAreNotTwoFour) {
  for (unsigned byte = 0; byte < 256; ++byte) {
    const auto bits = static_cast<uint8_t>(byte);
    const Pattern pattern = {
        .format = Format::kTwoFour, .rows = 1, .cols = 8, .slots = 4, .bitmask = &bits};
    const bool crowded = __builtin_popcount(byte & 15U) > 2 || __builtin_popcount(byte >> 4) > 2;
    EXPECT_EQ(test::rejection([&] { validate(pattern); }).empty(), !crowded) << byte;
  }
}

TEST(SparsePattern, MalformedIndicesNameTheRow) {
  Matrix w(Format::kCsr, 3, 40);
  std::swap(w.columns[0], w.columns[1]);
  EXPECT_FALSE(validate(w.pattern, Order::kAny));
  EXPECT_REJECTED(validate(w.pattern), "columns of row 0 do not ascend");
  w.columns.back() = 40;
  EXPECT_REJECTED(validate(w.pattern, Order::kAny), "row 2 has the column index 40");
  w.offsets[2] = 0;
  EXPECT_REJECTED(validate(w.pattern), "go down at row 1");
}

TEST(SparsePlan, ExpandsOnlyWhereThatIsFasterOrThereIsNoKernel) {
  const auto with = [](int64_t kept) {
    return Pattern{.rows = 1000, .cols = 1000, .kept = kept, .slots = kept};
  };
  const Problem problem = {.tokens = 512};
  EXPECT_EQ(plan({Backend::kAvx2}, with(100'000), problem).kernel, Kernel::kCpuPanels);
  EXPECT_EQ(plan({Backend::kAvx2}, with(900'000), problem).kernel, Kernel::kExpand);
  EXPECT_EQ(sparse_plan({Backend::kAvx2}, with(900'000), problem).kernel, Kernel::kCpuPanels);
}

TEST(SparsePlan, TheWorkspaceStopsGrowingWithTheTokens) {
  const Pattern pattern = {.rows = 768, .cols = 3072, .kept = 236'000, .slots = 236'000};
  for (const Product product : {Product::kLinear, Product::kTransposed, Product::kSampled}) {
    const auto bytes = [&](int64_t tokens) {
      return plan({Backend::kAvx512}, pattern, {product, DType::kFloat32, tokens}).workspace_bytes;
    };
    EXPECT_LE(bytes(512), 512 * (768 + 3072) * 4);
    EXPECT_EQ(bytes(512), bytes(1'000'000));
  }
}

TEST(SparseCalls, BadArgumentsAreRejected) {
  const Matrix w(Format::kBitmask, 8, 40);
  const RandomMatrix x(70, 40, 1);
  const RandomMatrix y(70, 8, 2);
  const Plan chosen = sparse_plan(target_of(Device::kCpu), w.pattern, {.tokens = 70});
  Room room(w.pattern);
  const Pattern csr = to_csr(w.pattern, room.indices());
  EXPECT_REJECTED(linear(kCpu, chosen, x.view, w.pattern, w.view(), {}, y.view, {}), "to_csr");
  EXPECT_REJECTED(linear(kCpu, chosen, x.view, csr, w.view(), {}, y.view, {}), "workspace");
  EXPECT_REJECTED(linear(kCpu, {}, x.view, csr, w.view(), {}, y.view, {}), "the plan expands");
  EXPECT_REJECTED(linear(kCpu, chosen, y.view, csr, w.view(), {}, y.view, {}), "x is 70 x 8");
  EXPECT_REJECTED(linear(kCpu, chosen, x.view, csr, {}, {}, y.view, {}), "there are 0 values");
}

}  // namespace
}  // namespace thinly::sparse
