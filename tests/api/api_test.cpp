#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <cmath>
#include <cstdio>
#include <numeric>

#include "lathe/lathe.h"
#include "support/files.h"
#include "support/models.h"

namespace lathe::api {
namespace {

// Logits of different batchings differ by the order of f32 sums only.
constexpr double kAcrossBatchings = 1e-4;
constexpr int64_t kLength = 320;
const Hardware kCpu{"cpu", "f32", 2};

const std::string& folder_of(bool gpt) {
  static const TempFolder root;
  static const std::string folders[] = {root / "mistral", root / "gpt2"};
  if (!std::filesystem::exists(folders[gpt])) {
    DeviceContext device(on_cpu());
    save_with_random_weights(tiny_model(gpt ? "gpt2" : "mistral"), device, 1, folders[gpt]);
  }
  return folders[gpt];
}

const Model& loaded(bool gpt = false) {
  static const Model models[] = {Model(folder_of(false), {}, kCpu), Model(folder_of(true), {}, kCpu)};
  return models[gpt];
}

Logits in_one_pass(const Model& model, const Tokens& tokens) {
  const Cache cache(model, {1, kLength});
  Sequence sequence = cache.sequence();
  return cache.extend({{sequence, tokens}}, LogitsOf::all);
}

// Infinite if a value is not a number.
double distance(const float* a, const float* b, int64_t count) {
  double largest = 0;
  for (int64_t i = 0; i < count; ++i)
    largest = std::isnan(a[i] - b[i]) ? HUGE_VAL : std::max<double>(largest, std::abs(a[i] - b[i]));
  return largest;
}

Tokens joined(Tokens first, const Tokens& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

double log_prob_of(const Model& model, const Example& example) {
  const std::vector<float> all = model.score({joined(example.prompt, example.completion)})[0];
  return std::accumulate(all.end() - std::ssize(example.completion), all.end(), 0.0);
}

int64_t below(int64_t limit) { return *rc::gen::resize(100, rc::gen::inRange<int64_t>(0, limit)); }

struct Stop {};

TEST(Api, AllLogitsGiveWhatScoringGives) {
  const Tokens tokens = random_ids(300, 1);
  const Logits logits = in_one_pass(loaded(), tokens);
  std::vector<float> expected;
  for (int64_t i = 0; i + 1 < logits.rows; ++i) {
    double sum = 0;
    for (int64_t j = 0; j < logits.vocabulary; ++j) sum += std::exp(logits.row(i)[j]);
    expected.push_back(static_cast<float>(logits.row(i)[tokens[i + 1]] - std::log(sum)));
  }
  EXPECT_THAT(loaded().score({tokens})[0], all_near(expected, kAcrossBatchings));
}

// The cache is often too small for all the sequences, and the weights change under them.
RC_GTEST_PROP(Api, AnyExtensionsForksRollBacksAndStepsGiveTheLogitsOfOnePass, (bool gpt, bool full)) {
  const Trainer trainer(folder_of(gpt), {.method = full ? "full" : "lora", .lr = 1e-2, .max_length = 16},
                        kCpu);
  const Cache cache(trainer.model(), {1 + below(3), kLength});
  std::vector<Sequence> sequences;
  sequences.push_back(cache.sequence());
  std::vector<Tokens> expected(1);
  for (int round = 0; round < 5; ++round) {
    const int64_t chosen = below(std::ssize(sequences)), action = below(5);
    if (action <= 1) {
      sequences.push_back(sequences[chosen].fork());
      expected.push_back(expected[chosen]);
    }
    if (action == 1 || action == 2) {
      expected[chosen].resize(below(std::ssize(expected[chosen]) + 1));
      sequences[chosen].truncate(std::ssize(expected[chosen]));
    }
    if (action == 3) trainer.step({{random_ids(3, round), random_ids(5, chosen)}});

    const bool all = below(2) == 1;
    std::vector<Extension> extensions;
    std::vector<float> wanted;
    for (size_t i = 0; i < sequences.size(); ++i) {
      if (below(4) == 0) continue;
      const int64_t room = std::min<int64_t>(kLength - std::ssize(expected[i]), below(2) ? 2 : 200);
      // Few keys, so that sequences find each other's pages.
      const Tokens added = random_ids(std::max<int64_t>(below(room + 1), expected[i].empty()), below(2));
      extensions.push_back({sequences[i], added});
      expected[i] = joined(expected[i], added);
      const std::vector<float> whole = in_one_pass(trainer.model(), expected[i]).values;
      wanted.insert(wanted.end(), whole.end() - (all ? std::ssize(added) : 1) * kTinyVocabulary, whole.end());
    }
    const Logits logits = cache.extend(extensions, all ? LogitsOf::all : LogitsOf::last);
    RC_ASSERT(logits.values.size() == wanted.size());
    RC_ASSERT(distance(logits.values.data(), wanted.data(), std::ssize(wanted)) <= kAcrossBatchings);
    for (size_t i = 0; i < sequences.size(); ++i) RC_ASSERT(sequences[i].tokens() == expected[i]);
  }
}

TEST(Api, SamplesAfterEachStepEqualThoseOfAFreshLoad) {
  for (const bool gpt : {false, true}) {
    for (const bool full : {false, true}) {
      const Trainer trainer(folder_of(gpt), {.method = full ? "full" : "lora", .lr = 1e-2}, kCpu);
      // Longer than a page, so the next round would find its start in the cache.
      const std::vector<Tokens> prompts{random_ids(150, 1), random_ids(3, 2)};
      const Sampling sampling{.n = 3, .max_new_tokens = 12, .temperature = 1, .seed = 7};
      std::vector<Sample> before = trainer.model().generate(prompts, sampling);
      for (int step = 0; step < 3; ++step) {
        trainer.step({{prompts[0], before[0].ids, 1}, {prompts[1], before[3].ids, -0.5}});
        const TempFolder saved;
        trainer.save(saved.path());
        const Model fresh = full ? Model(saved.path(), {}, kCpu) : Model("", {.adapter = saved.path()}, kCpu);
        const std::vector<Sample> own = trainer.model().generate(prompts, sampling),
                                  expected = fresh.generate(prompts, sampling);
        ASSERT_EQ(own.size(), 6u);
        for (size_t i = 0; i < own.size(); ++i) {
          EXPECT_EQ(own[i].ids, expected[i].ids);
          EXPECT_THAT(own[i].logprobs, all_near(expected[i].logprobs, kAcrossBatchings));
        }
        EXPECT_NE(own[0].logprobs, before[0].logprobs);
        before = own;
      }
    }
  }
}

TEST(Api, AWeightMultipliesItsExamplesGradient) {
  const Example a{random_ids(4, 1), random_ids(6, 2)}, b{random_ids(9, 3), random_ids(6, 4)};
  const Trainer trainer(folder_of(false), {.method = "full", .lr = 0}, kCpu);
  const auto weighted = [](Example example, double weight) {
    example.weight = weight;
    return example;
  };
  const Step plain = trainer.step({a, a, a, b}), packed = trainer.step({weighted(a, 1.5), weighted(b, 0.5)});
  EXPECT_NEAR(packed.grad_norm, plain.grad_norm, 1e-4 * plain.grad_norm);
  const double a_before = log_prob_of(trainer.model(), a), b_before = log_prob_of(trainer.model(), b);
  EXPECT_NEAR(packed.loss, -(a_before + b_before) / 12, kAcrossBatchings);

  trainer.step({a, weighted(b, -1)}, 1e-3);
  EXPECT_GT(log_prob_of(trainer.model(), a), a_before);
  EXPECT_LT(log_prob_of(trainer.model(), b), b_before);
}

TEST(Api, HandlesKeepWhatTheyNeed) {
  std::optional<Cache> cache(Trainer(folder_of(false), {}, kCpu).model());
  Sequence sequence = cache->sequence();
  const Logits logits = cache->extend({{sequence, {1, 2, 3}}}, LogitsOf::all);
  EXPECT_THAT(logits.values, all_near(in_one_pass(loaded(), {1, 2, 3}).values, kAcrossBatchings));
  cache.reset();
  sequence = sequence.fork();
  sequence.truncate(2);
  EXPECT_EQ(sequence.tokens(), (Tokens{1, 2}));
}

TEST(Api, WorkThatIsStoppedLeavesNothingBehind) {
  int calls = 0;
  const Poll third = [&] {
    if (++calls % 3 == 0) throw Stop();
  };
  const Sampling sampling{.n = 2, .max_new_tokens = 9, .ignore_eos = true};
  const Tokens first = loaded().generate({{1}}, sampling)[0].ids;
  EXPECT_THROW(loaded().generate({{2}, {3}, {4}}, sampling, third), Stop);
  EXPECT_EQ(loaded().generate({{1}}, sampling)[0].ids, first);

  const Cache cache(loaded(), {1, kLength});
  Sequence sequence = cache.sequence();
  cache.extend({{sequence, {5}}});
  EXPECT_THROW(cache.extend({{sequence, random_ids(300, 1)}}, LogitsOf::all, third), Stop);
  EXPECT_EQ(sequence.tokens(), Tokens{5});
  EXPECT_LE(
      distance(cache.extend({{sequence, {6}}}).row(0), in_one_pass(loaded(), {5, 6}).row(1), kTinyVocabulary),
      kAcrossBatchings);
  EXPECT_THAT([&] { loaded().generate({{1}}, sampling, [&] { sequence.fork(); }); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("inside one of its own calls")));
}

TEST(Api, MisuseIsRefused) {
  const Cache cache(loaded(), {2, 8}), other(loaded());
  Sequence a = cache.sequence(), b = cache.sequence();
  const auto refuses = [](const std::function<void()>& call, const char* words) {
    EXPECT_THAT(call, refuses_with(words));
  };
  refuses([&] { other.extend({{a, {1}}}); }, "another cache");
  refuses([&] { cache.extend({{a, {1}}, {a, {2}}}); }, "extension 1 has the sequence of an earlier one");
  refuses([&] { cache.extend({{a, {1}}, {b, {257}}}); }, "extension 1 holds token 257");
  refuses([&] { cache.extend({{a, Tokens(9)}}); }, "the cache's length is 8");
  refuses([&] { cache.extend({{a, {}}}); }, "no logits");
  refuses([&] { a.truncate(1); }, "length is 1");
  refuses([&] { loaded().generate({{1}, {}}); }, "prompt 1 is empty");
  refuses([&] { loaded().generate({{1}}, {.top_p = NAN}); }, "top_p is nan");
  refuses([&] { loaded(true).score({Tokens(402)}); }, "only 400");
  refuses([&] { loaded().encode("\xff"); }, "UTF-8");
  refuses([&] { Model(folder_of(false), {.quantize = "int3"}).vocabulary(); }, "Choose one of int8, int4");
  const Trainer trainer(folder_of(false), {.method = "full", .max_length = 4}, kCpu);
  refuses([&] { trainer.step({{{1, 2}, {3, 4, 5}}}); }, "max_length is 4");
  refuses([&] { trainer.step({{{}, {1}}}); }, "empty prompt");
  refuses([&] { trainer.save(folder_of(false)); }, "already holds");
}

TEST(Api, OptionsByNameReplaceTypedFields) {
  const Sampling typed{.n = 2, .max_new_tokens = 9, .temperature = 0.7, .stop = {"a", "b"}, .seed = 3};
  const Sampling named{
      .n = 5,
      .options = {{"-n", 2}, {"max-new-tokens", 9}, {"temperature", 0.7}, {"stop", {"a", "b"}}, {"seed", 3}}};
  const std::vector<Sample> expected = loaded().generate({{1}}, typed),
                            actual = loaded().generate({{1}}, named);
  ASSERT_EQ(actual.size(), 2u);
  for (size_t i = 0; i < actual.size(); ++i) EXPECT_EQ(actual[i].ids, expected[i].ids);

  const auto with = [](const Option& option) {
    return [option] { loaded().generate({{1}}, {.options = {option}}); };
  };
  EXPECT_THAT(with({"top_k", 1.5}), refuses_with("top_k cannot be 1.5. Give a whole number"));
  EXPECT_THAT(with({"logprobs", "exact"}), refuses_with("Choose one of raw, tempered, filtered"));
  EXPECT_THAT(with({"threads", 2}), refuses_with("Give it with the device"));
}

TEST(Api, EvaluationGivesTheValidationLossOfAnAdapterAndCanBeCancelled) {
  const TempFolder folder;
  const Path data = folder / "rows.jsonl";
  write_file(data, R"({"prompt": "a", "completion": "bc"}
{"prompt": "de", "completion": "f"})");
  const Finetuned tuned =
      finetune(folder_of(false), {.data = data, .out = folder / "out", .val_data = data, .steps = 3},
               {.lr = 1e-2}, kCpu);
  const Loading adapter{.adapter = folder / "out"};
  const Evaluated measured = evaluate("", {data}, adapter, kCpu);
  EXPECT_EQ(measured.rows, 2);
  EXPECT_EQ(tuned.best_step, 3);
  EXPECT_NEAR(measured.metrics.at("loss").value, tuned.val_loss.value(), kAcrossBatchings);
  EXPECT_LT(measured.difference.at("loss").value, 0);
  EXPECT_THROW(evaluate("", {data, "exact"}, adapter, kCpu, [] { throw std::range_error("stop"); }),
               std::range_error);
}

TEST(Api, TheExampleRaisesItsReward) {
  const TempFolder folder;
  DeviceContext device(on_cpu());
  save_with_random_weights(tiny_model("llama", R"({"hidden_size": 64})"), device, 1, folder / "model");
  const Path program =
      std::filesystem::read_symlink("/proc/self/exe").parent_path() / "../examples/reward_loop";
  const std::string line = "'" + program.string() + "' '" + (folder / "model").string() + "' '" +
                           (folder / "adapter").string() + "'";
  std::FILE* output = ::popen(line.c_str(), "r");
  std::vector<double> rewards;
  for (double reward = 0; std::fscanf(output, " round %*d reward %lf", &reward) == 1;)
    rewards.push_back(reward);
  ASSERT_EQ(::pclose(output), 0);
  ASSERT_EQ(rewards.size(), 30u);
  // Ten of the 257 tokens are digits.
  EXPECT_LT(rewards.front(), 0.15);
  EXPECT_GT(rewards.back(), 0.5);
  EXPECT_TRUE(std::filesystem::exists(folder / "adapter/adapter_model.safetensors"));
}

}  // namespace
}  // namespace lathe::api
