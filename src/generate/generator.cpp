#include "generate/generator.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "core/error.h"

namespace lathe {
namespace {

std::unique_ptr<Drafter> make_drafter(DeviceContext& device, const Model& model, DecodePlan& plan) {
  if (plan.draft.source.empty() || plan.program.graph.tensor.rank > 0) return nullptr;
  if (!plan.draft_model) return make_ngram_drafter();
  return make_model_drafter(device, model, std::move(*plan.draft_model), plan.cache);
}

// Decoding this many rows takes about as long as reading the weights: 8 on a CPU, and a hundred on a GPU.
double balance_rows(const Backend& backend) {
  return std::max(static_cast<double>(backend.full_speed_tokens()) / 64, 8.0);
}

}  // namespace

Generator::Generator(Session& session, const Model& model, DecodePlan plan)
    : model_(model),
      backend_(session.backend()),
      interactive_(plan.interactive),
      draft_options_(plan.draft),
      drafter_(make_drafter(session.device(), model, plan)),
      draft_costs_(balance_rows(backend_)),
      decoder_(session, std::move(plan)),
      sampler_(session.device(), decoder_.capacity().scored, decoder_.longest_sequence(),
               decoder_.largest_vocabulary()),
      scheduler_(decoder_, interactive_) {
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
  request.model->check_ids(request.stop_tokens, "stop_token_ids");
  if (request.adapter < 0 || request.adapter >= decoder_.adapters())
    fail("submit: there is no adapter {}", request.adapter);

  const auto active = std::make_shared<ActiveRequest>(ActiveRequest{std::move(request)});
  active->params = resolve_defaults(active->sampling, *active->model, active->samples);
  SampleJob job{
      active,
      active->samples,
      active->prompt,
      KvCache::Sequence(decoder_.cache(), active->adapter),
      SampleText(active->sampling.stop),
      Constraint(active->sampling, *active->model, active->prompt, active->starts_text, active->stop_tokens)};
  // Offline, how long a compiler takes must not decide what runs together.
  if (!interactive_) job.constraint.wait();
  const bool is_ready = job.constraint.is_ready();
  active->id = ++submitted_;
  is_ready ? scheduler_.add(std::move(job)) : compiling_.push_back(std::move(job));
  return submitted_;
}

void Generator::cancel(RequestId first, RequestId last) {
  compiling_.remove_if(
      [&](const SampleJob& job) { return job.request->id >= first && job.request->id <= last; });
  scheduler_.cancel(first, last);
}

void Generator::fail_request(const SampleJob& job, const std::exception_ptr& error) {
  ActiveRequest& request = *job.request;
  if (request.is_cancelled) return;
  cancel(request.id);
  try {
    if (!request.on_error) std::rethrow_exception(error);
    request.on_error(error);
  } catch (...) {
    if (!unhandled_) unhandled_ = std::current_exception();
  }
}

void Generator::schedule_compiled() {
  for (auto job = compiling_.begin(); job != compiling_.end();) {
    try {
      if (!job->constraint.is_ready()) {
        ++job;
        continue;
      }
    } catch (...) {
      const SampleJob refused = std::move(*job);
      compiling_.erase(job);
      fail_request(refused, std::current_exception());
      job = compiling_.begin();  // on_error may have cancelled others
      continue;
    }
    scheduler_.add(std::move(*job));
    job = compiling_.erase(job);
  }
}

bool Generator::step() {
  unhandled_ = nullptr;
  schedule_compiled();
  std::vector<SampleJob*> jobs = scheduler_.schedule();
  const auto by_adapter = [](const SampleJob* a, const SampleJob* b) {
    return a->request->adapter < b->request->adapter;
  };
  std::stable_sort(jobs.begin(), jobs.end(), by_adapter);
  for (auto first = jobs.begin(); first != jobs.end();) {
    const auto end = std::upper_bound(first, jobs.end(), *first, by_adapter);
    advance({first, end});
    first = end;
  }
  scheduler_.drop_ended();
  if (unhandled_) std::rethrow_exception(std::exchange(unhandled_, nullptr));
  if (jobs.empty() && !compiling_.empty()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return !jobs.empty() || !compiling_.empty();
}

GeneratorLoad Generator::load() {
  GeneratorLoad load = totals_;
  scheduler_.report(load);
  for (const SampleJob& job : compiling_) load.waiting += job.copies;
  const KvCache& cache = decoder_.cache();
  load.pages = cache.total_pages();
  load.held_pages = load.pages - cache.free_pages();
  load.window_pages = cache.window_pages().size();
  load.held_window_pages = cache.window_pages().held();
  load.states = cache.states().size();
  load.held_states = cache.states().held();
  return load;
}

void Generator::forget_prefixes() {
  decoder_.cache().forget_prefixes();
  draft_costs_.reset();
  if (drafter_) drafter_->reset();
}

}  // namespace lathe
