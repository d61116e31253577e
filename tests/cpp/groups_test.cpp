// The grouped product and the routing around it, on exactly the memory that they ask for.
#include "support.h"
#include "thinly/routing.h"

namespace thinly::sparse {
namespace {

using test::Buffer;
using test::RandomMatrix;

constexpr int64_t kCount = 4;
constexpr int64_t kRows = 13;
constexpr int64_t kCols = 70;

/// Random experts under the tile rule.
struct Experts {
  RandomMatrix dense{kCount * kRows, kCols, 1};
  RandomMatrix bias{1, kCount* kRows, 2};
  std::vector<uint8_t> bits = std::vector<uint8_t>(kCount * kRows * ceil_div(kCols, 8));
  Pattern pattern = two_four_pattern(kCount * kRows, kCols, bits.data());
  std::vector<float> values = std::vector<float>(pattern.slots);
  RandomMatrix masked{kCount * kRows, kCols, 0};

  Experts() {
    const auto first = MatrixView::row_major(dense.view.data, DType::kFloat32, kRows, kCols);
    two_four::tile_stack({}, {first, kCount, kRows * kCols}, two_four::Algorithm::kMagnitude,
                         DType::kFloat32, {values.data(), bits.data()});
    expand({}, pattern, {values.data(), DType::kFloat32, pattern.slots}, masked.view, {});
  }

  void multiply(const Input& x, const MutableMatrixView& y) const {
    const Weight w(pattern, {values.data(), DType::kFloat32, pattern.slots});
    const Plan chosen = plan(target_of(Device::kCpu), pattern, Problem::of(x, w, y));
    linear({}, chosen, x, w, {bias.view.data, DType::kFloat32, pattern.rows}, y,
           Buffer(chosen.workspace_bytes).workspace());
  }

  double exact(const RandomMatrix& x, int64_t token, int64_t group, int64_t row) const {
    row += group * kRows;
    double sum = bias(0, row);
    for (int64_t col = 0; col < kCols; ++col) sum += x(token, col) * masked(row, col);
    return sum;
  }
};

class Grouped : public test::OnEachCpu {};
INSTANTIATE_TEST_SUITE_P(Cpu, Grouped, test::cpu_backends(), test::backend_name);

TEST_P(Grouped, ProductEqualsFp64AndLeavesLaterRows) {
  const Experts experts;
  EXPECT_TRUE(validate(experts.pattern));
  for (const int32_t many : {1, 9, 40, 130, 300}) {
    const std::array<int32_t, kCount> ends = {3, 3, 3 + many, 4 + many};
    const RandomMatrix x(many + 6, kCols, 3);
    const RandomMatrix y(many + 6, kRows, 4);
    const RandomMatrix before(many + 6, kRows, 4);
    experts.multiply({x.view, {kCount, ends.data()}}, y.view);
    for (int64_t token = 0; token < x.view.rows; ++token) {
      const int64_t group = std::ranges::upper_bound(ends, token) - ends.begin();
      for (int64_t row = 0; row < kRows; ++row) {
        ASSERT_NEAR(y(token, row),
                    group < kCount ? experts.exact(x, token, group, row) : before(token, row),
                    2e-5);
      }
    }
  }
}

TEST_P(Grouped, EndsAreClamped) {
  const Experts experts;
  const RandomMatrix x(20, kCols, 3);
  const RandomMatrix y(20, kRows, 4);
  const std::array<int32_t, kCount> ends = {INT32_MAX, INT32_MIN, 21, -1};
  experts.multiply({x.view, {kCount, ends.data()}}, y.view);
  EXPECT_NEAR(y(19, 0), experts.exact(x, 19, 2, 0), 2e-5);
}

TEST_P(Grouped, RoutingSumsEachTokensExperts) {
  const Experts experts;
  const std::array<int64_t, 6> choices = {3, 0, -1, 3, kCount, int64_t{1} << 32};
  std::array<int32_t, kCount> ends = {};
  std::array<int32_t, 6> pairs = {};
  std::array<int32_t, 6> places = {};
  const routing::Routes routes = {3, 2, kCount, ends.data(), pairs.data(), places.data()};
  routing::sort({}, choices.data(), routes,
                Buffer(routing::sort_workspace({}, routes)).workspace());
  EXPECT_EQ(ends, (std::array{1, 1, 1, 3}));
  EXPECT_EQ(pairs, (std::array{1, 0, 3, -1, -1, -1}));
  EXPECT_EQ(places, (std::array{1, 0, -1, 2, -1, -1}));

  const RandomMatrix x(3, kCols, 5);
  const RandomMatrix rows(6, kCols, 0);
  const RandomMatrix weights(3, 2, 6);
  const RandomMatrix y(3, kRows, 0);
  const Buffer room(6 * kRows * sizeof(float));
  const auto products = MutableMatrixView::row_major(room.data(), DType::kFloat32, 6, kRows);
  places[5] = 6;
  routing::dispatch({}, routes, x.view, {}, rows.view);
  experts.multiply({rows.view, routes.groups()}, products);
  routing::combine({}, routes, products, {weights.view.data, DType::kFloat32, 6}, y.view);
  for (int64_t row = 0; row < kRows; ++row) {
    EXPECT_NEAR(
        y(0, row),
        weights(0, 0) * experts.exact(x, 0, 3, row) + weights(0, 1) * experts.exact(x, 0, 0, row),
        5e-5);
    EXPECT_NEAR(y(1, row), weights(1, 1) * experts.exact(x, 1, 3, row), 5e-5);
    EXPECT_EQ(y(2, row), 0);
  }
}

TEST(Groups, HaveAKernelOnEveryTargetAndNeverExpand) {
  const Pattern large = two_four_pattern(int64_t{256} * 4096, 7168);
  for (const Target target :
       {Target{Backend::kAvx2}, {Backend::kPortable, 108, false}, {Backend::kHopper, 132}}) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
      for (const Encoding encoding : {Encoding::kPlain, Encoding::kFp8Rows}) {
        for (const int64_t tokens : {0, 1, 100'000}) {
          const Problem problem = {
              .dtype = dtype, .tokens = tokens, .encoding = encoding, .groups = 256};
          const Plan chosen = plan(target, large, problem);
          EXPECT_NE(chosen.kernel, Kernel::kExpand);
          EXPECT_FALSE(chosen.untimed);
        }
      }
    }
  }
  EXPECT_NE(key_of({}, large, {.groups = 2}), key_of({}, large, {.groups = 4}));
  EXPECT_REJECTED(plan({}, large, {.groups = 3}), "do not divide among 3 groups");
  EXPECT_REJECTED(plan({}, csr_pattern(4, 4, 1), {.groups = 2}), "2:4 pattern");
  EXPECT_REJECTED(plan({}, large, {.product = Product::kSampled, .groups = 2}), "only `linear`");
}

}  // namespace
}  // namespace thinly::sparse
