#include "eval/choice_scorer.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/error.h"
#include "generate/decode_batch.h"
#include "ops/nn/attention.h"

namespace lathe {

int64_t pages_of_choice(int64_t tokens) { return ceil_div(tokens - 1, kPageTokens) + 1; }

ChoiceScorer::ChoiceScorer(Session& session, const Model& model, DecodePlan plan)
    : backend_(session.backend()),
      decoder_(session, std::move(plan)),
      sampler_(session.device(), decoder_.capacity().scored, 1, model.architecture.vocabulary()) {}

void ChoiceScorer::submit(const TaskRow& row, OnScored on_scored) {
  Item item{&row, std::move(on_scored), std::vector<double>(row.choices->size())};
  for (size_t choice = 0; choice < row.choices->size(); ++choice) {
    const int64_t tokens = std::ssize((*row.choices)[choice].ids);
    choice_pages_ = std::max(choice_pages_, pages_of_choice(tokens));
    item.unfinished += tokens > 1;
  }
  waiting_.push_back(std::make_shared<Item>(std::move(item)));
}

bool ChoiceScorer::start_choice() {
  while (!prompts_.empty()) {
    const Job& prompt = prompts_.front();
    const std::vector<Choice>& choices = *prompt.item->row->choices;
    size_t& next = prompt.item->next_choice;
    while (next < choices.size() && choices[next].ids.size() == 1) ++next;
    if (next == choices.size()) {
      prompts_.pop_front();
      continue;
    }
    if (std::ssize(running_) + std::ssize(prompts_) >= decoder_.cache().most_sequences()) return false;
    const std::vector<TokenId>& ids = choices[next].ids;
    Job fork = prompt;
    if (!fork.sequence.reserve(std::ssize(ids) - 1)) return false;
    fork.choice = next++;
    fork.tokens.insert(fork.tokens.end(), ids.begin(), ids.end() - 1);
    running_.push_back(std::move(fork));
    return true;
  }
  return false;
}

bool ChoiceScorer::start_prompt() {
  if (waiting_.empty() || !prompts_.empty()) return false;
  KvCache& cache = decoder_.cache();
  // Half of the windows and states are left for choices.
  if (std::ssize(running_) >= cache.most_sequences() / 2) return false;
  Job job{waiting_.front(), std::nullopt, waiting_.front()->row->prompt, KvCache::Sequence(cache)};
  // The last token always runs, for its logits.
  job.sequence.reuse_pages(std::span(job.tokens).first(job.tokens.size() - 1));
  if (!job.sequence.reserve(std::ssize(job.tokens) - job.sequence.length())) return false;
  // Prompts leave pages for one choice, or none could finish, and half of them so that many run at a time.
  if (!running_.empty() && cache.free_pages() < std::max(choice_pages_, cache.total_pages() / 2))
    return false;
  running_.push_back(std::move(job));
  waiting_.pop_front();
  return true;
}

void ChoiceScorer::step() {
  DecodeBatch batch(decoder_.capacity());
  for (size_t i = 0; !batch.is_full() && (i < running_.size() || start_choice() || start_prompt()); ++i) {
    Job& job = running_[i];
    if (!batch.add(job.sequence, job.tokens, std::ssize(job.item->row->prompt) - (job.choice ? 0 : 1))) break;
  }
  if (batch.extensions().empty())
    fail("ChoiceScorer: nothing is left to score, or the cache has too few pages");
  add_log_probs(decoder_.extend(batch.extensions()), batch.extensions());
  for (Job& job : std::exchange(running_, {})) {
    if (job.sequence.length() < std::ssize(job.tokens)) {
      running_.push_back(std::move(job));
    } else if (Item& item = *job.item; --item.unfinished == 0) {
      item.on_scored(std::move(item.log_probs));
    } else if (!job.choice) {
      prompts_.push_back(std::move(job));
    }
  }
}

// The sampler gives the log-probability of each row's best token. That of any other differs from it as their
// logits do, so whole rows of logits need not leave the device.
void ChoiceScorer::add_log_probs(const Tensor& logits, const std::vector<Extension>& extensions) {
  for (int32_t row = 0; row < logits.rows; ++row) sampler_.add({.row = row, .temperature = 0}, {}, 0);
  const std::vector<SampledToken> best = sampler_.sample(logits);
  int64_t row = 0;
  const auto logit_of = [&](TokenId token) {
    float logit = 0;
    backend_.download(&logit, logits.address(row, token), sizeof logit);
    return static_cast<double>(logit);
  };
  for (size_t i = 0; i < extensions.size(); ++i) {
    const Job& job = running_[i];
    const TaskRow& asked = *job.item->row;
    for (int64_t back = extensions[i].wants_logits; back > 0; --back, ++row) {
      if (!std::isfinite(best[row].log_probs[0]))
        fail("the model gave logits that are not numbers. Check its weights, or try --dtype f32.");
      const double shift = best[row].log_probs[0] - logit_of(best[row].token);
      const int64_t predicted = job.sequence.length() - back + 1 - std::ssize(asked.prompt);  // in a choice
      const size_t first = job.choice.value_or(0), end = job.choice ? first + 1 : asked.choices->size();
      for (size_t choice = first; choice < end; ++choice)
        job.item->log_probs[choice] += logit_of((*asked.choices)[choice].ids[predicted]) + shift;
    }
  }
}

}  // namespace lathe
