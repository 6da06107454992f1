#include "core/json.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <algorithm>

#include "core/limits.h"
#include "core/random.h"
#include "support/files.h"

namespace lathe {
namespace {

TEST(Json, ErrorsGiveFileAndLine) {
  EXPECT_THAT([] { parse_json("{\n\"a\": 1,\n}", "f.json", 10); }, refuses_with("f.json:12"));
  EXPECT_THAT([] { parse_json(std::string(100000, '['), "f.json"); }, refuses_with("nested"));
}

TEST(Json, ParsesAsTheLibrarysOrderedJsonDoes) {
  for (const int keys : {0, 3, 16, 17, 90}) {
    std::string text = R"([null, true, -1, 18446744073709551615, 1.5, "\u00e9", [[]], {"z": {})";
    for (int i = 0; i < keys; ++i) text += fmt::format(R"(, "{}": [{}])", random_bits(keys, i) % 40, i);
    text += "}]";
    EXPECT_EQ(to_line(parse_json(text, "f.json")), nlohmann::ordered_json::parse(text).dump());
  }
  EXPECT_THAT([] { parse_json("[\n1e999]", "f.json"); }, refuses_with("f.json:2", "overflow"));
  EXPECT_THAT([] { parse_json("", "f.json"); }, refuses_with("f.json:1"));
}

TEST(Json, TheNumberOfValuesIsLimited) {
  EXPECT_THAT([] { parse_json("[" + std::string(kMaxJsonValues, ','), "f.json"); },
              refuses_with("f.json:1", "more than 16000000 values"));
}

RC_GTEST_PROP(Json, AnObjectActsAsAListOfPairsOfAnySize, (uint64_t seed)) {
  const uint64_t distinct_keys = *rc::gen::inRange(1, 100);
  Json object = Json::object();
  std::vector<std::pair<std::string, int>> expected;
  for (int step = 0; step < 200; ++step) {
    const std::string key = std::to_string(random_bits(seed, step, 0) % distinct_keys);
    const auto known =
        std::find_if(expected.begin(), expected.end(), [&](const auto& entry) { return entry.first == key; });
    RC_ASSERT(object.value(key, -1) == (known == expected.end() ? -1 : known->second));
    const uint64_t action = random_bits(seed, step, 1) % 8;
    if (action == 0) {
      object = Json(object);
    } else if (action == 1) {
      RC_ASSERT(object.erase(key) == size_t{known != expected.end()});
      if (known != expected.end()) expected.erase(known);
    } else {
      object[key] = step;
      (known == expected.end() ? expected.emplace_back(key, 0) : *known).second = step;
    }
  }
  std::vector<std::pair<std::string, int>> held;
  for (const auto& [key, value] : object.items()) held.emplace_back(key, value);
  RC_ASSERT(held == expected);
}

// A linear search for each key would take minutes.
TEST(Json, AnObjectMayHaveVeryManyKeys) {
  constexpr int kKeys = 200'000;
  std::string text;
  for (int i = 0; i < kKeys; ++i) text += fmt::format(R"({}"{}": {})", i == 0 ? '{' : ',', i, i);
  const Json object = parse_json(text + "}", "f.json");
  ASSERT_EQ(object.size(), kKeys);
  for (int i = 0; i < kKeys; ++i) ASSERT_EQ(object.at(std::to_string(i)).get<int>(), i);
}

}  // namespace
}  // namespace lathe
