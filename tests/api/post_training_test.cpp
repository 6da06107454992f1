#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>
#include <future>
#include <memory>
#include <stdexcept>

#include "lathe/lathe.h"
#include "support/temporary_folder.h"

namespace lathe::api {
namespace {

using RewardList = std::vector<std::optional<double>>;

class ApiGrpo : public testing::Test {
 protected:
  ApiGrpo() {
    std::ofstream(root_ / "text.txt") << std::string(200, 'a');
    std::ofstream(root_ / "rows.jsonl") << R"({"prompt": "One?", "answer": "1"})" << '\n';
    pretrain({root_ / "text.txt",
              root_ / "base",
              {{"layers", 1}, {"hidden", 16}, {"heads", 2}, {"seq", 16}, {"steps", 1}}},
             kHardware);
  }

  Finetuned train(const Reward& reward, double timeout = 60) const {
    return grpo(root_ / "base",
                {.data = root_ / "rows.jsonl",
                 .out = root_ / "out",
                 .steps = 3,
                 .batch = 1,
                 .options = {{"n", 4}, {"max-new-tokens", 3}, {"reward-timeout", timeout}}},
                {reward}, {}, kHardware);
  }

  bool has_checkpoint_of_step_1() const {
    return std::filesystem::exists(root_ / "out/checkpoints/step-00000001");
  }

  static inline const Hardware kHardware{.device = "cpu", .threads = 1};
  TemporaryFolder folder_;
  std::filesystem::path root_ = folder_.path();
};

TEST_F(ApiGrpo, ACallbackSeesEachStepsSamples) {
  std::vector<RewardBatch> seen;
  const Finetuned done = train({"first token", [&](RewardBatch& batch) {
                                  RewardList rewards;
                                  for (const Rollout& sample : batch.samples)
                                    rewards.emplace_back(sample.ids[0]);
                                  seen.push_back(batch);
                                  return rewards;
                                }});
  EXPECT_EQ(done.steps, 3);
  ASSERT_EQ(seen.size(), 3);
  EXPECT_EQ(seen[2].steps_done, 2);
  ASSERT_EQ(seen[2].samples.size(), 4);
  EXPECT_EQ(seen[2].samples[3].row, R"({"prompt":"One?","answer":"1"})");
  EXPECT_EQ(seen[2].samples[3].reference, "1");
  EXPECT_EQ(seen[2].samples[3].prompt_ids.size(), 4);
}

TEST_F(ApiGrpo, ACallbackThatThrowsLeavesACheckpoint) {
  const Reward reward{"judge", [](RewardBatch& batch) {
                        if (batch.steps_done == 1) throw std::runtime_error("no verdict");
                        return RewardList{1, 2, 3, 4};
                      }};
  EXPECT_THAT([&] { train(reward); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("\"judge\" failed in step 2: no verdict")));
  EXPECT_TRUE(has_checkpoint_of_step_1());
}

TEST_F(ApiGrpo, ACallbackThatHangsIsLeftBehind) {
  std::promise<void> release;
  const Reward reward{"judge", [released = release.get_future().share()](RewardBatch& batch) {
                        if (batch.steps_done == 1) released.wait();
                        return RewardList{1, 2, 3, 4};
                      }};
  EXPECT_THAT([&] { train(reward, 0.3); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("no answer within 0.3 s")));
  EXPECT_TRUE(has_checkpoint_of_step_1());
  release.set_value();
  EXPECT_EQ(train(reward).steps, 3);
}

}  // namespace
}  // namespace lathe::api
