// Sliding and recurrent layers in the cache, against one pass without a cache.
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <cmath>
#include <map>

#include "core/error.h"
#include "generate/decode_batch.h"
#include "generate/generator.h"
#include "generate/sequence_pool.h"
#include "support/hybrid_model.h"

namespace lathe {
namespace {

// The two differ by the order of f32 sums only.
constexpr double kFromOnePass = 1e-4;

int64_t any_from(int64_t least, int64_t most) {
  return *rc::gen::resize(100, rc::gen::inRange(least, most + 1));
}

float log_prob_in(std::span<const float> logits, TokenId token) {
  double sum = 0;
  for (const float logit : logits) sum += std::exp(double{logit});
  return static_cast<float>(logits[token] - std::log(sum));
}

// Extends a sequence to `tokens`, a run at a time, and returns the number of tokens that were computed.
int64_t prefill(
    Decoder& decoder, KvCache::Sequence& sequence, std::span<const TokenId> tokens,
    const std::function<void()>& before_run = [] {}) {
  sequence.reuse_pages(tokens.first(tokens.size() - 1));
  const int64_t start = sequence.length();
  while (sequence.length() < std::ssize(tokens)) {
    DecodeBatch batch(decoder.capacity());
    // All at once first, as the generator does.
    if (!sequence.reserve(std::ssize(tokens) - sequence.length()) ||
        !batch.add(sequence, tokens, std::ssize(tokens) - 1))
      fail("no room");
    before_run();
    decoder.extend(batch.extensions());
  }
  return sequence.length() - start;
}

RC_GTEST_PROP(CacheKinds, ExtendsForksRollBacksAndEvictionsEqualOnePass, ()) {
  Hybrid& setup = hybrid(any_from(0, 4));
  SequencePool pool(setup.session, setup.model, any_from(1, 3), Hybrid::kLongest);
  std::vector<std::shared_ptr<PooledSequence>> sequences{pool.add(nullptr), pool.add(nullptr),
                                                         pool.add(nullptr)};
  for (int round = 0; round < 10; ++round) {
    std::vector<std::vector<TokenId>> added(sequences.size());
    std::vector<SequencePool::Append> appends;
    int64_t rows = 0;
    for (auto& sequence : sequences) {
      const int64_t action = any_from(0, 5);
      if (action == 0) sequence = pool.add(sequences[any_from(0, 2)].get());
      const int64_t length = std::ssize(sequence->tokens);
      if (action == 1) sequence->truncate(any_from(0, length));
      if (action == 2) sequence->truncate(std::max<int64_t>(length - any_from(1, 3), 0));
      if (action == 3) sequence->truncate(length / kPageTokens * kPageTokens * any_from(0, 1));
    }
    for (size_t i = 0; i < sequences.size(); ++i) {
      // Few distinct texts, so that prefixes recur.
      const std::vector<TokenId> text = random_ids(Hybrid::kLongest, any_from(0, 2) / 2);
      const int64_t begin = std::ssize(sequences[i]->tokens),
                    count = *rc::gen::resize(100, rc::gen::element(0, 1, 1, 2, 37, 63, 64, 65, 200));
      added[i].assign(text.begin() + begin, text.begin() + std::min(begin + count, Hybrid::kLongest));
      if (added[i].empty()) continue;
      appends.push_back({sequences[i].get(), added[i], any_from(1, std::ssize(added[i]))});
      rows += appends.back().rows;
    }
    std::vector<float> logits(rows * kTinyVocabulary);
    pool.extend(appends, logits.data(), {});
    const float* row = logits.data();
    for (const SequencePool::Append& append : appends) {
      std::vector<TokenId> tokens = append.sequence->tokens;
      tokens.push_back(7);
      const std::vector<float> expected = setup.log_probs(tokens);
      for (size_t i = expected.size() - append.rows; i < expected.size(); ++i, row += kTinyVocabulary)
        RC_ASSERT(std::abs(log_prob_in({row, kTinyVocabulary}, tokens[i + 1]) - expected[i]) < kFromOnePass);
    }
  }
}

RC_GTEST_PROP(CacheKinds, SamplesEqualOnePassHoweverCrowdedTheCache, ()) {
  Hybrid& setup = hybrid(any_from(0, 4));
  const DecodeOptions options{any_from(1, 6), 400, any_from(1, 200), any_from(7, 30), any_from(1, 4)};
  Generator generator(setup.session, setup.model, plan_decoding(setup.model, setup.device, options));
  std::vector<std::pair<std::vector<TokenId>, Sample>> finished;
  size_t expected = 0;
  for (int64_t index = 0; index < 4; ++index) {
    const std::vector<TokenId> prompt =
        random_ids(*rc::gen::resize(100, rc::gen::element(2, 60, 64, 128, 250, 315)), any_from(0, 1));
    const int64_t samples = any_from(1, 3);
    expected += samples;
    generator.submit({prompt,
                      index,
                      samples,
                      {.max_new_tokens = 9, .ignore_eos = true, .log_probs = LogProbKind::raw},
                      false,
                      [&finished, prompt](const Sample& sample, std::string_view) {
                        if (sample.finish != Finish::running) finished.emplace_back(prompt, sample);
                      }});
  }
  generator.run();
  RC_ASSERT(finished.size() == expected);
  for (auto& [tokens, sample] : finished) {
    tokens.insert(tokens.end(), sample.ids.begin(), sample.ids.end());
    const std::vector<float> all = setup.log_probs(tokens);
    RC_ASSERT(testing::Value(sample.log_probs, all_near({all.end() - 9, all.end()}, kFromOnePass)));
  }
  const GeneratorLoad load = generator.load();
  RC_ASSERT(load.held_pages + load.held_window_pages + load.held_states == 0);
}

TEST(CacheKinds, AtThirtyTwoThousandTokensWindowsAndStatesHaveNotGrown) {
  constexpr int64_t kLength = 32768, kWindow = 512, kMostPages = kWindow / kPageTokens + 2;
  Hybrid setup({.full = false, .window = kWindow});
  for (const int64_t run : {kPageTokens, int64_t{512}}) {
    const auto plan_for = [&](int64_t length) {
      return plan_decoding(setup.model, setup.device, {1, length, run});
    };
    const int64_t planned = plan_for(kLength).memory.kv_cache;
    EXPECT_EQ(planned, plan_for(2048).memory.kv_cache);
    Decoder decoder(setup.session, plan_for(kLength));
    const KvCache& cache = decoder.cache();
    int64_t allocated = 0;
    for (const Tensor& layer : cache.layers())
      allocated += round_up(layer.size() * size_of(layer.dtype), 256);
    EXPECT_EQ(allocated, planned);
    ASSERT_EQ(cache.layers().size(), 2) << "the two sliding layers share one";
    // A run of several pages needs room for them too, while it lasts.
    EXPECT_EQ(cache.layers()[1].rows, kMostPages + run / kPageTokens - 1);

    KvCache::Sequence sequence(decoder.cache());
    prefill(decoder, sequence, random_ids(kLength - 1, 1), [&] { ASSERT_EQ(cache.states().held(), 1); });
    EXPECT_LE(cache.window_pages().held(), kMostPages);
    std::vector<TokenId> tokens = sequence.tokens();
    ASSERT_TRUE(sequence.reserve(1));
    EXPECT_LE(cache.window_pages().held(), kMostPages);
    tokens.push_back(3);
    const Tensor logits = decoder.extend({{{&sequence, std::span(tokens).last(1)}}});
    const float actual = log_prob_in({logits.row(0), kTinyVocabulary}, 7);
    // This model has no positions, and sees no further back than its window and its taps.
    tokens.push_back(7);
    EXPECT_NEAR(actual, setup.log_probs({tokens.end() - 600, tokens.end()}).back(), kFromOnePass);
  }
}

TEST(CacheKinds, PrefixesAreFoundWhereTheirStatesAndWindowsWereKept) {
  Hybrid& setup = hybrid(0);
  Decoder decoder(setup.session, plan_decoding(setup.model, setup.device, {2, Hybrid::kLongest, 512}));
  const auto computed = [&](std::span<const TokenId> tokens) {
    KvCache::Sequence sequence(decoder.cache());
    return prefill(decoder, sequence, tokens);
  };
  const auto question = [](uint64_t key) {
    std::vector<TokenId> tokens = random_ids(130, 0), own = random_ids(100, key);
    tokens.insert(tokens.end(), own.begin(), own.end());
    return tokens;
  };
  EXPECT_EQ(computed(question(1)), 230);
  EXPECT_EQ(computed(question(1)), 230 - 192);
  // The second to share a prefix leaves a snapshot there for the third.
  EXPECT_EQ(computed(question(2)), 230);
  EXPECT_EQ(computed(question(3)), 230 - 128);
}

TEST(CacheKinds, ALongAnswerKeepsItsPromptsSnapshotAndNewWeightsDoNot) {
  Hybrid setup({.window = 0});
  Decoder decoder(setup.session, plan_decoding(setup.model, setup.device, {1, Hybrid::kLongest}));
  const std::vector<TokenId> text = random_ids(Hybrid::kLongest - 10, 1);
  KvCache::Sequence sequence(decoder.cache());
  for (size_t length = 70; length <= text.size(); ++length)
    prefill(decoder, sequence, std::span(text).first(length));
  sequence.truncate(600);
  EXPECT_EQ(sequence.length(), 576);
  sequence.truncate(100);
  EXPECT_EQ(sequence.length(), 64);

  sequence.truncate(0);
  setup.session.store().load(make_source({}, 2, setup.device.threads));
  KvCache::Sequence later(decoder.cache());
  EXPECT_EQ(prefill(decoder, later, std::span(text).first(100)), 100);
}

TEST(CacheKinds, ACacheThatDoesNotFitHoldsFewerSequences) {
  Hybrid& setup = hybrid(0);
  DecodePlan plan = plan_decoding(setup.model, setup.device, {64, Hybrid::kLongest});
  const CacheCapacity all = plan.cache;
  const int64_t half = plan.memory.kv_cache / 2;
  plan.size_cache(all, half);
  EXPECT_THAT(plan.memory.kv_cache, testing::AllOf(testing::Le(half), testing::Gt(half * 9 / 10)));
  EXPECT_THAT(plan.cache.sequences, testing::AllOf(testing::Ge(28), testing::Le(32)));
  plan.size_cache(all, 0);
  EXPECT_EQ(plan.cache.pages, Hybrid::kLongest / kPageTokens);
  EXPECT_EQ(plan.cache.sequences, 1);
}

}  // namespace
}  // namespace lathe
