#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <bit>
#include <cmath>

#include "core/error.h"
#include "core/options/fields.h"

namespace lathe {
namespace {

// The APIs and the server pass numbers through their text, and resuming compares that text.
RC_GTEST_PROP(Options, ANumberSurvivesItsText, (uint64_t bits, uint64_t seed)) {
  double real = std::bit_cast<double>(bits * 0x9e3779b97f4a7c15), real_copy = 0;
  RC_PRE(std::isfinite(real));
  uint64_t seed_copy = 0;
  Fields from, to;
  const Range all{-HUGE_VAL, HUGE_VAL};
  to.add("--x", real_copy, all, "").set({from.add("--x", real, all, "").text()});
  to.add("--seed", seed_copy, "").set({from.add("--seed", seed, "").text()});
  RC_ASSERT(std::bit_cast<uint64_t>(real_copy) == std::bit_cast<uint64_t>(real));
  RC_ASSERT(seed_copy == seed);
}

TEST(Options, AUnitThatIsGivenDirectlyReplacesTheConfigFiles) {
  std::optional<int64_t> steps = 7;
  std::optional<double> epochs = 2;
  Fields fields;
  fields.add("--steps", steps, kPositive, "").unit_of("length").origin = Origin::config_file;
  fields.add("--epochs", epochs, kAboveZero, "").unit_of("length").origin = Origin::direct;
  EXPECT_THROW(fields.refuse_several_units(), InputError);
  fields.resolve();
  EXPECT_EQ(steps, std::nullopt);
  EXPECT_EQ(epochs, 2);
}

TEST(Options, AnInternalFieldIsStoredButNotOffered) {
  int64_t free = 1, stored = 2;
  Fields fields;
  fields.add("--free-one", free, {}, "");
  fields.add("--stored", stored, {}, "").internal().resume(Resume::must_match);
  EXPECT_NE(fields.find("free_one"), nullptr);
  EXPECT_EQ(fields.find("stored"), nullptr);
  EXPECT_THAT(fields.settings(),
              testing::ElementsAre(testing::FieldsAre("--stored", "2", Resume::must_match)));
}

}  // namespace
}  // namespace lathe
