// Fairness between requests, counted in steps.
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <deque>

#include "support/generation.h"
#include "support/hybrid_model.h"

namespace lathe {
namespace {

int64_t steps_until(Generator& generator, const std::function<bool()>& is_done, int64_t most = 5000) {
  int64_t steps = 0;
  while (!is_done() && steps < most && generator.step()) ++steps;
  return is_done() ? steps : most;
}

TEST(Scheduler, AShortRequestStartsWithinThreeStepsBehindLongPromptsAndALargeN) {
  // Enough of everything; the server's defaults; few slots; one slot; pages for one context; few of both.
  const std::pair<int64_t, int64_t> kSlotsAndPages[] = {{256, 1024}, {64, 512}, {4, 512}, {1, 512},
                                                        {64, 128},   {64, 126}, {2, 126}};
  for (const auto& [slots, pages] : kSlotsAndPages) {
    for (const bool large_n_is_first : {false, true}) {
      SCOPED_TRACE(testing::Message() << slots << " slots, " << pages << " pages, " << large_n_is_first);
      Generator generator =
          tiny_llama().generator({.sequences = slots, .length = 8064, .pages = pages, .interactive = true});
      if (large_n_is_first && slots > 1) {
        generator.submit(request_of(30, 9, 200, 128));
        generator.step();
      }
      for (uint64_t key = 0; key < 4; ++key) generator.submit(request_of(8000, key, 60));
      // With a single slot, its short samples would be served first, as any short request is.
      if (!large_n_is_first && slots > 1) generator.submit(request_of(30, 9, 200, 128));
      // One that arrives with them, and two that arrive later.
      for (uint64_t key = 10; key < 13; ++key) {
        Received answer;
        answer.submit(generator, request_of(20, key, 2));
        EXPECT_LE(steps_until(
                      generator, [&] { return !answer.samples.empty(); }, 4),
                  3);
        ASSERT_LT(steps_until(
                      generator, [&] { return answer.finished == 1; }, 20),
                  20);
        generator.step();
      }
    }
  }
}

TEST(Scheduler, AShortRequestPreemptsLongOnesThatAreAlreadyAnswering) {
  Generator generator = tiny_llama().generator({.sequences = 2, .length = 1024, .interactive = true});
  std::array<Received, 3> answers;
  for (uint64_t key = 0; key < 2; ++key) answers[key].submit(generator, request_of(600, key, 100));
  steps_until(generator, [&] { return !answers[0].samples.empty() && !answers[1].samples.empty(); });
  answers[2].submit(generator, request_of(20, 2, 5));
  EXPECT_EQ(steps_until(generator, [&] { return !answers[2].samples.empty(); }), 1);
  generator.run();
  EXPECT_EQ(answers[0].finished + answers[1].finished, 2);
  EXPECT_LT(generator.load().computed_tokens, 2 * 700 + 25 + 64) << "its full pages were found again";
}

TEST(Scheduler, RequestsOfOneSizeQueueWithoutPreemptingEachOther) {
  Generator generator = tiny_llama().generator({.sequences = 4, .length = 256, .interactive = true});
  for (uint64_t key = 0; key < 20; ++key) generator.submit(request_of(70 + 3 * key, key, 20));
  generator.run();
  EXPECT_EQ(generator.load().preemptions, 0);
}

TEST(Scheduler, AnEndlessStreamOfShortRequestsStarvesNoLongOne) {
  // The stream takes all the tokens of each step, and in the second case keeps the pages short too.
  for (const int64_t pages : {200, 16}) {
    Generator generator = tiny_llama().generator(
        {.sequences = 8, .length = 1024, .tokens = 64, .pages = pages, .interactive = true});
    std::array<Received, 2> answers;
    for (uint64_t key = 0; key < 2; ++key) answers[key].submit(generator, request_of(1000, key, 3));
    uint64_t key = 10;
    const auto are_done = [&] {
      while (generator.load().waiting < 4) generator.submit(request_of(40, key++, 3));
      return answers[0].finished + answers[1].finished == 2;
    };
    // Each gets an eighth of 64 tokens in a step, after at most 64 steps without pages.
    EXPECT_LT(steps_until(generator, are_done), 2 * (1000 / 7 + 64 + 10)) << pages << " pages";
  }
}

TEST(Scheduler, TwoRequestsWithALargeNEndUpWithHalfOfTheSlotsEach) {
  Generator generator = tiny_llama().generator({.sequences = 8, .length = 128, .interactive = true});
  std::array<Received, 2> answers;
  for (uint64_t key = 0; key < 2; ++key) {
    answers[key].submit(generator, request_of(10, key, 100, 50));
    for (int i = 0; i < 6; ++i) generator.step();
  }
  EXPECT_EQ(answers[1].samples.size(), 4);
  EXPECT_EQ(generator.load().preemptions, 4);
}

TEST(Scheduler, ThePromptsOfOneGroupShareOneTurn) {
  Generator generator =
      tiny_llama().generator({.sequences = 8, .length = 256, .tokens = 128, .interactive = true});
  Request request = request_of(30, 0, 2);
  request.group = generator.submit(request);
  for (uint64_t key = 1; key < 200; ++key) {
    request.prompt = random_ids(30, key);
    generator.submit(request);
  }
  generator.step();
  Received longer;
  longer.submit(generator, request_of(200, 300, 2));
  EXPECT_LE(steps_until(generator, [&] { return !longer.samples.empty(); }), 2);
}

TEST(Scheduler, APromptThatEndsInAStepIsNotHeldUpByOneThatCannot) {
  Generator generator =
      tiny_llama().generator({.sequences = 4, .length = 2048, .tokens = 512, .interactive = true});
  generator.submit(request_of(2000, 0, 1));
  generator.submit(request_of(20, 1, 1));
  generator.step();
  EXPECT_EQ(generator.load().computed_tokens, 20 + 512 / 8);
  generator.step();
  EXPECT_EQ(generator.load().computed_tokens, 20 + 512 / 8 + 512);
}

TEST(Scheduler, AnOfflineBatchFillsEveryStepAndKeepsItsOrder) {
  Generator generator = tiny_llama().generator({.sequences = 16, .length = 400, .tokens = 100});
  std::vector<uint64_t> order;
  for (uint64_t key = 0; key < 10; ++key) {
    Request request = request_of(key % 2 == 0 ? 330 : 30, key, 1);
    request.on_token = [&order, key](const Sample&, std::string_view) { order.push_back(key); };
    generator.submit(request);
  }
  EXPECT_EQ(steps_until(generator, [&] { return order.size() == 10; }), 5 * (330 + 30) / 100);
  EXPECT_TRUE(std::is_sorted(order.begin(), order.end()));
}

RC_GTEST_PROP(Scheduler, AnswersDoNotDependOnWhoElseComesAndGoes, ()) {
  Hybrid& setup = hybrid(pick_between(0, 4));
  const DecodeOptions options{.sequences = pick_between(1, 6),
                              .length = 400,
                              .tokens = pick_one<int64_t>(1, 20, 64, 200),
                              .pages = pick_between(7, 20),
                              .held = pick_between(1, 6),
                              .interactive = true};
  Generator generator(setup.session, setup.model, plan_decoding(setup.model, setup.device, options));
  std::deque<std::pair<Request, Received>> calls;
  Received cancelled;
  for (int64_t index = 0; index < 5; ++index) {
    Request request = request_of(pick_one<int64_t>(1, 60, 64, 129, 380), pick_between(0, 1),
                                 pick_one<int64_t>(0, 1, 7), pick_one<int64_t>(1, 1, 2, 7));
    request.index = index;
    request.score_prompt = pick_between(0, 2) == 0;
    request.group = pick_between(0, 1);
    calls.emplace_back(request, Received{}).second.submit(generator, request);
    const RequestId doomed = cancelled.submit(generator, request_of(100, 1, 5, 2));
    for (int64_t steps = pick_between(0, 3); steps > 0; --steps) generator.step();
    generator.cancel(doomed);
  }
  generator.run();

  Generator roomy(setup.session, setup.model, plan_decoding(setup.model, setup.device, {8, 400}));
  for (const auto& [request, answer] : calls) {
    Received alone;
    alone.submit(roomy, request);
    roomy.run();
    RC_ASSERT(answer.finished == request.samples);
    for (const auto& [number, sample] : alone.samples) RC_ASSERT(answer.samples.at(number).ids == sample.ids);
    RC_ASSERT(answer.prompts.size() == 1u);
    const bool is_scored = request.score_prompt && request.prompt.size() > 1;
    RC_ASSERT(
        testing::Value(answer.prompts[0].log_probs,
                       all_near(is_scored ? setup.log_probs(request.prompt) : std::vector<float>{}, 1e-4)));
  }
  const GeneratorLoad load = generator.load();
  RC_ASSERT(load.running + load.waiting + load.held_pages + load.held_window_pages + load.held_states == 0);
}

}  // namespace
}  // namespace lathe
