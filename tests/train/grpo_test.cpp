#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <cmath>

#include "core/random.h"
#include "train/rl/advantages.h"
#include "train/rl/policy_loss.h"

namespace lathe {
namespace {

using GroupRewards = std::vector<std::vector<std::optional<double>>>;

TEST(Advantages, SkipSamplesWithoutARewardAndDivideByTheDeviationThatIsAskedFor) {
  const GroupRewards rewards{{1, {}, 3}, {7, 7, 7}, {{}, 5, {}}, {{}, {}, {}}};
  const double batch = std::sqrt((16 + 4 + 3 * 4 + 0) / 5.0);  // around a mean of 5
  for (const auto& [scaling, divisor] : {std::pair{RewardScaling::group, std::sqrt(2) + 1e-4},
                                         {RewardScaling::batch, batch + 1e-4},
                                         {RewardScaling::none, 1.0}}) {
    const auto advantages = advantages_of(rewards, scaling);
    EXPECT_NEAR(advantages[0][0], -1 / divisor, 1e-12);
    EXPECT_EQ(advantages[0][1], 0);
    EXPECT_NEAR(advantages[0][2], 1 / divisor, 1e-12);
    for (size_t group = 1; group < rewards.size(); ++group)
      EXPECT_EQ(advantages[group], std::vector<double>(3));
  }
}

TEST(Advantages, AreExactlyZeroIfTheRewardsAreEqual) {
  EXPECT_TRUE(rc::check([](uint64_t key) {
    const auto count = *rc::gen::inRange<size_t>(1, 40);
    const GroupRewards rewards{std::vector<std::optional<double>>(count, 10 * to_uniform(scramble(key)) - 5)};
    RC_ASSERT(advantages_of(rewards, RewardScaling::group)[0] == std::vector<double>(count));
  }));
}

TEST(ClippedSurrogate, WeightsAreMinusTheDerivativeOfTheLoss) {
  EXPECT_TRUE(rc::check([](uint64_t key, bool by_sequence, bool has_kl, bool has_delta) {
    int64_t drawn = 0;
    const auto uniform = [&](double low, double high) {
      return std::lerp(low, high, to_uniform(random_bits(key, drawn++)));
    };
    const PolicyLossOptions options{has_kl ? 0.3 : 0, 0.1, 0.2, has_delta ? std::optional(1.3) : std::nullopt,
                                    by_sequence};
    const auto length = *rc::gen::inRange<size_t>(1, 6);
    std::vector<float> policy, old, reference, weights(length), unused(length);
    for (size_t t = 0; t < length; ++t) {
      policy.push_back(static_cast<float>(uniform(-3, -1)));
      old.push_back(policy[t] + static_cast<float>(uniform(-0.5, 0.5)));
      reference.push_back(policy[t] + static_cast<float>(uniform(-0.5, 0.5)));
    }
    const double advantage = uniform(-2, 2), scale = uniform(0.1, 1);
    const PolicyLoss here = policy_loss(options, advantage, {policy, old, reference}, scale, weights);
    for (size_t t = 0; t < length; ++t) {
      std::vector<float> above = policy, below = policy;
      above[t] += 0x1p-12f;
      below[t] -= 0x1p-12f;
      const PolicyLoss higher = policy_loss(options, advantage, {above, old, reference}, scale, unused),
                       lower = policy_loss(options, advantage, {below, old, reference}, scale, unused);
      RC_PRE(higher.clipped == here.clipped && lower.clipped == here.clipped);  // or a kink lies between
      const double slope = (higher.loss - lower.loss) / (double{above[t]} - below[t]);
      RC_ASSERT(std::abs(weights[t] + scale * slope) < 1e-5);
    }
  }));
}

TEST(ClippedSurrogate, ClipsOnlyRatiosThatHaveMovedTheWayOfTheAdvantage) {
  const std::vector<float> old{-2, -2, -2}, policy{-2 + std::log(0.5f), -2, -2 + std::log(2.0f)};
  std::vector<float> weights(3);
  const PolicyLoss good = policy_loss({}, 1, {policy, old}, 1, weights);
  EXPECT_NEAR(good.loss, -(0.5 + 1 + 1.2), 1e-6);
  EXPECT_EQ(weights[2], 0);
  const PolicyLoss bad = policy_loss({}, -1, {policy, old}, 1, weights);
  EXPECT_NEAR(bad.loss, 0.8 + 1 + 2, 1e-6);
  EXPECT_EQ(weights[0], 0);
  EXPECT_EQ(good.clipped + bad.clipped, 2);
}

}  // namespace
}  // namespace lathe
