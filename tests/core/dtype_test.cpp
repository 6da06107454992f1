#include "core/dtype.h"

#include <gtest/gtest.h>

#include <cmath>

namespace lathe {
namespace {

TEST(DType, EverySixteenBitValueSurvivesWidening) {
  for (uint32_t bits = 0; bits < 0x10000; ++bits) {
    const float half = f16_to_float(bits), brain = bf16_to_float(bits);
    ASSERT_TRUE(std::isnan(half) ? std::isnan(round_to(DType::f16, half)) : float_to_f16(half) == bits);
    ASSERT_TRUE(std::isnan(brain) ? std::isnan(round_to(DType::bf16, brain)) : float_to_bf16(brain) == bits);
  }
}

TEST(DType, TiesRoundToEven) {
  EXPECT_EQ(round_to(DType::bf16, 257), 256);
  EXPECT_EQ(round_to(DType::bf16, 259), 260);
  EXPECT_EQ(round_to(DType::f16, 2049), 2048);
  EXPECT_EQ(round_to(DType::f16, 2051), 2052);
  EXPECT_EQ(round_to(DType::f16, 0x1p-25f), 0);
  EXPECT_EQ(round_to(DType::f16, 65519), 65504);
  EXPECT_EQ(round_to(DType::f16, 65520), INFINITY);
}

}  // namespace
}  // namespace lathe
