#include "formats/number.h"

#include <gtest/gtest.h>

#include <cmath>

namespace thinly {
namespace {

template <class T>
class SixteenBits : public testing::Test {};
using Types = testing::Types<Half, BFloat16>;
TYPED_TEST_SUITE(SixteenBits, Types);

/// A positive number's value by the definition of its format. Infinity counts as the next power.
template <class T>
double defined_value(int bits) {
  const int fraction_bits = std::is_same_v<T, Half> ? 10 : 7;
  const int bias = std::is_same_v<T, Half> ? 15 : 127;
  const int exponent = bits >> fraction_bits;
  const int fraction = bits % (1 << fraction_bits) + (exponent > 0 ? 1 << fraction_bits : 0);
  return std::ldexp(fraction, std::max(exponent, 1) - bias - fraction_bits);
}

TYPED_TEST(SixteenBits, EveryFiniteNumberWidensExactly) {
  for (uint16_t bits = 0; bits < kInfinityBits<TypeParam>; ++bits) {
    const double value = defined_value<TypeParam>(bits);
    ASSERT_EQ(widen(TypeParam{bits}), value);
    ASSERT_EQ(widen(TypeParam{static_cast<uint16_t>(bits | 0x8000)}), -value);
  }
}

TYPED_TEST(SixteenBits, EveryMidpointRoundsToEven) {
  for (int bits = 0; bits < kInfinityBits<TypeParam>; ++bits) {
    const auto middle = static_cast<float>(
        (defined_value<TypeParam>(bits) + defined_value<TypeParam>(bits + 1)) / 2);
    ASSERT_EQ(convert<TypeParam>(middle).bits, bits + bits % 2);
    ASSERT_EQ(convert<TypeParam>(std::nextafter(middle, 0.0F)).bits, bits);
    ASSERT_EQ(convert<TypeParam>(-std::nextafter(middle, INFINITY)).bits, (bits + 1) | 0x8000);
  }
}

TYPED_TEST(SixteenBits, InfinityAndNanSurvive) {
  EXPECT_EQ(widen(convert<TypeParam>(-INFINITY)), -INFINITY);
  for (const uint32_t nan : {0x7F800001U, 0x7FFFFFFFU, 0xFFC00000U}) {
    EXPECT_TRUE(std::isnan(widen(convert<TypeParam>(bit_cast<float>(nan)))));
  }
}

}  // namespace
}  // namespace thinly
