#include "generate/generator.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/error.h"
#include "core/random.h"
#include "generate/decode_batch.h"
#include "ops/nn/attention.h"

namespace lathe {

Generator::Generator(Session& session, const Model& model, DecodePlan plan)
    : model_(model),
      decoder_(session, std::move(plan)),
      sampler_(session.device(), decoder_.capacity().sequences, decoder_.longest_sequence(),
               decoder_.largest_vocabulary()) {
  warn_of_unsupported_defaults(model);
}

RequestId Generator::submit(Request request) {
  if (request.prompt.empty())
    fail_input("the prompt is empty. Give the model at least one token to continue.");
  if (std::ssize(request.prompt) > decoder_.longest_sequence()) {
    fail_input("the prompt has {} tokens, and the context holds {}. Shorten it.", request.prompt.size(),
               decoder_.longest_sequence());
  }
  if (!request.model) request.model = &model_;
  request.model->check_ids(request.prompt, "the prompt");
  if (request.adapter < 0 || request.adapter >= decoder_.adapters())
    fail("submit: there is no adapter {}", request.adapter);
  const auto shared = std::make_shared<const Request>(std::move(request));
  waiting_.push_back({++submitted_,
                      shared,
                      resolve_defaults(shared->sampling, *shared->model, shared->samples),
                      shared->samples,
                      {},
                      shared->prompt,
                      KvCache::Sequence(decoder_.cache(), shared->adapter),
                      SampleText(shared->sampling.stop)});
  return submitted_;
}

void Generator::cancel(RequestId first, RequestId last) {
  const auto is_meant = [&](const Job& job) { return job.id >= first && job.id <= last; };
  std::erase_if(waiting_, is_meant);
  // Running jobs stay in the list for now, because a step may be iterating over it.
  for (Job& job : running_) {
    if (!is_meant(job)) continue;
    job.cancelled = true;
    job.sequence.truncate(0);
  }
}

GeneratorLoad Generator::load() {
  GeneratorLoad load = totals_;
  for (const Job& job : running_) load.running += job.cancelled ? 0 : job.copies;
  for (const Job& job : waiting_) load.waiting += job.copies;
  const KvCache& cache = decoder_.cache();
  load.pages = cache.total_pages();
  load.held_pages = load.pages - cache.free_pages();
  load.window_pages = cache.window_pages().size();
  load.held_window_pages = cache.window_pages().held();
  load.states = cache.states().size();
  load.held_states = cache.states().held();
  return load;
}

void Generator::drop_ended() {
  std::erase_if(running_,
                [](const Job& job) { return job.cancelled || job.sample.finish != Finish::running; });
}

void Generator::preempt_youngest() {
  running_.back().sequence.truncate(0);
  waiting_.push_front(std::move(running_.back()));
  running_.pop_back();
}

void Generator::reserve_running() {
  decoder_.cache();  // notices new weights
  if (std::any_of(running_.begin(), running_.end(), [](const Job& job) { return job.sequence.is_stale(); })) {
    while (!running_.empty()) preempt_youngest();
  }
  for (size_t i = 0; i < running_.size(); ++i) {
    reserve_or_evict(running_[i].sequence, running_[i].unwritten(), [&] {
      preempt_youngest();
      ++totals_.preemptions;
      return i < running_.size();  // false once this job was the youngest
    });
  }
}

// Whether a running job is about to fill the very page that `next` needs first.
bool Generator::is_being_written(const Job& next) const {
  const int64_t end = next.sequence.length() + kPageTokens;
  return end < std::ssize(next.tokens) && std::any_of(running_.begin(), running_.end(), [&](const Job& job) {
           return job.sequence.adapter() == next.sequence.adapter() && job.sequence.length() < end &&
                  end <= std::ssize(job.tokens) &&
                  std::equal(job.tokens.begin(), job.tokens.begin() + end, next.tokens.begin());
         });
}

void Generator::admit() {
  KvCache& cache = decoder_.cache();
  int64_t slots = decoder_.capacity().sequences, budget = decoder_.capacity().tokens;
  for (const Job& job : running_) {
    slots -= job.copies;
    budget -= job.unwritten();
  }
  // A prompt is admitted only when it can start, by which time an earlier one may have written its prefix.
  while (!waiting_.empty() && slots > 0 && budget > 0) {
    Job& next = waiting_.front();
    // The last token always runs, for its logits.
    next.sequence.reuse_pages(std::span(next.tokens).first(next.tokens.size() - 1));
    if (is_being_written(next) || !next.sequence.reserve(next.unwritten())) return next.sequence.truncate(0);
    totals_.reused_tokens += next.sequence.length();
    const int64_t copies = std::min({next.copies, slots, cache.free_forks() + 1});
    slots -= copies;
    budget -= next.unwritten();
    running_.push_back(next);
    running_.back().copies = copies;
    std::swap(running_.back().sequence, next.sequence);  // a fork has no reserved room
    next.sequence.truncate(0);
    next.sample.number += copies;
    if ((next.copies -= copies) > 0) return;
    waiting_.pop_front();
  }
}

bool Generator::step() {
  drop_ended();
  reserve_running();
  admit();
  if (running_.empty()) return false;
  for (int32_t adapter = 0; adapter < decoder_.adapters(); ++adapter) advance(adapter);
  return true;
}

void Generator::advance(int32_t adapter) {
  DecodeBatch batch(decoder_.capacity());
  for (Job& job : running_) {
    if (job.sequence.adapter() == adapter && !batch.add(job.sequence, job.tokens, std::ssize(job.tokens) - 1))
      break;
  }
  if (batch.extensions().empty()) return;
  totals_.computed_tokens += batch.tokens();
  const Tensor logits = decoder_.extend(batch.extensions());

  // A prompt's other samples fork from it here, and are sampled from the same logits.
  std::vector<size_t> sampling_jobs;  // jobs, in the order in which the sampler got them
  std::deque<Job> jobs;
  int32_t row = 0;
  for (Job& job : running_) {
    if (job.unwritten() > 0) {
      jobs.push_back(std::move(job));
      continue;
    }
    const int64_t copies = std::exchange(job.copies, 1);
    job.params.row = row++;
    const size_t first = jobs.size();
    jobs.push_back(std::move(job));
    for (int64_t copy = 1; copy < copies; ++copy) jobs.emplace_back(jobs[first]).sample.number += copy;
    for (size_t i = first; i < jobs.size(); ++i) {
      const Request& request = *jobs[i].request;
      SamplingParams params = jobs[i].params;
      params.uniform = static_cast<float>(random_bits(request.sampling.seed, request.index,
                                                      jobs[i].sample.number, jobs[i].tokens.size()) >>
                                          40) *
                       0x1p-24f;
      sampler_.add(params, jobs[i].tokens, std::ssize(request.prompt));
      sampling_jobs.push_back(i);
    }
  }
  running_ = std::move(jobs);
  const std::vector<SampledToken> sampled = sampler_.sample(logits);
  // Before any callback, because one that runs another program of the session overwrites the logits.
  for (size_t i = 0; i < sampled.size(); ++i) {
    Job& job = running_[sampling_jobs[i]];
    job.sample.top_logprobs =
        sampler_.top_logprobs(logits, job.params.row, sampled[i], job.request->sampling.top_logprobs);
  }
  for (size_t i = 0; i < sampled.size(); ++i) accept(running_[sampling_jobs[i]], sampled[i]);
  drop_ended();
}

void Generator::accept(Job& job, const SampledToken& sampled) {
  if (job.cancelled) return;
  if (std::isnan(sampled.log_probs[0]))
    fail("{} gave logits that are not numbers. Check its weights, or try --dtype f32.", model_.name);
  const Request& request = *job.request;
  Sample& sample = job.sample;
  job.tokens.push_back(sampled.token);
  sample.ids.push_back(sampled.token);
  sample.log_probs.push_back(sampled.log_probs[static_cast<size_t>(request.sampling.log_probs)]);

  std::string chunk;
  const std::vector<TokenId>& stops = request.model->stop_tokens;
  if (!request.sampling.ignore_eos && std::find(stops.begin(), stops.end(), sampled.token) != stops.end()) {
    sample.stop_token = sampled.token;
  } else if (request.model->text.tokenizer) {
    chunk = job.text.push(request.model->text.tokenizer->token_bytes(
        sampled.token, request.starts_text && sample.ids.size() == 1));
    sample.stop_string = job.text.stopped_by();
  }
  if (sample.stop_token || sample.stop_string) {
    sample.finish = Finish::stop;
  } else if (std::ssize(sample.ids) >= request.sampling.max_new_tokens ||
             std::ssize(job.tokens) > decoder_.longest_sequence()) {
    sample.finish = Finish::length;
  }
  if (sample.finish != Finish::running) chunk += job.text.flush();
  sample.text += chunk;
  if (request.on_token) request.on_token(sample, chunk);
}

}  // namespace lathe
