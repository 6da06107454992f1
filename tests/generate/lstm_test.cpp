// The LSTM language model, in each kind of program.
#include <gtest/gtest.h>

#include "data/examples/packing.h"
#include "generate/decoder.h"
#include "lathe/error.h"
#include "support/models.h"

namespace lathe {
namespace {

using testing::HasSubstr;

Model tiny_lstm(const std::string& changes = "{}") {
  Json config = parse_json(R"({"model_type": "lathe_lstm", "format_version": 1, "vocab_size": 257,
                               "input_size": 10, "hidden_size": 21, "num_layers": 2})",
                           "tiny");
  config.update(parse_json(changes, "changes"));
  Model model = Model::from_config(config, "tiny");
  train_everything(model.graph());
  return model;
}

struct Outcome {
  std::vector<float> losses, gradients;
};

struct Setting {
  Purpose purpose = Purpose::train;
  Recompute recompute = Recompute::none;
  int threads = 2;
  uint64_t key = 0;
};

Outcome run_packed(const Model& model, const std::vector<std::vector<TokenId>>& texts,
                   const Setting& s = {}) {
  DeviceContext device(on_cpu(s.threads));
  Session session = model.make_session(device, 1);
  const auto executor = session.bind(
      compile(model.graph(), {s.purpose, DType::f32, {600, 60, 600}, {100}, s.recompute}, *device.backend));
  Batch batch;
  for (const std::vector<TokenId>& text : texts) batch.add(fully_trained(text), s.key + text.size());
  executor->run(batch);
  Outcome outcome{executor->read_output()};
  for (int32_t i = 0; s.purpose == Purpose::train && i < std::ssize(session.store().parameters()); ++i) {
    const Tensor gradient = session.store().gradient(i);
    outcome.gradients.insert(outcome.gradients.end(), gradient.row(0), gradient.row(0) + gradient.size());
  }
  return outcome;
}

std::vector<float> last(const std::vector<float>& values, int64_t count) {
  return {values.end() - count, values.end()};
}

TEST(Lstm, PackedNeighboursDoNotSeeEachOther) {
  const Model model = tiny_lstm(R"({"dropout": 0.5})");
  std::vector<TokenId> a = random_ids(12, 1);
  const std::vector<TokenId> b = random_ids(21, 2);
  const std::vector<float> alone = run_packed(model, {b}).losses, before = run_packed(model, {a, b}).losses;
  a[10] ^= 1;
  const std::vector<float> after = run_packed(model, {a, b}).losses;
  EXPECT_NE(before, after);
  EXPECT_EQ(last(before, 20), last(after, 20));
  EXPECT_THAT(last(before, 20), all_near(alone, 1e-5));
}

TEST(Lstm, DropoutMasksDependOnTheirKeyAlone) {
  const Model model = tiny_lstm(R"({"dropout": 0.5, "num_layers": 3, "proj_size": 7})");
  const std::vector<std::vector<TokenId>> texts{random_ids(30, 1), random_ids(9, 2)};
  const Outcome first = run_packed(model, texts);
  EXPECT_NE(run_packed(model, texts, {.key = 1}).losses, first.losses);
  EXPECT_EQ(run_packed(model, texts).losses, first.losses);
  EXPECT_EQ(run_packed(model, texts, {.recompute = Recompute::blocks}).gradients, first.gradients);
  EXPECT_EQ(run_packed(model, texts, {Purpose::score}).losses,
            run_packed(tiny_lstm(R"({"num_layers": 3, "proj_size": 7})"), texts).losses);
}

TEST(Lstm, TheNumberOfThreadsChangesNoBit) {
  for (const char* changes : {"{}", R"({"hidden_size": 200, "num_layers": 1})"}) {
    for (const int count : {5, 60}) {
      const Model model = tiny_lstm(changes);
      std::vector<std::vector<TokenId>> texts(count);
      for (int i = 0; i < count; ++i) texts[i] = random_ids(i % 7 == 0 ? 4 : 10, i);
      const Outcome one = run_packed(model, texts, {.threads = 1}),
                    five = run_packed(model, texts, {.threads = 5});
      EXPECT_EQ(one.losses, five.losses);
      EXPECT_EQ(one.gradients, five.gradients);
    }
  }
}

TEST(Lstm, ForksRollBacksAndReusedPagesGiveAFreshPassesLogits) {
  const Model model = tiny_lstm(R"({"proj_size": 7})");
  DeviceContext device(on_cpu());
  Session session = model.make_session(device, 1);
  Decoder decoder(session, plan_decoding(model, device, {.sequences = 5, .length = 140}));
  const auto extend = [&](KvCache::Sequence& sequence, std::span<const TokenId> tokens) {
    EXPECT_TRUE(sequence.reserve(std::ssize(tokens)));
    const Tensor logits = decoder.extend({{{&sequence, tokens}}});
    return std::vector<float>(logits.row(0), logits.row(0) + logits.cols);
  };
  const std::vector<TokenId> ids = random_ids(130, 1);
  const std::span text(ids);
  KvCache::Sequence fresh(decoder.cache()), pieces(decoder.cache()), reusing(decoder.cache());
  const auto fresh_logits = all_near(extend(fresh, text), 1e-6);

  extend(pieces, text.first(127));
  KvCache::Sequence fork = pieces;
  EXPECT_THAT(extend(pieces, random_ids(3, 2)), testing::Not(fresh_logits));
  extend(fork, text.subspan(127, 1));
  EXPECT_THAT(extend(fork, text.last(2)), fresh_logits);
  pieces.truncate(126);
  EXPECT_THAT(extend(pieces, text.last(4)), fresh_logits);
  reusing.reuse_pages(text);
  ASSERT_EQ(reusing.length(), 128);
  EXPECT_THAT(extend(reusing, text.last(2)), fresh_logits);
}

TEST(Lstm, RefusesConfigsThatItCannotRun) {
  for (const char* key : {"format_version", "proj_size"}) {
    EXPECT_THAT([&] { tiny_lstm(std::string("{\"") + key + "\": 21}"); },
                testing::ThrowsMessage<InputError>(HasSubstr(key)));
  }
  EXPECT_THAT([] { tiny_lstm(R"({"bidirectional": true})"); },
              testing::ThrowsMessage<InputError>(HasSubstr("see ahead")));
}

}  // namespace
}  // namespace lathe
