#include "core/json_numbers.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <limits>

#include "core/json.h"
#include "support/files.h"

namespace lathe {
namespace {

Json with_digits(std::string_view text) { return parse_json_keeping_digits(text, "f.json"); }

RC_GTEST_PROP(JsonNumbers, EveryNumberPrintsAsItWasWritten, ()) {
  const auto digits = rc::gen::nonEmpty(rc::gen::container<std::string>(rc::gen::inRange('0', ':')));
  const auto maybe = [&](const char* mark) { return *rc::gen::arbitrary<bool>() ? mark + *digits : ""; };
  std::string text = R"({"1.10":"1e5 \" NaN","all":[true,{},null)";
  for (int count = *rc::gen::inRange(0, 6); count > 0; --count) {
    const std::string whole = *digits;
    text += *rc::gen::element<std::string>(",", ",-") + (whole[0] == '0' ? "0" : whole) + maybe(".");
    text += maybe(*rc::gen::element<const char*>("e", "E+", "e-"));
  }
  text += "]}";
  RC_ASSERT(to_line(with_digits(text)) == text);
}

TEST(JsonNumbers, OnlyThoseThatWouldChangeAreKeptAsText) {
  const Json plain = with_digits("[0, -7, 18446744073709551615, 1.5, 2.0, 1e-05]");
  EXPECT_EQ(plain, parse_json(to_line(plain), ""));
  const Json odd = with_digits("[0.50, 1e2, 100000000000000000000, -Infinity, 1e999, 1e-999]");
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const double values[] = {0.5, 100, 1e20, -kInfinity, kInfinity, 0};
  for (size_t i = 0; i < odd.size(); ++i) EXPECT_EQ(number_in(odd[i]), values[i]) << i;
  EXPECT_EQ(kept_digits(odd[0]), "0.50");
  EXPECT_EQ(number_in(Json("1")), std::nullopt);
}

TEST(JsonNumbers, NanIsNullAndARepeatedKeyKeepsItsLastValue) {
  EXPECT_EQ(to_line(with_digits(R"({"a": NaN, "b": 1.10, "b": 2.20, "c": 3})")),
            R"({"a":null,"b":2.20,"c":3})");
}

TEST(JsonNumbers, TheyAreIndentedAsOthersAre) {
  const std::string text = to_indented(parse_json(R"({"a": [1.5, [], {"b": "é"}], "c": {}})", ""));
  const size_t at = text.find("1.5");
  const std::string longer = text.substr(0, at) + "1.50" + text.substr(at + 3);
  EXPECT_EQ(to_indented(with_digits(longer)), longer);
}

TEST(JsonNumbers, WhatIsNoNumberIsRefusedOnItsLine) {
  for (const char* word : {"01.10", "1.", "1.2.3", "-", "-NaN", "-inf", "NaNa", "01e999", "1.e999", "+1"}) {
    EXPECT_THAT([&] { with_digits(fmt::format("[NaN,\n{}]", word)); }, refuses_with("f.json:2", "not valid"))
        << word;
  }
}

}  // namespace
}  // namespace lathe
