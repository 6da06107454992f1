#include "support/ranks.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <cmath>
#include <fstream>

#include "adapters/adapter.h"
#include "data/examples/packing.h"
#include "support/files.h"
#include "support/models.h"
#include "train/checkpoint/checkpoint.h"
#include "train/loop.h"

namespace lathe {
namespace {

using testing::HasSubstr;

DeviceOptions on_rank(const std::shared_ptr<Ranks>& ranks, DType compute_dtype = DType::f32) {
  return {.device = "cpu", .compute_dtype = compute_dtype, .threads = 1, .ranks = ranks};
}

RC_GTEST_PROP(Collectives, EveryRankGetsTheSum, ()) {
  const int size = *rc::gen::inRange(2, 6);
  // The longest takes several rounds.
  const int64_t count = *rc::gen::weightedElement<int64_t>({{9, 1}, {9, 3}, {9, 64}, {9, 1001}, {1, 700001}});
  std::atomic<int64_t> wrong = 0;
  on_ranks(size, [&](const std::shared_ptr<Ranks>& ranks) {
    std::vector<float> values(count);
    for (int64_t i = 0; i < count; ++i) values[i] = static_cast<float>(i % 97 * (ranks->rank() + 1));
    const std::unique_ptr<Communicator> communicator = connect_hosts(*ranks);
    communicator->wait(communicator->all_reduce(values.data(), count));
    for (int64_t i = 0; i < count; ++i)
      wrong += 2 * values[i] != static_cast<float>(i % 97 * size * (size + 1));
  });
  RC_ASSERT(wrong == 0);
}

struct Job {
  std::string family = "llama", changes = "{}";
  bool lora = false;
  DType compute_dtype = DType::f32;
  Recompute recompute = Recompute::none;
};

// Four rows that train 1, 3, 50 and 200 tokens, then a short step, then three rows of validation. Gives the
// losses, the norms and the weights, which every rank must agree on.
std::vector<float> outcome_of(const Job& job, int size, int64_t stage) {
  std::vector<Example> examples;
  for (const int64_t trained : {1, 3, 50, 200}) {
    Example& example = examples.emplace_back(fully_trained(random_ids(trained + 9, trained)));
    std::fill_n(example.trained.begin(), 9, false);
  }
  std::vector<std::vector<float>> outcomes(size);
  on_ranks(size, [&](const std::shared_ptr<Ranks>& ranks) {
    DeviceContext device(on_rank(ranks, job.compute_dtype));
    Model model = tiny_model(job.family, job.changes);
    job.lora ? add_adapter(model, {.dropout = 0.1}) : train_everything(model.graph());
    const TrainOptions options{.batch = 4,
                               .max_tokens = 209,
                               .recompute = job.recompute,
                               .zero = stage,
                               .weight_decay = 0.1,
                               .epsilon = 1e-3};
    Session session = model.make_session(device, 1, stage);
    Trainer trainer(session, plan_training(model.graph(), device, options, 208, true), options);
    std::vector<float>& outcome = outcomes[ranks->rank()];
    for (const size_t count : {4, 3}) {
      const StepResult result =
          run_one_step(trainer, batch_of_examples(std::span(examples).first(count)), 1, 0.01);
      outcome.insert(outcome.end(),
                     {static_cast<float>(result.loss), static_cast<float>(result.gradient_norm)});
    }
    outcome.push_back(static_cast<float>(trainer.evaluate(std::span(examples).last(3))));
    for (int32_t i = 0; i < std::ssize(session.store().parameters()); ++i) {
      for (const float weight : session.store().read(i)) outcome.push_back(weight);
    }
  });
  for (const std::vector<float>& other : outcomes) EXPECT_TRUE(other == outcomes[0]);
  return outcomes[0];
}

float largest_difference(const std::vector<float>& a, const std::vector<float>& b) {
  float largest = a.size() == b.size() ? 0 : INFINITY;
  for (size_t i = 0; i < std::min(a.size(), b.size()); ++i)
    largest = std::isnan(a[i] - b[i]) ? INFINITY : std::max(largest, std::abs(a[i] - b[i]));
  return largest;
}

TEST(Zero, EveryStageOnAnyNumberOfRanksTrainsLikeOneRank) {
  for (const Job& job : {Job{"gpt2", R"({"attn_pdrop": 0.1, "resid_pdrop": 0.1})"},
                         Job{.recompute = Recompute::blocks}, Job{.family = "qwen3", .lora = true}}) {
    const std::vector<float> alone = outcome_of(job, 1, 0);
    for (const int size : {2, 3, 5}) {
      for (const int64_t stage : {0, 1, 2, 3}) {
        EXPECT_LT(largest_difference(outcome_of(job, size, stage), alone), 2e-5)
            << job.family << " on " << size << " ranks at stage " << stage;
      }
    }
  }
}

// With one micro-batch on each rank, the stages add the same numbers in the same order.
TEST(Zero, WeightsGatheredInSixteenBitsAreRoundedOnlyOnce) {
  const Job job{.changes = R"({"tie_word_embeddings": true})", .compute_dtype = DType::bf16};
  const float whole = outcome_of(job, 4, 0)[0];
  for (const int64_t stage : {1, 3}) EXPECT_EQ(outcome_of(job, 4, stage)[0], whole);
}

TEST(LossScale, AnOverflowOnOneRankSkipsTheStepOnAllAndFollowsMegatronsRules) {
  on_ranks(3, [&](const std::shared_ptr<Ranks>& ranks) {
    DeviceContext device(on_rank(ranks, DType::f16));
    const Parameter weight{Parameter::Role::vector, 1, 1, {{"norm"}}, {Initial::Kind::constant, 1}, true};
    Session session(device, {weight}, make_source({}, 0, device.threads), 1);
    Optimizer optimizer(session, {.loss_scaling = {.initial = 16, .least = 4, .window = 2, .hysteresis = 2}});
    std::vector<float> scales;
    for (const bool overflows : {true, false, true, true, true, false, false, true}) {
      const float before = session.store().read(0)[0];
      *session.store().gradient(0).row(0) += overflows && ranks->rank() == 1 ? INFINITY : 1;
      optimizer.launch(0.1);
      EXPECT_EQ(std::isfinite(optimizer.finish()), !overflows);
      EXPECT_EQ(session.store().read(0)[0] == before, overflows);
      scales.push_back(optimizer.loss_scale());
    }
    EXPECT_THAT(scales, testing::ElementsAre(16, 16, 8, 4, 4, 4, 8, 8));
  });
}

// Ten numbered samples, two a step, for three epochs.
class Resuming : public testing::Test {
 protected:
  struct Launch {
    int ranks = 1;
    int64_t zero = 1, max_tokens = 0, stop_after = 0;
    bool separate_folders = false;
  };

  Resuming() {
    options.train = {.batch = 2, .epochs = 3, .learning_rate = 0.01, .epsilon = 1e-4};
    options.out = folder / "out";
    for (int i = 0; i < 3; ++i) validation.push_back(fully_trained(random_ids(12, 100 + i)));
  }

  RunResult launch(const Launch& how) {
    RunResult result;
    on_ranks(how.ranks, [&](const std::shared_ptr<Ranks>& ranks) {
      DeviceContext device(on_rank(ranks));
      Model model = tiny_model("gpt2", R"({"resid_pdrop": 0.1, "n_layer": 1, "n_positions": 16})");
      train_everything(model.graph());
      RunOptions own = options;
      own.train.zero = how.zero;
      own.train.max_tokens = how.max_tokens;
      own.stop_after = how.stop_after;
      if (how.separate_folders && ranks->rank() > 0) own.out += std::to_string(ranks->rank());
      const TrainingData data{
          .size = 10,
          .at = [](const SampleIndex& index) { return fully_trained(random_ids(12, index.example)); },
          .longest = 11,
          .validation = validation};
      const RunResult mine =
          train(device, model, data, own, "", [&](const ParameterReader& read, const Path&) {
            weights.clear();
            for (int32_t i = 0; i < std::ssize(model.graph().parameters); ++i) {
              for (const float weight : read(i)) weights.push_back(weight);
            }
          });
      if (ranks->rank() == 0) result = mine;
    });
    return result;
  }

  std::vector<float> unbroken(const Launch& how) {
    const Path out = std::exchange(options.out, folder / "unbroken");
    launch(how);
    options.out = out;
    return weights;
  }

  // Without what depends on the clock, or on the copies that a restart rebuilds.
  static std::vector<std::string> log_in(const Path& out) {
    std::vector<std::string> rows;
    std::ifstream file(out / "metrics.jsonl");
    for (std::string line; std::getline(file, line);)
      rows.push_back(line.substr(0, line.find("\"seconds\"")));
    return rows;
  }

  Path step_folder(int step) const { return options.out / fmt::format("checkpoints/step-{:08}", step); }

  void SetUp() override { testing::internal::CaptureStderr(); }
  void TearDown() override { testing::internal::GetCapturedStderr(); }
  static std::string said() {
    std::string text = testing::internal::GetCapturedStderr();
    testing::internal::CaptureStderr();
    return text;
  }

  TempFolder folder;
  RunOptions options;
  std::vector<Example> validation;
  std::vector<float> weights;
};

TEST_F(Resuming, StoppingAtEveryStepChangesNoBit) {
  options.train.validate_every = 4;
  for (Launch how : {Launch{}, Launch{.ranks = 3, .zero = 3}}) {
    const std::vector<float> expected = unbroken(how);
    how.stop_after = 1;
    for (int step = 1; step <= 15; ++step) {
      const RunResult result = launch(how);
      ASSERT_EQ(result.steps, step);
      ASSERT_EQ(result.stopped_early, step < 15);
    }
    EXPECT_EQ(launch(how).steps, 15);
    EXPECT_TRUE(weights == expected);
    EXPECT_EQ(log_in(options.out), log_in(folder / "unbroken"));
    EXPECT_FALSE(std::filesystem::exists(step_folder(13)));
    for (const int64_t step : steps_in(options.out)) remove_step(options.out, step);
  }
}

TEST_F(Resuming, AnyRanksAndMicroBatchesGoOnFromAnyOthers) {
  const std::vector<float> expected = unbroken({});
  EXPECT_EQ(launch({.ranks = 4, .zero = 2, .stop_after = 3}).steps, 3);
  EXPECT_EQ(launch({.max_tokens = 11, .stop_after = 3}).steps, 6);
  EXPECT_EQ(launch({.ranks = 3, .zero = 0, .stop_after = 3}).steps, 9);
  EXPECT_EQ(launch({.ranks = 2, .zero = 3}).steps, 15);
  EXPECT_LT(largest_difference(weights, expected), 1e-4);
}

TEST_F(Resuming, RanksNeedNotShareAFolder) {
  const std::vector<float> expected = unbroken({.ranks = 2});
  launch({.ranks = 2, .stop_after = 4, .separate_folders = true});
  EXPECT_FALSE(std::filesystem::exists(step_folder(4) / "shard-00001-of-00002.safetensors"));
  EXPECT_THAT([&] { launch({}); }, refuses_with("shard-00001-of-00002.safetensors is missing"));
  launch({.ranks = 2, .separate_folders = true});
  EXPECT_TRUE(weights == expected);
}

TEST_F(Resuming, AStopInsideAStepOrAValidationLosesNothing) {
  options.train.validate_every = 5;
  for (const int ranks : {1, 2}) {
    options.train.batch = 6;
    validation.resize(7, validation[0]);
    const std::vector<float> expected = unbroken({.ranks = ranks, .max_tokens = 11});
    std::atomic<int> asked;
    int timeout = 0, stops = 0;
    options.should_stop = [&] { return ++asked > timeout; };
    for (; asked = 0, launch({.ranks = ranks, .max_tokens = 11}).stopped_early; ++stops) ++timeout;
    EXPECT_GT(stops, 6);
    EXPECT_TRUE(weights == expected);
    options.should_stop = {};
    for (const int64_t step : steps_in(options.out)) remove_step(options.out, step);
  }
}

TEST_F(Resuming, ADamagedCheckpointIsPassedOverAndNamed) {
  options.checkpoints = {.every = 2, .keep = 4};
  const std::vector<float> expected = unbroken({});
  launch({.stop_after = 8});
  const auto spoil = [](const Path& file, size_t from_end) {
    std::string bytes = read_file(file);
    bytes[bytes.size() - from_end] ^= 1;
    write_file(file, bytes);
  };
  const char* shard = "shard-00000-of-00001.safetensors";
  spoil(step_folder(8) / shard, 100);
  spoil(step_folder(6) / "checkpoint.json", 50);
  std::filesystem::resize_file(step_folder(4) / shard, 5000);
  launch({});
  EXPECT_THAT(said(), testing::AllOf(HasSubstr("fails its checksum"), HasSubstr("checkpoint.json is damaged"),
                                     HasSubstr("cut short"), HasSubstr("resuming after step 2")));
  EXPECT_TRUE(weights == expected);
}

TEST_F(Resuming, ChangedSettingsAreRefusedByName) {
  launch({.stop_after = 3});
  options.train.learning_rate = 0.02;
  EXPECT_THAT([&] { launch({}); }, refuses_with("--lr was 0.01 and is now 0.02", "--allow-changes"));
  options.checkpoints.allow_changes = true;
  EXPECT_EQ(launch({.stop_after = 3}).steps, 6);
  options.train.batch = 5;
  EXPECT_THAT([&] { launch({}); }, refuses_with("--batch was 2 and is now 5", "--overwrite"));
}

TEST_F(Resuming, OverwriteReplacesOnlyAFinishedOrAnotherRun) {
  options.overwrite = true;
  launch({.stop_after = 3});
  EXPECT_EQ(launch({.stop_after = 3}).steps, 6);
  options.train.seed = 1;
  EXPECT_EQ(launch({.stop_after = 3}).steps, 3);
  launch({});
  EXPECT_EQ(launch({.stop_after = 3}).steps, 3);
}

TEST_F(Resuming, AnotherRunsFolderGivesItsStateOrOnlyItsWeights) {
  const std::vector<float> expected = unbroken({});
  launch({.stop_after = 6});
  options.checkpoints.load = std::exchange(options.out, folder / "branch");
  launch({});
  EXPECT_TRUE(weights == expected);
  options.out = folder / "tuned";
  options.checkpoints.weights_only = true;
  options.train.learning_rate = 0;
  EXPECT_EQ(launch({.stop_after = 2}).steps, 2);
  const std::vector<float> loaded = weights;
  options = {.train = {.batch = 2, .epochs = 3, .learning_rate = 0.01, .epsilon = 1e-4},
             .out = folder / "again"};
  launch({.stop_after = 6});
  EXPECT_TRUE(weights == loaded);
}

TEST_F(Resuming, StepOneMillionIsReachedWithoutReplay) {
  options.train.epochs.reset();
  options.train.steps = 1000002;
  launch({.stop_after = 1});
  {
    DeviceContext device(on_cpu(1));
    Model model = tiny_model("gpt2", R"({"n_layer": 1, "n_positions": 16})");
    train_everything(model.graph());
    Session session = model.make_session(device, 0);
    Checkpoint late = find_checkpoint(options.out, *device.ranks).value();
    late.state.step = 1000000;
    save_checkpoint(options.out, late, session.store(), Optimizer(session, {}), device.mesh, 1);
  }
  EXPECT_EQ(launch({}).steps, 1000002);
  EXPECT_EQ(log_in(options.out).size(), 5);
}

}  // namespace
}  // namespace lathe
