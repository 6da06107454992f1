// What a request can ask for, and how it fails.
#include <gtest/gtest.h>

#include <cmath>
#include <deque>

#include "core/error.h"
#include "support/files.h"
#include "support/generation.h"

namespace lathe {
namespace {

constexpr TokenId kEndOfText = 256;  // the one special token of Tokenizer::bytes()

TEST(Request, PromptLogProbabilitiesAreThoseOfScoringThoughThePromptIsCached) {
  TinySession& setup = tiny_llama();
  Generator generator = setup.generator({.sequences = 2, .length = 400, .interactive = true});
  Request request = request_of(300, 1, 1);
  std::array<Received, 4> answers;
  for (int64_t i = 0; i < 4; ++i) {
    request.score_prompt = i >= 2;
    request.sampling.top_logprobs = i == 2 ? 1 : 3;
    request.sampling.max_new_tokens = i == 3 ? 0 : 1;
    answers[i].submit(generator, request);
    generator.run();
  }
  EXPECT_EQ(answers[0].prompts.at(0).cached_tokens, 0);
  EXPECT_EQ(answers[1].prompts.at(0).cached_tokens, 256);
  EXPECT_EQ(answers[2].prompts.at(0).cached_tokens, 0);
  EXPECT_EQ(answers[2].samples.at(0).ids, answers[0].samples.at(0).ids);
  EXPECT_TRUE(answers[3].samples.at(0).ids.empty());
  EXPECT_EQ(answers[3].samples.at(0).finish, Finish::length);

  Scorer scorer(setup.session, setup.model, 400);
  for (const Received& answer : std::span(answers).last(2)) {
    const PromptResult& result = answer.prompts.at(0);
    EXPECT_THAT(result.log_probs, all_near(scorer.score(std::array{request.prompt})[0], 1e-4));
    ASSERT_EQ(result.top_logprobs.size(), 299);
    for (const int64_t position : {1, 66, 299}) {
      const std::vector<TopLogprob>& tops = result.top_logprobs[position - 1];
      EXPECT_EQ(tops.size(), &answer == &answers[2] ? 1 : 3);
      EXPECT_GE(tops[0].log_prob, result.log_probs[position - 1]);
      for (const TopLogprob& top : tops) {
        std::vector<TokenId> other(request.prompt.begin(), request.prompt.begin() + position);
        other.push_back(top.token);
        EXPECT_NEAR(top.log_prob, scorer.score(std::array{other})[0].back(), 1e-4);
      }
    }
  }
}

TEST(Request, ItsOwnStopTokensEndItEvenWithIgnoreEos) {
  Request request = request_of(5, 1, 20);
  const std::vector<TokenId> ids = answer_alone(tiny_llama(), request).samples.at(0).ids;
  request.stop_tokens = {ids[6]};
  const Sample sample = answer_alone(tiny_llama(), request).samples.at(0);
  EXPECT_EQ(sample.ids, std::vector(ids.begin(), std::find(ids.begin(), ids.end(), ids[6]) + 1));
  EXPECT_EQ(sample.stop_token, ids[6]);
  request.stop_tokens = {999};
  EXPECT_THAT([&] { answer_alone(tiny_llama(), request); }, refuses_with("stop_token_ids"));
}

TEST(Request, SpecialTokensStayOutOfTheTextUnlessShownOrInAStopString) {
  Request request = request_of(5, 1, 3);
  request.sampling.logit_bias = {{kEndOfText, 100}};
  const auto sample = [&] { return answer_alone(tiny_llama(), request).samples.at(0); };
  const std::string token = tiny_llama().model.text.tokenizer->token_bytes(kEndOfText, false);
  EXPECT_EQ(sample().text, token + token + token);
  request.skip_special_tokens = true;
  EXPECT_EQ(sample().text, "");
  EXPECT_EQ(sample().ids.size(), 3);
  request.shown_special_tokens = {kEndOfText};
  EXPECT_EQ(sample().text, token + token + token);
  request.shown_special_tokens = {};
  request.sampling.stop = {token};
  EXPECT_EQ(sample().stop_string, token);
}

TEST(Request, ACallbackThatThrowsEndsOnlyItsOwnRequest) {
  const Request healthy = request_of(10, 1, 8, 2);
  for (const bool has_handler : {true, false}) {
    Generator generator = tiny_llama().generator({3, 64});
    int calls = 0, errors = 0;
    Request broken = request_of(10, 2, 8, 2);
    broken.on_token = [&](const Sample&, std::string_view) {
      if (++calls == 3) fail_input("the client is gone");
    };
    if (has_handler) broken.on_error = [&](const std::exception_ptr&) { ++errors; };
    generator.submit(broken);
    Received answer;
    answer.submit(generator, healthy);
    if (!has_handler) {
      EXPECT_THAT([&] { generator.run(); }, refuses_with("the client is gone"));
    }
    generator.run();
    EXPECT_EQ(calls, 3);
    EXPECT_EQ(errors, has_handler);
    EXPECT_EQ(answer.chunks, answer_alone(tiny_llama(), healthy).chunks);
    EXPECT_EQ(generator.load().held_pages, 0);
  }
}

TEST(Request, LogitsThatAreNotNumbersFailOnlyTheRequestsThatGaveThem) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    // The embedding of one token is NaN.
    Model model = tiny_model("llama");
    std::vector<float> table(kTinyVocabulary * 24);
    fill_normal(table.data(), 0, std::ssize(table), 1, 0.2f);
    std::fill_n(table.begin() + kEndOfText * 24, 24, NAN);
    model.tensors["model.embed_tokens.weight"] = {
        DType::f32,
        "F32",
        {kTinyVocabulary, 24},
        {reinterpret_cast<const char*>(table.data()), 4 * table.size()}};
    DeviceContext device({"cpu", dtype, 1});
    Session session = model.make_session(device);
    const auto answers_after = [&](TokenId second_token) {
      Generator generator(session, model, plan_decoding(model, device, {3, 64}));
      std::deque<Received> answers(9);
      for (uint64_t key = 0; key < answers.size(); ++key) {
        // The later ones get the pages that the failed ones wrote.
        Request request = request_of(key < 2 ? 60 : 3, key, 8);
        request.sampling.logit_bias = {{kEndOfText, -100}};
        request.score_prompt = key == 0;
        if (key < 2) request.prompt[1] = second_token;
        answers[key].submit(generator, request);
      }
      generator.run();
      return answers;
    };
    const std::deque<Received> clean = answers_after(0), poisoned = answers_after(kEndOfText);
    for (size_t i = 0; i < poisoned.size(); ++i) {
      if (i < 2) {
        EXPECT_THAT(poisoned[i].errors, testing::ElementsAre(testing::HasSubstr("not numbers")));
        EXPECT_TRUE(poisoned[i].samples.empty() && poisoned[i].prompts.empty());
      } else {
        EXPECT_EQ(poisoned[i].finished, 1) << i;
        EXPECT_EQ(poisoned[i].chunks, clean[i].chunks) << i;
      }
    }
  }
}

TEST(Request, OthersGoOnWhileAGrammarIsCompiledOrRefused) {
  Generator generator = tiny_llama().generator({.sequences = 4, .length = 100, .interactive = true});
  Request valid = request_of(5, 1, 20, 2), refused = request_of(5, 2, 20);
  valid.sampling.ignore_eos = refused.sampling.ignore_eos = false;
  valid.sampling.constraint.regex = "[a-c]{5}x";
  refused.sampling.constraint.regex = "(never closed";
  std::array<Received, 3> answers;
  answers[0].submit(generator, valid);
  try {
    answers[1].submit(generator, refused);
  } catch (const InputError& error) {
    answers[1].errors.emplace_back(error.what());  // the compiler was quick
  }
  answers[2].submit(generator, request_of(5, 3, 4));
  generator.step();
  EXPECT_EQ(answers[2].samples.size(), 1);
  generator.run();
  ASSERT_EQ(answers[0].finished, 2);
  for (const auto& [number, sample] : answers[0].samples)
    EXPECT_THAT(sample.text, testing::MatchesRegex("[a-c]{5}x"));
  EXPECT_EQ(answers[1].errors.size(), 1);
  EXPECT_EQ(answers[2].finished, 1);
}

}  // namespace
}  // namespace lathe
