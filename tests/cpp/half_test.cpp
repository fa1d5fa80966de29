#include "base/half.h"

#include <gtest/gtest.h>

#include <cmath>

namespace roundel {
namespace {

TEST(Half, EveryValueSurvivesTheRoundTrip) {
  for (std::uint32_t i = 0; i <= 0xffff; ++i) {
    const auto bits = static_cast<std::uint16_t>(i);
    if (!std::isnan(float16_to_float(bits))) {
      ASSERT_EQ(float_to_float16(float16_to_float(bits)), bits);
    }
    if (!std::isnan(bfloat16_to_float(bits))) {
      ASSERT_EQ(float_to_bfloat16(bfloat16_to_float(bits)), bits);
    }
  }
}

TEST(Half, TiesRoundToEven) {
  EXPECT_EQ(float16_to_float(float_to_float16(2049.0F)), 2048.0F);
  EXPECT_EQ(float16_to_float(float_to_float16(2051.0F)), 2052.0F);
  EXPECT_EQ(float16_to_float(float_to_float16(0x1.8p-24F)), 0x1p-23F);
  EXPECT_EQ(bfloat16_to_float(float_to_bfloat16(257.0F)), 256.0F);
  EXPECT_TRUE(std::isinf(float16_to_float(float_to_float16(65520.0F))));
  EXPECT_TRUE(std::isnan(bfloat16_to_float(float_to_bfloat16(std::nanf("")))));
}

}  // namespace
}  // namespace roundel
