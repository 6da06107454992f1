#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "eval/task.h"
#include "generate/decoder.h"
#include "generate/sampling/sampler.h"

namespace lathe {

// The pages that a choice of `tokens` needs beside its prompt's. One is a copy of the page that they share.
int64_t pages_of_choice(int64_t tokens);

// The log-probabilities of several continuations of each prompt. A prompt is computed once. Its last logits
// score the first token of every choice, and each longer choice runs on a fork of it.
class ChoiceScorer {
 public:
  using OnScored = std::function<void(std::vector<double> log_probs)>;

  // The plan needs pages for the longest prompt, and beside them those of the longest choice: two sequences.
  ChoiceScorer(Session& session, const Model& model, DecodePlan plan);

  // `row` must stay until `on_scored` has been called.
  void submit(const TaskRow& row, OnScored on_scored);
  // Runs the model exactly once. Something must be left to score.
  void step();
  // On tensor ranks, steps are taken within its on_first_rank().
  Lockstep& lockstep() { return decoder_.lockstep(); }

 private:
  struct Item {
    const TaskRow* row;
    OnScored on_scored;
    std::vector<double> log_probs;  // by choice, so far
    size_t next_choice = 0;         // to start
    int64_t unfinished = 1;         // jobs: the prompt, and each choice of several tokens
  };
  // A prompt, or a prompt and all of one choice but its last token.
  struct Job {
    std::shared_ptr<Item> item;
    std::optional<size_t> choice;
    std::vector<TokenId> tokens;
    KvCache::Sequence sequence;
  };

  bool start_choice();
  bool start_prompt();
  void add_log_probs(const Tensor& logits, const std::vector<Extension>& extensions);

  Backend& backend_;
  Decoder decoder_;
  Sampler sampler_;
  int64_t choice_pages_ = 0;  // the most that one needs
  std::deque<std::shared_ptr<Item>> waiting_;
  std::deque<Job> running_;  // each has all the pages that it needs, but those of its window
  std::deque<Job> prompts_;  // computed, with choices left to start
};

}  // namespace lathe
