// Speculative decoding.
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "generate/draft/cost.h"
#include "support/files.h"
#include "support/generation.h"
#include "support/hybrid_model.h"

namespace lathe {
namespace {

DraftOptions draft_by(const Model& model, int64_t tokens) {
  return {model.name, tokens, std::make_shared<const Model>(model)};
}

Model hybrid_with_text(const HybridLayers& layers) {
  Model model{.name = "hybrid",
              .generation_config = std::make_shared<const Json>(Json::object()),
              .architecture = {.graph = hybrid_graph(layers, kTinyVocabulary)}};
  model.set_text(Tokenizer::bytes(), {});
  return model;
}

// Full attention, learned positions, and windows of 70 tokens and of one.
TinySession& draft_target(int64_t index) {
  static TinySession targets[] = {
      TinySession(tiny_model("llama")), TinySession(tiny_model("gpt2")),
      TinySession(hybrid_with_text({.state = false})),
      TinySession(hybrid_with_text({.full = false, .window = 1, .state = false}))};
  return targets[index];
}

// A logit bias towards a few letters makes n-grams recur, and stop strings occur.
Request any_drafted_request(int64_t index) {
  Request request = request_of(pick_one<int64_t>(1, 50, 62, 120, 185), pick_between(0, 1),
                               pick_between(1, 30), pick_between(1, 3));
  request.index = index;
  Sampling& s = request.sampling;
  s.temperature = pick_one(0.0, 0.3, 1.0, 2.5);
  s.top_p = pick_one(1.0, 0.8);
  s.repetition_penalty = pick_one(1.0, 1.0, 1.3);
  s.frequency_penalty = pick_one(0.0, 0.0, 0.2);
  s.ignore_eos = false;
  s.top_logprobs = 2;
  s.min_tokens = pick_between(0, 1) * s.max_new_tokens / 2;
  if (pick_between(0, 3) > 0) s.logit_bias = {{'a', 12}, {'b', 12}, {'c', 10}, {256, 8}};
  if (pick_between(0, 2) == 0) s.stop = {"abb", "cc"};
  if (pick_between(0, 3) == 0) request.stop_tokens = {'c'};
  if (pick_between(0, 3) == 0) {
    s.constraint.regex = "(ab|ba|bbd){2,9}";
    s.min_tokens = 0;
    s.stop.clear();
  }
  return request;
}

RC_GTEST_PROP(Drafts, ChangeNothingThatARequestIsTold, ()) {
  TinySession& setup = draft_target(pick_between(0, 3));
  static const Model kShallow = tiny_model("llama", R"({"num_hidden_layers": 1})"),
                     kRecurrent = hybrid_with_text({}),
                     kFewTokens = tiny_model("llama", R"({"vocab_size": 200})"),
                     kFewPositions = tiny_model("gpt2", R"({"n_positions": 70})");
  const int64_t tokens = pick_one<int64_t>(0, 1, 4, 20);
  const Model* small = pick_one<const Model*>(nullptr, nullptr, &setup.model, &setup.model, &kShallow,
                                              &kRecurrent, &kFewTokens, &kFewPositions);
  Generator drafting =
      setup.generator({.sequences = pick_between(1, 5),
                       .length = 200,
                       .tokens = pick_one<int64_t>(0, 0, 30),
                       .pages = pick_between(4, 16),
                       .interactive = pick_between(0, 1) == 1,
                       .draft = small ? draft_by(*small, tokens) : DraftOptions{"ngram", tokens}});
  Generator plain = setup.generator({4, 200});
  std::array<Received, 3> expected, actual;
  for (int64_t i = 0; i < 3; ++i) {
    const Request request = any_drafted_request(i);
    expected[i].submit(plain, request);
    actual[i].submit(drafting, request);
  }
  plain.run();
  drafting.run();
  for (int64_t i = 0; i < 3; ++i) {
    RC_ASSERT(actual[i].errors == std::vector<std::string>{});
    RC_ASSERT(actual[i].finished == expected[i].finished);
    RC_ASSERT(actual[i].chunks == expected[i].chunks);
    for (const auto& [number, sample] : expected[i].samples) {
      const Sample& other = actual[i].samples.at(number);
      RC_ASSERT(other.ids == sample.ids);
      RC_ASSERT(other.finish == sample.finish);
      RC_ASSERT(other.top_logprobs.at(1).token == sample.top_logprobs.at(1).token);
      RC_ASSERT(testing::Value(other.log_probs, all_near(sample.log_probs, 1e-4)));
    }
  }
  const GeneratorLoad load = drafting.load();
  RC_ASSERT(load.held_pages + load.held_window_pages == 0);
  RC_CLASSIFY(load.accepted_tokens > 0 && load.accepted_tokens < load.drafted_tokens,
              "accepted and rejected");
}

TEST(Drafts, AModelThatDraftsForItselfIsAlwaysRightAtAnyTemperature) {
  TinySession& setup = draft_target(0);
  Generator generator = setup.generator({.sequences = 2, .length = 200, .draft = draft_by(setup.model, 5)});
  Request request = request_of(100, 1, 61, 2);
  request.sampling.temperature = 1.5;
  request.sampling.repetition_penalty = 1.2;
  generator.submit(request);
  int steps = 0;
  while (generator.step()) ++steps;
  EXPECT_EQ(steps, 1 + 60 / 6);
  EXPECT_EQ(generator.load().drafted_tokens, 2 * 50);
  EXPECT_EQ(generator.load().accepted_tokens, 2 * 50);
}

TEST(Drafts, RejectedTokensCostASlidingWindowNoRecomputation) {
  Generator generator = draft_target(2).generator({.length = 400, .draft = {"ngram", 20}});
  Request request = request_of(60, 1, 300);
  request.sampling.logit_bias = {{'a', 20}, {'b', 20}, {'c', 20}};
  generator.submit(request);
  int64_t steps = 0;
  while (generator.step()) ++steps;
  const GeneratorLoad load = generator.load();
  EXPECT_GT(load.accepted_tokens, 0);
  EXPECT_GT(load.drafted_tokens, 2 * load.accepted_tokens);
  EXPECT_EQ(load.computed_tokens, 60 + steps - 1 + load.drafted_tokens);
}

TEST(Drafts, AreOffForARecurrentModelWhichSaysSo) {
  TinySession setup(hybrid_with_text({}));
  testing::internal::CaptureStderr();
  Generator generator = setup.generator({.length = 100, .draft = {"ngram", 4}});
  EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::HasSubstr("--draft is off"));
  Request request = request_of(5, 1, 30);
  request.sampling.logit_bias = {{'a', 100}};
  generator.submit(request);
  generator.run();
  EXPECT_EQ(generator.load().drafted_tokens, 0);
}

TEST(Drafts, ADraftModelCountsInTheMemoryPlan) {
  TinySession& setup = draft_target(0);
  const MemoryPlan alone = plan_decoding(setup.model, setup.device, {4, 200}).memory;
  DecodePlan plan = plan_decoding(setup.model, setup.device,
                                  {.sequences = 4, .length = 200, .draft = draft_by(setup.model, 0)});
  EXPECT_EQ(plan.memory.frozen_weights, 2 * alone.frozen_weights);
  EXPECT_EQ(plan.memory.kv_cache, 2 * alone.kv_cache);
  plan.size_cache(plan.cache, alone.kv_cache);
  EXPECT_EQ(plan.cache.pages, 8);
}

// The n-gram drafter alone, on a sample that is told its tokens. Returns the steps and the drafted tokens.
std::pair<int64_t, int64_t> replay_with_ngrams(const std::vector<TokenId>& prompt,
                                               const std::vector<TokenId>& answer, double row_cost) {
  TinySession& setup = draft_target(0);
  Decoder decoder(setup.session, plan_decoding(setup.model, setup.device, {1, 1}));
  SampleJob job{nullptr, 1, prompt, KvCache::Sequence(decoder.cache()), SampleText({})};
  const std::unique_ptr<Drafter> drafter = make_ngram_drafter();
  int64_t steps = 0, drafted = 0;
  for (auto next = answer.begin(); next != answer.end(); ++steps) {
    Draft draft{&job, std::min<int64_t>(kMostDraftTokens, answer.end() - next - 1)};
    drafter->propose({&draft, 1}, DraftCost{row_cost, 1});
    drafted += std::ssize(draft.tokens);
    const auto end = std::mismatch(draft.tokens.begin(), draft.tokens.end(), next).second + 1;
    job.tokens.insert(job.tokens.end(), next, end);
    next = end;
  }
  return {steps, drafted};
}

TEST(Drafts, NgramsCopyAnEditedTextInFewStepsAndBackOffElsewhere) {
  const std::vector<TokenId> text = random_ids(400, 1);
  std::vector<TokenId> edited = text;
  for (size_t i = 50; i < edited.size(); i += 100) edited[i] = 256;
  EXPECT_LT(replay_with_ngrams(text, edited, 0.14).first, 400 / 6);
  // Nearly every token has an earlier match here, and what followed it is no guide.
  EXPECT_LT(replay_with_ngrams(text, random_ids(400, 2), 0.14).second, 400 / 20);
  EXPECT_EQ(replay_with_ngrams(text, edited, 1.0).second, 0);
}

TEST(Drafts, TheirCostIsLearnedForEachBatchSize) {
  DraftCostModel costs(8);
  EXPECT_LT(costs.at(1).row, 0.2);
  EXPECT_GT(costs.at(64).row, 0.9);
  // A device on which rows are never cheaper in company.
  costs.observe(1, 0, 0.01);
  for (int i = 0; i < 30; ++i) costs.observe(1, 8, 0.09);
  EXPECT_GT(costs.at(1).row, 0.95);
  EXPECT_LT(costs.at(2).row, 0.25);
  for (int i = 0; i < 300; ++i) costs.observe(1, 0, 0.01);
  EXPECT_LT(costs.at(1).row, 0.2) << "so that drafts are tried again";
}

}  // namespace
}  // namespace lathe
