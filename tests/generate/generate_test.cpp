#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <cmath>
#include <map>

#include "generate/generator.h"
#include "generate/jobs/distributed.h"
#include "generate/scorer.h"
#include "support/files.h"
#include "support/models.h"
#include "support/ranks.h"
#include "text/utf8.h"

namespace lathe {
namespace {

// Logits of different batchings differ by the order of f32 sums only.
constexpr double kAcrossBatchings = 1e-4;

struct Loaded {
  explicit Loaded(const std::string& family) : model(tiny_model(family)) {}

  DeviceContext device{on_cpu()};
  Model model;
  Session session = model.make_session(device, 1);

  Decoder decoder(const DecodeOptions& options) { return {session, plan_decoding(model, device, options)}; }

  Generator generator(const DecodeOptions& options) {
    return {session, model, plan_decoding(model, device, options)};
  }

  // For each of `tokens` after the first `given`.
  std::vector<float> score(const std::vector<TokenId>& tokens, int64_t given) {
    const std::vector<float> all = Scorer(session, model, 400).score(std::array{tokens})[0];
    return {all.begin() + given - 1, all.end()};
  }

  // By (request, sample).
  std::map<std::pair<int64_t, int64_t>, Sample> sample(std::vector<Request> requests,
                                                       const DecodeOptions& options) {
    Generator generator = this->generator(options);
    std::map<std::pair<int64_t, int64_t>, Sample> samples;
    for (Request& request : requests) {
      request.on_token = [&samples, index = request.index](const Sample& s, std::string_view) {
        samples[{index, s.number}] = s;
      };
      generator.submit(request);
    }
    generator.run();
    return samples;
  }
};

Loaded& loaded(bool gpt) {
  static Loaded models[] = {Loaded("mistral"), Loaded("gpt2")};
  return models[gpt];
}

std::vector<float> extend(Decoder& decoder, KvCache::Sequence& sequence, std::span<const TokenId> tokens) {
  if (!sequence.reserve(std::ssize(tokens))) throw Error("out of pages");
  const Tensor logits = decoder.extend(std::array{Extension{&sequence, tokens}});
  return {logits.row(0), logits.row(0) + logits.cols};
}

std::vector<float> in_one_pass(Loaded& setup, const std::vector<TokenId>& tokens) {
  Decoder decoder = setup.decoder({1, 400});
  KvCache::Sequence sequence(decoder.cache());
  return extend(decoder, sequence, tokens);
}

bool near(const std::vector<float>& a, const std::vector<float>& b) {
  return testing::Value(a, all_near(b, kAcrossBatchings));
}

RC_GTEST_PROP(KvCache, ExtendingForkingAndRollingBackGiveTheLogitsOfOnePass, (bool gpt)) {
  Decoder decoder = loaded(gpt).decoder({3, 400});
  {
    std::vector<KvCache::Sequence> sequences(3, KvCache::Sequence(decoder.cache()));
    const auto below = [](int64_t limit) {
      return *rc::gen::resize(100, rc::gen::inRange<int64_t>(0, limit));
    };
    for (int round = 0; round < 8; ++round) {
      KvCache::Sequence& sequence = sequences[below(3)];
      const int64_t action = below(4);
      if (action == 0) sequence = sequences[below(3)];
      if (action == 1 || sequence.length() > 250)
        sequence.truncate(below(std::min<int64_t>(sequence.length(), 250) + 1));
      // Few distinct texts, so that prefixes recur.
      std::vector<TokenId> tokens = sequence.tokens();
      const std::vector<TokenId> text = random_ids(400, below(2));
      tokens.insert(tokens.end(), text.begin() + sequence.length(),
                    text.begin() + sequence.length() + 1 + below(140));
      if (action == 2) sequence.truncate(0);
      sequence.reuse_pages(std::span(tokens).first(tokens.size() - 1));
      RC_ASSERT(near(extend(decoder, sequence, std::span(tokens).subspan(sequence.length())),
                     in_one_pass(loaded(gpt), tokens)));
    }
  }
  RC_ASSERT(decoder.cache().free_pages() == decoder.cache().total_pages());
}

RC_GTEST_PROP(KvCache, SequencesExtendedTogetherInAnySplitGiveTheLogitsOfOnePass, (bool gpt)) {
  Decoder decoder = loaded(gpt).decoder({3, 200, 600});
  const std::array texts{random_ids(2, 1), random_ids(70, 2), random_ids(200, 3)};
  std::vector<KvCache::Sequence> sequences(3, KvCache::Sequence(decoder.cache()));
  for (int round = 0; round < 4 && sequences[2].length() < 200; ++round) {
    std::vector<Extension> extensions;
    for (size_t i = 0; i < 3; ++i) {
      const int64_t done = sequences[i].length(),
                    count = std::min<int64_t>(
                        *rc::gen::resize(100, rc::gen::element(0, 1, 2, 37, 63, 64, 65, 129)) + (i == 2),
                        std::ssize(texts[i]) - done);
      RC_ASSERT(sequences[i].reserve(count));
      if (count > 0) extensions.push_back({&sequences[i], std::span(texts[i]).subspan(done, count)});
    }
    const Tensor logits = decoder.extend(extensions);
    const int64_t row = *rc::gen::resize(100, rc::gen::inRange<int64_t>(0, logits.rows));
    const std::vector<float> values(logits.row(row), logits.row(row) + logits.cols);  // before the next run
    RC_ASSERT(near(values, in_one_pass(loaded(gpt), extensions[row].sequence->tokens())));
  }
}

TEST(KvCache, SlotsThatALongerSequenceLeftBehindAreNotRead) {
  Decoder decoder = loaded(false).decoder({1, 64});  // a single page
  KvCache::Sequence sequence(decoder.cache());
  extend(decoder, sequence, random_ids(64, 1));
  sequence.truncate(0);
  const std::vector<TokenId> tokens = random_ids(5, 2);
  extend(decoder, sequence, std::span(tokens).first(2));
  EXPECT_THAT(extend(decoder, sequence, std::span(tokens).subspan(2)),
              all_near(in_one_pass(loaded(false), tokens), kAcrossBatchings));
}

TEST(KvCache, APrefixIsFoundAgainUntilTheWeightsChange) {
  Loaded setup("llama");
  Decoder decoder = setup.decoder({2, 400});
  const std::vector<TokenId> tokens = random_ids(200, 1);
  const auto found = [&] {
    KvCache::Sequence sequence(decoder.cache());
    sequence.reuse_pages(tokens);
    return sequence.length();
  };
  KvCache::Sequence first(decoder.cache());
  extend(decoder, first, std::span(tokens).first(130));
  EXPECT_EQ(found(), 128);
  setup.session.store().load(make_source({}, 2, setup.device.threads));
  extend(decoder, first, std::span(tokens).subspan(130));
  EXPECT_EQ(found(), 0);
  EXPECT_TRUE(first.is_stale());
}

RC_GTEST_PROP(Generator, SamplesDoNotDependOnCompanyBudgetOrPages, (bool gpt)) {
  const auto between = [](int64_t least, int64_t most) {
    return *rc::gen::resize(100, rc::gen::inRange(least, most + 1));
  };
  std::vector<Request> requests;
  requests.reserve(3);
  for (int64_t index = 0; index < 3; ++index) {
    requests.push_back({random_ids(*rc::gen::element(2, 40, 63, 64, 126), between(0, 1)),
                        index,
                        between(1, 3),
                        {.max_new_tokens = 6,
                         .temperature = *rc::gen::element(0.0, 1.0),
                         .repetition_penalty = 1.2,
                         .seed = 5}});
  }
  const auto crowded = loaded(gpt).sample(requests, {between(1, 6), 132, between(1, 100), between(3, 8)});
  size_t expected = 0;
  for (const Request& request : requests) {
    for (const auto& [key, alone] : loaded(gpt).sample({request}, {1, 132})) {
      RC_ASSERT(crowded.at(key).ids == alone.ids);
      RC_ASSERT(near(crowded.at(key).log_probs, alone.log_probs));
    }
    expected += request.samples;
  }
  RC_ASSERT(crowded.size() == expected);
}

TEST(Generator, ScoringGivesTheRawLogProbabilitiesThatSamplingReported) {
  Loaded& setup = loaded(false);
  std::vector<TokenId> ids = random_ids(60, 1);
  const auto sampled = [&](LogProbKind kind) {
    return setup
        .sample({{.prompt = ids,
                  .sampling = {.max_new_tokens = 30,
                               .temperature = 0.6,
                               .top_p = 0.9,
                               .ignore_eos = true,
                               .log_probs = kind}}},
                {1, 100})
        .at({0, 0});
  };
  const Sample raw = sampled(LogProbKind::raw), tempered = sampled(LogProbKind::tempered),
               filtered = sampled(LogProbKind::filtered);
  for (size_t i = 0; i < raw.ids.size(); ++i) {
    // Top-p keeps between 0.9 and all of the mass.
    EXPECT_THAT(std::exp(tempered.log_probs[i] - filtered.log_probs[i]),
                testing::AllOf(testing::Ge(0.9 - 1e-5), testing::Lt(1)));
  }
  ids.insert(ids.end(), raw.ids.begin(), raw.ids.end());
  EXPECT_THAT(setup.score(ids, 60), all_near(raw.log_probs, kAcrossBatchings));
}

TEST(Generator, AfterTheWeightsChangeRunningAndNewRequestsUseNoOldPages) {
  Loaded setup("llama");
  Generator generator = setup.generator({4, 200});
  const std::vector<TokenId> prompt = random_ids(140, 1);
  std::map<std::pair<int64_t, int64_t>, Sample> samples;
  const auto submit = [&](int64_t index) {
    generator.submit({prompt,
                      index,
                      2,
                      {.max_new_tokens = 8, .ignore_eos = true},
                      false,
                      [&samples, index](const Sample& s, std::string_view) {
                        samples[{index, s.number}] = s;
                      }});
  };
  submit(0);
  generator.run();
  submit(1);
  for (int i = 0; i < 3; ++i) generator.step();
  setup.session.store().load(make_source({}, 2, setup.device.threads));
  submit(2);
  generator.run();

  for (const auto& [index, sampled_before] : {std::pair{1, 3}, {2, 0}}) {
    const Sample& sample = samples.at({index, 1});
    std::vector<TokenId> tokens = prompt;
    tokens.insert(tokens.end(), sample.ids.begin(), sample.ids.end());
    EXPECT_THAT(
        setup.score(tokens, 140 + sampled_before),
        all_near({sample.log_probs.begin() + sampled_before, sample.log_probs.end()}, kAcrossBatchings));
  }
}

TEST(Generator, ACallbackMayRunAnotherProgramOfTheSession) {
  Loaded& setup = loaded(false);
  const auto top_logprobs = [&](bool scores) {
    Generator generator = setup.generator({3, 64});
    std::vector<std::pair<TokenId, float>> seen;
    generator.submit({.prompt = random_ids(5, 1),
                      .samples = 3,
                      .sampling = {.max_new_tokens = 4, .ignore_eos = true, .top_logprobs = 2},
                      .on_token = [&](const Sample& sample, std::string_view) {
                        for (const TopLogprob& top : sample.top_logprobs)
                          seen.emplace_back(top.token, top.log_prob);
                        if (scores) setup.score(random_ids(300, 2), 1);
                      }});
    generator.run();
    return seen;
  };
  const auto expected = top_logprobs(false);
  EXPECT_EQ(expected.size(), 3 * 4 * 2);
  EXPECT_EQ(top_logprobs(true), expected);
}

TEST(Decoder, FiftyAdaptersShareOneArena) {
  Loaded setup("llama");
  const std::vector<Model> adapted(50, setup.model);
  DecodePlan plan = plan_decoding(setup.model, setup.device, {2, 64}, adapted);
  const int64_t one = plan.program.arena_bytes;
  EXPECT_EQ(plan.memory.activations, one);
  const Decoder decoder(setup.session, std::move(plan));
  EXPECT_EQ(decoder.adapters(), 51);
  EXPECT_EQ(setup.session.arena().size(), one);
}

TEST(Generator, SamplesAndRequestsThatStartTogetherShareTheirCommonPages) {
  Generator generator = loaded(false).generator({8, 200, 1000});
  std::vector<TokenId> prompt = random_ids(130, 1);
  for (TokenId last = 0; last < 4; ++last) {
    prompt.back() = last;
    generator.submit({prompt, last, 2, {.ignore_eos = true}});
  }
  for (int i = 0; i < 3; ++i) generator.step();
  EXPECT_EQ(generator.load().running, 8);
  EXPECT_EQ(generator.load().held_pages, 2 + 8);
  EXPECT_EQ(generator.load().reused_tokens, 3 * 128);
}

TEST(Generator, ACancelledRequestFreesItsPagesAndIsNotCalledAgain) {
  Generator generator = loaded(false).generator({3, 200});
  std::array<int, 3> calls{};
  std::array<RequestId, 3> ids{};
  for (int64_t i = 0; i < 3; ++i) {
    ids[i] = generator.submit(
        {random_ids(70, i), i, 2, {.ignore_eos = true}, false, [&, i](const Sample&, std::string_view) {
           if (++calls[i] == 3 && i == 2) generator.cancel(ids[2]);
         }});
  }
  generator.step();
  EXPECT_EQ(generator.load().held_pages, 4);
  generator.cancel(ids[0]);
  EXPECT_EQ(generator.load().held_pages, 2);
  generator.cancel(ids[1]);  // one sample runs and one waits
  EXPECT_EQ(generator.load().held_pages, 0);
  generator.run();
  generator.cancel(ids[0]);
  EXPECT_THAT(calls, testing::ElementsAre(2, 1, 3));
  EXPECT_EQ(generator.load().held_pages, 0);
}

TEST(Generator, SamplesFollowTheModelsDistribution) {
  constexpr int64_t kSamples = 20000;
  std::map<TokenId, std::pair<double, double>> counts;  // seen, expected
  for (const auto& entry : loaded(true).sample(
           {{{1, 2}, 0, kSamples, {.max_new_tokens = 1, .top_k = 10, .log_probs = LogProbKind::filtered}}},
           {256, 8})) {
    const Sample& sample = entry.second;
    counts[sample.ids[0]] = {counts[sample.ids[0]].first + 1, kSamples * std::exp(sample.log_probs[0])};
  }
  EXPECT_EQ(counts.size(), 10);
  for (const auto& [token, count] : counts)
    EXPECT_NEAR(count.first, count.second, 4 * std::sqrt(count.second)) << token;
}

TEST(Generator, StopsAtTheEndOfTheContextAndRefusesWhatCannotRun) {
  Loaded& setup = loaded(true);
  const Sample sample =
      setup.sample({{.prompt = random_ids(398, 1), .sampling = {.ignore_eos = true}}}, {1, 400}).at({0, 0});
  EXPECT_EQ(sample.ids.size(), 3);
  EXPECT_EQ(sample.finish, Finish::length);
  EXPECT_THAT([&] { setup.sample({{.prompt = random_ids(401, 1)}}, {1, 400}); }, refuses_with("401"));
  EXPECT_THAT([&] { setup.sample({{.prompt = {999}}}, {1, 400}); }, refuses_with("999"));
  EXPECT_THAT([&] { setup.sample({{}}, {1, 400}); }, refuses_with("empty"));
}

TEST(DistributedGeneration, PrintsInOrderThoughReadingAndOneRankOutlastTheTimeout) {
  using namespace std::chrono_literals;
  std::string printed;
  on_ranks(4, [&](const std::shared_ptr<Ranks>& ranks) {
    ranks->barrier();
    ranks->set_timeout(0.8);
    const ScatteredPrompts prompts = scatter_prompts(*ranks, [] {
      std::this_thread::sleep_for(900ms);
      return std::vector<std::vector<TokenId>>{{'a', 1}, {'b', 90}, {'c', 2}};  // a letter, and how often
    });
    EXPECT_EQ(prompts.mine.size(), ranks->rank() < 3);
    OrderedOutput output(*ranks, [&](std::string_view text) { printed += text; });
    int32_t left = prompts.mine.empty() ? 0 : prompts.mine.at(ranks->rank())[1];
    const auto step = [&] {
      if (left == 0) return false;
      std::this_thread::sleep_for(10ms);
      output.write(ranks->rank(), std::string(1, static_cast<char>(prompts.mine.at(ranks->rank())[0])),
                   --left == 0);
      return true;
    };
    output.run(step, [] {});
  });
  EXPECT_EQ(printed, "a" + std::string(90, 'b') + "cc");
}

TEST(SampleText, HoldsBackOnlyWhatIsUndecided) {
  const std::vector<std::string> stops{"\n", "END"};
  SampleText emoji(stops), question(stops), half(stops);
  EXPECT_EQ(emoji.push("a\xF0\x9F"), "a");
  EXPECT_EQ(emoji.push("\x98\x80\xF0\x9F"), "😀");
  EXPECT_EQ(emoji.flush(), "\uFFFD");
  EXPECT_EQ(question.push("why?\nx"), "why?");
  EXPECT_EQ(question.stopped_by(), "\n");
  EXPECT_EQ(half.push("the EN"), "the ");
  EXPECT_EQ(half.flush(), "EN");
}

RC_GTEST_PROP(SampleText, ChunksAreValidAndJoinToTheSameTextHoweverSplit, ()) {
  const std::vector<std::string> stops{"abab", "b😀"};
  const auto pieces = *rc::gen::container<std::vector<std::string>>(
      rc::gen::element<std::string>("a", "b", "ba", "c", "\xF0\x9F", "\x98\x80"));
  SampleText streamed(stops), whole(stops);
  std::string bytes, joined;
  for (const std::string& piece : pieces) {
    const std::string chunk = streamed.push(piece);
    RC_ASSERT(!find_invalid_utf8(chunk));
    bytes += piece;
    joined += chunk;
  }
  std::string expected = whole.push(bytes);
  expected += whole.flush();
  RC_ASSERT(joined + streamed.flush() == expected);
}

}  // namespace
}  // namespace lathe
