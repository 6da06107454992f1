#include "eval/matchers.h"

#include <fmt/format.h>
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "core/progress.h"

namespace lathe {
namespace {

TEST(MatchersTest, ExactIgnoresOnlyOuterSpaceAndReasoning) {
  EXPECT_TRUE(matches_exactly(" billing\n", "billing"));
  EXPECT_TRUE(matches_exactly("<think>\nA card, so money.\n</think>\n\nbilling", "billing"));
  EXPECT_FALSE(matches_exactly("Billing", "billing"));
  EXPECT_FALSE(matches_exactly("billing.", "billing"));
  EXPECT_FALSE(matches_exactly("<think>billing", "billing"));
}

TEST(MatchersTest, FindsTheFinalNumber) {
  const std::pair<const char*, long double> cases[] = {
      {"3 hens lay 4 eggs each, so 12.", 12},
      {"She pays $1,250.50 in all.", 1250.5},
      {"It falls to -7 degrees", -7},
      {"a loss of -$30", -30},
      {"x = \u22124", -4},
      {"pages 10-15", 15},
      {"(2+3)-1", 1},
      {"either 1,2", 2},
      {"of 1,2345", 2345},
      {"about .5", 0.5},
      {"and so...5", 5},
      {"3/4 of them", 0.75},
      {"6 * 7 = <<6*7=42>>42\n#### 42\n\nQuestion: 9 cats?\n#### 9", 42},
      {"#### 1. Count the eggs\nThere are 8.", 8},
      {"#### Step 2\nThere are 8.", 8},
      {"So \\boxed{1{,}000} after 3 days", 1000},
      {"\\boxed{\\text{\\$18}}, as in step 2", 18},
      {"\\boxed{-\\dfrac{1}{4}}", -0.25},
      {"<think>maybe 5\n#### 5</think>It is 6", 6}};
  for (const auto& [text, number] : cases) EXPECT_EQ(final_number(text), number) << text;
  for (const char* text : {"", "none", "####", "\\boxed{x} in 2 ways", "\\boxed{2, 3}", "\\boxed{",
                           "<think>It is 5", "12,5", "#### 1.234,5", "2, 3"})
    EXPECT_FALSE(final_number(text)) << text;
}

TEST(MatchersTest, NumbersMatchByValue) {
  EXPECT_TRUE(matches_number("It costs $18.00.", "9 * 2 = 18\n#### 18"));
  EXPECT_TRUE(matches_number("1/10", "0.1"));
  EXPECT_FALSE(matches_number("180", "18"));
  EXPECT_FALSE(matches_number("-18", "18"));
  EXPECT_FALSE(matches_number("none", "none"));
}

RC_GTEST_PROP(MatchersTest, AnyIntegerMatchesItselfAndNotItsNeighbour, (int32_t high, uint16_t low)) {
  const int64_t number = int64_t{high} * 100'000'000 + low;
  const std::string answer =
      fmt::format("After 2 steps it is {}{}.", number < 0 ? "-" : "", format_count(std::abs(number)));
  RC_ASSERT(matches_number(answer, fmt::format("#### {}", number)));
  RC_ASSERT_FALSE(matches_number(answer, fmt::format("#### {}", number + 1)));
}

RC_GTEST_PROP(MatchersTest, TheFinalNumberIsFoundAfterAnyText, (uint16_t number)) {
  const auto text = *rc::gen::container<std::string>(rc::gen::elementOf(std::string("019.,/-$ {}\\\nx\xff")));
  for (const char* form : {"{}\n#### {}", "{} \\boxed{{{}}}", "{} so {}"})
    RC_ASSERT(final_number(fmt::format(fmt::runtime(form), text, number)).value_or(-1) == number);
}

}  // namespace
}  // namespace lathe
