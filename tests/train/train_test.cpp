#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <cmath>
#include <sstream>

#include "checkpoints/load.h"
#include "data/examples/packing.h"
#include "data/examples/prompts.h"
#include "generate/generator.h"
#include "support/files.h"
#include "support/models.h"
#include "train/jobs/finetune.h"
#include "train/jobs/pretrain.h"
#include "train/loop.h"

namespace lathe {
namespace {

using testing::HasSubstr;

RC_GTEST_PROP(Schedule, EachEpochTakesEveryExampleOnce, (uint64_t seed)) {
  const int64_t examples = *rc::gen::inRange(1, 40), batch = *rc::gen::inRange(1, 12);
  const Schedule schedule({.batch = batch, .epochs = 3, .learning_rate = 1, .seed = seed}, examples);
  std::vector<int64_t> seen(examples);
  int64_t sample = 0;
  for (int64_t step = 1; step <= schedule.steps(); ++step) {
    for (const SampleIndex& index : schedule.examples_of(step)) {
      RC_ASSERT(index.epoch == sample++ / examples);
      RC_ASSERT(seen[index.example]++ == index.epoch);
    }
  }
  RC_ASSERT(sample == 3 * examples);
}

TEST(Schedule, WarmsUpThenDecays) {
  const Schedule cosine({.steps = 12, .learning_rate = 1, .min_learning_rate = 0.2, .warmup = 4}, 100);
  EXPECT_DOUBLE_EQ(cosine.learning_rate(1), 0.25);
  EXPECT_DOUBLE_EQ(cosine.learning_rate(4), 1);
  EXPECT_DOUBLE_EQ(cosine.learning_rate(9), 0.6);
  EXPECT_DOUBLE_EQ(Schedule({.steps = 10, .learning_rate = 1, .decay = Decay::linear}, 100).learning_rate(10),
                   1 - 0.9);
  const Schedule epochs({.batch = 50, .epochs = 2, .learning_rate = 1}, 50);
  EXPECT_NE(epochs.examples_of(1)[0].example, epochs.examples_of(2)[0].example);
}

TEST(Trainer, AStepDoesNotDependOnHowItIsSplit) {
  DeviceContext device(on_cpu());
  Model model = tiny_model("gpt2", R"({"attn_pdrop": 0.1, "resid_pdrop": 0.1})");
  train_everything(model.graph());
  std::vector<Example> examples;
  for (const int64_t trained : {1, 3, 50, 200}) {
    examples.push_back(fully_trained(random_ids(210, trained)));
    std::fill_n(examples.back().trained.begin(), 210 - trained, false);
  }
  // Loss, norm and weights after a whole step and a short last one.
  const auto train_with = [&](int64_t max_tokens, size_t micro_batches) {
    const TrainOptions options{.batch = 4, .max_tokens = max_tokens, .epsilon = 1e-4};
    Session session = model.make_session(device, 1);
    Trainer trainer(session, plan_training(model.graph(), device, options, 209, false), options);
    EXPECT_EQ(trainer.pack_step(batch_of_examples(examples), 1).batches.size(), micro_batches);
    std::vector<float> outcome;
    for (const size_t count : {4, 3}) {
      const StepResult result =
          run_one_step(trainer, batch_of_examples(std::span(examples).first(count)), 1, 0.01);
      outcome.insert(outcome.end(),
                     {static_cast<float>(result.loss), static_cast<float>(result.gradient_norm)});
    }
    const Tensor weights = session.store().update_trained();
    outcome.insert(outcome.end(), weights.row(0), weights.row(0) + weights.size());
    return outcome;
  };
  EXPECT_THAT(train_with(209, 4), all_near(train_with(1000, 1), 2e-5));
}

TEST(Optimizer, SmallUpdatesAddUpUnderBf16AndBadStepsChangeNothing) {
  DeviceContext device({"cpu", DType::bf16, 1});
  const Parameter weight{Parameter::Role::vector,      1,    1,          {{"norm"}},
                         {Initial::Kind::constant, 1}, true, DType::bf16};
  Session session(device, {weight}, make_source({}, 0, device.threads));
  Optimizer optimizer(session, {.weight_decay = 0.5});
  const auto step = [&](float gradient) {
    *session.store().gradient(0).row(0) += gradient;
    optimizer.launch(1e-5);
    return optimizer.finish();
  };
  EXPECT_FALSE(std::isfinite(step(NAN)));
  EXPECT_EQ(session.store().read(0)[0], 1);
  for (int i = 0; i < 1000; ++i) step(0.5f);
  EXPECT_NEAR(session.store().read(0)[0], 0.99, 5e-5);
}

TEST(Plan, AModelThatCannotFitIsRefusedWithItsNeeds) {
  const DeviceContext device(on_cpu());
  Model model =
      Model::from_config(config_of(Shape{.layers = 200, .hidden = 32768, .vocabulary = 1000}), "huge");
  train_everything(model.graph());
  const TrainPlan plan = plan_training(model.graph(), device, {}, 128, false);
  EXPECT_EQ(plan.program.options.recompute, Recompute::blocks);
  EXPECT_THAT([&] { require_fit(plan, device); }, refuses_with("GiB", "optimizer", "--method lora"));
  EXPECT_THAT([&] { plan_training(model.graph(), device, {.max_tokens = 64}, 128, false); },
              refuses_with("--max-tokens 64", "128"));
}

class Runs : public testing::Test {
 protected:
  Runs() {
    save_with_random_weights(tiny_model("llama"), device, 1, folder / "base");
    options.model = folder / "base";
    options.sources.data = {
        folder.write("rows.jsonl",
                     "{\"prompt\": \"hi\", \"completion\": \"yo\"}\n{\"prompt\": \"count\", "
                     "\"completion\": \"1 2 3 4\"}\n")};
    options.run = {{.batch = 2, .steps = 3, .learning_rate = 0.02}, folder / "out"};
  }

  std::vector<Json> metrics() const {
    std::vector<Json> rows;
    std::istringstream lines(read_file(folder / "out/metrics.jsonl"));
    for (std::string line; std::getline(lines, line);) rows.push_back(Json::parse(line));
    return rows;
  }

  Sample answer(const Model& model, const std::string& prompt) {
    Session session = model.make_session(device, 0);
    Generator generator(session, model, plan_decoding(model, device, {1, 64}));
    Sample result;
    generator.submit({.prompt = encode_prompt(prompt, model.text),
                      .sampling = {.max_new_tokens = 12},
                      .on_token = [&](const Sample& sample, std::string_view) { result = sample; }});
    generator.run();
    return result;
  }

  DeviceContext device{on_cpu()};
  TempFolder folder;
  FinetuneOptions options;
};

TEST_F(Runs, AnOverfitModelGivesItsAnswersAndThenStops) {
  options.run.train.steps = 150;
  for (const Method method : {Method::lora, Method::full}) {
    options.method = method;
    options.run.out = folder / (method == Method::lora ? "adapter" : "whole");
    finetune(device, options);
    const Model model =
        method == Method::lora ? load_with_adapter({"", options.run.out}) : load_model(options.run.out);
    EXPECT_EQ(answer(model, "hi").text, "yo");
    EXPECT_EQ(answer(model, "count").text, "1 2 3 4");
    EXPECT_EQ(answer(model, "count").stop_token, 256);
  }
}

TEST_F(Runs, TheSameCommandGivesTheSameBitsAndDoesNotOverwriteUnasked) {
  options.lora.dropout = 0.1;
  finetune(device, options);
  const std::string first = read_file(folder / "out/adapter_model.safetensors");
  EXPECT_THAT([&] { finetune(device, options); }, refuses_with("--overwrite"));
  options.run.overwrite = true;
  options.sources.validation = options.sources.data;
  options.run.train.validate_every = 1;
  finetune(device, options);
  EXPECT_TRUE(read_file(folder / "out/adapter_model.safetensors") == first);
  EXPECT_EQ(metrics().size(), 7);
  EXPECT_EQ(metrics()[3]["weight_refreshes"], 0);
}

TEST_F(Runs, AStoppedRunKeepsWhatItLearnt) {
  int asked = 0;
  options.run.should_stop = [&] { return ++asked > 2; };
  const RunResult result = finetune(device, options);
  EXPECT_TRUE(result.stopped_early);
  EXPECT_EQ(result.steps, 2);
  EXPECT_NO_THROW(load_with_adapter({"", options.run.out}));
}

TEST_F(Runs, ADivergedRunFailsAndNeverLogsZero) {
  options.method = Method::full;
  options.run.train = {.batch = 2, .steps = 20, .learning_rate = 1e30, .weight_decay = 1};
  EXPECT_THAT([&] { finetune(device, options); }, testing::ThrowsMessage<Error>(HasSubstr("diverged")));
  EXPECT_TRUE(metrics().back()["grad_norm"].is_null());
  for (const Json& row : metrics()) EXPECT_NE(row["loss"], 0);
  EXPECT_FALSE(std::filesystem::exists(folder / "out/model.safetensors"));
  options.run.train.steps = 3;
  EXPECT_THAT([&] { finetune(device, options); }, testing::ThrowsMessage<Error>(HasSubstr("last step")));
}

TEST_F(Runs, ADryRunMarksTrainedTokensAndWritesNothing) {
  options.run.dry_run = true;
  EXPECT_THAT(
      finetune(device, options).report,
      testing::AllOf(HasSubstr("hi⟦yo<|endoftext|>⟧"), HasSubstr("11 trained"), HasSubstr("activations")));
  EXPECT_FALSE(std::filesystem::exists(folder / "out"));
}

TEST_F(Runs, AnEndTokenThatTheBaseNeverLearntIsNoticedBeforeTraining) {
  Model model = tiny_model("llama", R"({"vocab_size": 277})");
  train_everything(model.graph());
  Session session = model.make_session(device, 1);
  options.run.dry_run = true;
  const auto warnings = [&] {
    save_model(model, read_weights(session.store()), options.model);
    testing::internal::CaptureStderr();
    finetune(device, options);
    return testing::internal::GetCapturedStderr();
  };
  EXPECT_EQ(warnings(), "");
  session.store().update_trained();
  const Tensor head = session.store().tensor({model.architecture.head});
  for (int64_t reserved = 257; reserved < 277; ++reserved)
    std::copy_n(head.row(256), head.cols, head.row(reserved));
  EXPECT_THAT(warnings(), testing::AllOf(HasSubstr("<|endoftext|>"), HasSubstr("--method full")));
}

TEST_F(Runs, PretrainingLearnsAText) {
  std::string text;
  for (int i = 0; i < 60; ++i) text += "the lathe turns the wood. ";
  for (const std::string arch : {"llama", "gpt"}) {
    PretrainOptions run{.shape = Shape{arch, 1, 32, 2},
                        .sources = {.data = {folder.write("text.txt", text).string()},
                                    .validation_share = 0.1,
                                    .sequence_length = 32}};
    run.run = {{.batch = 8, .steps = 200, .learning_rate = 0.01}, folder / arch};
    EXPECT_LT(pretrain(device, run).validation_loss.value(), 0.3);
    EXPECT_EQ(answer(load_model(folder / arch), "the lathe t").text, "urns the woo");
  }
}

}  // namespace
}  // namespace lathe
