// One run of the model: it proposes drafts, verifies them by sampling, and delivers the accepted tokens.
#include <algorithm>
#include <cmath>
#include <utility>

#include "core/error.h"
#include "core/progress.h"
#include "generate/generator.h"

namespace lathe {
namespace {

void require_numbers(const SampledToken& sampled, const Request& request) {
  if (std::isnan(sampled.log_probs[0]))
    fail("{} gave logits that are not numbers. Check its weights, or try --dtype f32.", request.model->name);
}

bool is_decoding(const SampleJob& job) { return job.unwritten() == 1 && !job.sample.ids.empty(); }

// Cuts a draft before a token that would end the sample, or that the constraint forbids.
void cut_to_allowed(Draft& draft) {
  SampleJob& job = *draft.job;
  const auto end = std::find_if(draft.tokens.begin(), draft.tokens.end(), [&](TokenId token) {
    return job.request->is_stop_token(token) || !job.constraint.accept(token);
  });
  draft.tokens.erase(end, draft.tokens.end());
  job.constraint.rollback(std::ssize(draft.tokens));
}

}  // namespace

// Drafts use only the tokens, rows of logits and pages that the step has to spare.
void Generator::propose(std::span<Draft> drafts) {
  int64_t tokens = decoder_.capacity().tokens, rows = decoder_.capacity().scored, decoding = 0;
  for (const Draft& draft : drafts) {
    tokens -= draft.job->chunk;
    rows -= draft.job->logit_rows(draft.job->chunk);
    decoding += is_decoding(*draft.job);
  }
  // A step that prefills is bound by arithmetic, so a draft would cost as much as it could gain.
  const bool must_pay = draft_options_.tokens == 0;
  if (decoding == 0 || (must_pay && decoding < std::ssize(drafts))) return;
  const int64_t most = std::min(draft_options_.most_tokens(), std::min(tokens, rows) / decoding);
  for (Draft& draft : drafts) {
    const SampleJob& job = *draft.job;
    if (!is_decoding(job)) continue;
    draft.most_tokens = std::min({most, job.request->sampling.max_new_tokens - std::ssize(job.sample.ids) - 1,
                                  decoder_.longest_sequence() - job.length()});
  }
  drafter_->propose(drafts, must_pay ? std::optional(draft_costs_.at(decoding)) : std::nullopt);
  for (Draft& draft : drafts) {
    if (draft.tokens.empty()) continue;
    cut_to_allowed(draft);
    if (!draft.job->sequence.reserve(1 + std::ssize(draft.tokens))) draft.tokens.clear();
  }
}

// `logits` are those after the prompt's tokens from `first_position` on. Another job of the request, or this
// one before it was preempted, may have scored some of them.
void Generator::score_prompt(SampleJob& job, int64_t first_position, const Tensor& logits) {
  ActiveRequest& request = *job.request;
  PromptResult& result = request.result;
  const int64_t begin = std::ssize(result.log_probs),
                end = std::min(first_position + logits.rows, std::ssize(request.prompt) - 1);
  // Greedy sampling gives the likeliest token's log-probability, and the others differ as their logits do.
  for (int64_t position = begin; position < end; ++position)
    sampler_.add({.row = static_cast<int32_t>(position - first_position), .temperature = 0}, {}, 0);
  int64_t position = begin;
  for (const SampledToken& best : sampler_.sample(logits)) {
    require_numbers(best, request);
    const int64_t row = position - first_position, wanted = request.sampling.top_logprobs;
    float given = 0, largest = 0;
    backend_.download(&given, logits.address(row, request.prompt[++position]), sizeof given);
    backend_.download(&largest, logits.address(row, best.token), sizeof largest);
    result.log_probs.push_back(given - largest + best.log_probs[0]);
    result.top_logprobs.push_back(wanted == 1 ? std::vector<TopLogprob>{{best.token, best.log_probs[0]}}
                                              : sampler_.top_logprobs(logits, row, best, wanted));
  }
}

// Samples every sequence's next token exactly as it would be without a draft. Where that equals the draft's,
// the next row of logits is valid too, and the sequence takes part in another round.
void Generator::verify(std::span<Outcome> outcomes, const Tensor& logits) {
  std::vector<Outcome*> open;
  for (Outcome& outcome : outcomes) {
    if (!outcome.error && outcome.job->request->sampling.max_new_tokens > 0) open.push_back(&outcome);
  }
  for (int64_t round = 0; !open.empty(); ++round) {
    std::vector<Outcome*> queued;
    for (Outcome* outcome : std::exchange(open, {})) {
      SampleJob& job = *outcome->job;
      try {
        sampler_.add(job.params_at(job.length(), outcome->row + round), job.tokens,
                     std::ssize(job.request->prompt), &job.constraint);
        queued.push_back(outcome);
      } catch (...) {
        outcome->error = std::current_exception();
      }
    }
    const std::vector<SampledToken> sampled = sampler_.sample(logits);
    for (size_t i = 0; i < sampled.size(); ++i) {
      Outcome& outcome = *queued[i];
      SampleJob& job = *outcome.job;
      const ActiveRequest& request = *job.request;
      const TokenId token = sampled[i].token;
      try {
        require_numbers(sampled[i], request);
        if (!request.is_stop_token(token) && !job.constraint.accept(token))
          fail("token {} was sampled, though the constraint forbids it", token);
      } catch (...) {
        outcome.error = std::current_exception();
        continue;
      }
      job.tokens.push_back(token);
      outcome.tokens.push_back(sampled[i]);
      outcome.top_logprobs.push_back(
          sampler_.top_logprobs(logits, outcome.row + round, sampled[i], request.sampling.top_logprobs));
      if (round < std::ssize(outcome.draft) && outcome.draft[round] == token) open.push_back(&outcome);
    }
    totals_.accepted_tokens += std::ssize(open);
  }
}

void Generator::deliver(Outcome& outcome) {
  SampleJob& job = *outcome.job;
  ActiveRequest& request = *job.request;
  try {
    if (outcome.error && outcome.tokens.empty()) std::rethrow_exception(outcome.error);
    if (!job.has_ended() && !std::exchange(request.is_prompt_reported, true) && request.on_prompt)
      request.on_prompt(std::exchange(request.result, {}));
    if (!job.has_ended() && request.sampling.max_new_tokens == 0) {
      job.sample.finish = Finish::length;
      if (request.on_token) request.on_token(job.sample, {});
    }
    // A stop string may end the sample before the last of them.
    for (size_t i = 0; i < outcome.tokens.size() && !job.has_ended(); ++i) {
      job.sample.top_logprobs = std::move(outcome.top_logprobs[i]);
      const std::string text = job.append(outcome.tokens[i], decoder_.longest_sequence());
      if (request.on_token) request.on_token(job.sample, text);
    }
    if (outcome.error && !job.has_ended()) std::rethrow_exception(outcome.error);
  } catch (...) {
    fail_request(job, std::current_exception());
  }
}

// The jobs have the same adapter.
void Generator::advance(std::span<SampleJob* const> jobs) {
  std::vector<Draft> drafts;
  for (SampleJob* job : jobs) {
    if (!job->has_ended()) drafts.push_back({job});  // a callback of another adapter may have cancelled it
  }
  if (drafts.empty()) return;
  if (drafter_) propose(drafts);

  const Stopwatch clock;
  std::vector<Extension> extensions;
  std::vector<std::vector<TokenId>> inputs(drafts.size());
  int64_t drafted = 0;
  bool only_decodes = true;
  for (size_t i = 0; i < drafts.size(); ++i) {
    SampleJob& job = *drafts[i].job;
    const auto first = job.tokens.begin() + job.sequence.length();
    inputs[i].assign(first, first + job.chunk);
    inputs[i].insert(inputs[i].end(), drafts[i].tokens.begin(), drafts[i].tokens.end());
    extensions.push_back({&job.sequence, inputs[i], job.logit_rows(std::ssize(inputs[i]))});
    drafted += std::ssize(drafts[i].tokens);
    only_decodes &= is_decoding(job);
    totals_.computed_tokens += std::ssize(inputs[i]);
  }
  totals_.drafted_tokens += drafted;
  const Tensor logits = decoder_.extend(extensions);

  std::vector<Outcome> outcomes;
  int64_t end_row = 0;
  for (size_t i = 0; i < drafts.size(); ++i) {
    SampleJob& job = *drafts[i].job;
    const int64_t rows = extensions[i].wants_logits;
    end_row += rows;
    if (job.request->score_prompt && !job.request->is_prompt_reported && rows > 0) {
      try {
        score_prompt(job, job.sequence.length() - rows, logits.row_range(end_row - rows, rows));
      } catch (...) {
        outcomes.push_back({.job = &job, .error = std::current_exception()});
        continue;
      }
    }
    if (job.unwritten() > 0) continue;
    // A prompt's other samples fork from it here, and are sampled from the same logits.
    for (SampleJob* sample : scheduler_.fork(job))
      outcomes.push_back({sample, end_row - 1 - std::ssize(drafts[i].tokens), drafts[i].tokens});
  }
  verify(outcomes, logits);
  // At once, while the window pages that a draft pushed out are still there.
  for (const Outcome& outcome : outcomes) {
    if (!outcome.draft.empty()) outcome.job->sequence.truncate(outcome.job->length() - 1);
  }
  if (drafter_ && only_decodes) draft_costs_.observe(std::ssize(drafts), drafted, clock.seconds());
  // Last, because a callback that runs another program of the session overwrites the logits.
  for (Outcome& outcome : outcomes) deliver(outcome);
}

}  // namespace lathe
