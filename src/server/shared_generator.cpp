#include "server/shared_generator.h"

#include <utility>

#include "core/progress.h"

namespace lathe::server {
namespace {

// How often a waiting thread looks for what cannot wake it: a signal, or a client that has hung up.
constexpr std::chrono::milliseconds kPoll{50};
// For the last answers to get under way before the listener goes.
constexpr std::chrono::seconds kDrainTime{1};

}  // namespace

struct SharedGenerator::PendingRequest {
  std::vector<Request> requests;  // until they are submitted
  bool streamed = false;
  Stopwatch clock;

  // For the thread in run() alone, so that a step takes no lock.
  std::vector<RequestId> ids;
  std::vector<Event> fresh;
  std::exception_ptr thrown;
  int64_t unfinished = 0;
  bool begun = false;

  std::vector<Event> events;
  std::optional<ApiError> failure;
  bool ended = false, abandoned = false;
  std::condition_variable changed;
};

SharedGenerator::RequestHandle::RequestHandle(SharedGenerator& generator, std::vector<Request> requests,
                                              bool streamed)
    : owner_(generator), pending_(std::make_shared<PendingRequest>()) {
  pending_->requests = std::move(requests);
  pending_->streamed = streamed;
  const std::lock_guard lock(generator.mutex_);
  if (generator.stopping_) throw shutting_down();
  if (generator.metrics_.held_requests >= generator.most_requests_) {
    throw ApiError(
        429, fmt::format("the queue is full at {} requests. Try again shortly.", generator.most_requests_),
        "queue_full");
  }
  generator.requests_.push_back(pending_);
  ++generator.metrics_.held_requests;
  generator.changed_.notify_one();
}

SharedGenerator::RequestHandle::~RequestHandle() {
  const std::lock_guard lock(owner_.mutex_);
  pending_->abandoned = true;
  --owner_.metrics_.held_requests;
  owner_.changed_.notify_one();
}

std::vector<Event> SharedGenerator::RequestHandle::take(const std::function<bool()>& is_gone) {
  PendingRequest& pending = *pending_;
  const auto is_ready = [&] { return pending.ended || (pending.streamed && !pending.events.empty()); };
  std::unique_lock lock(owner_.mutex_);
  while (!pending.changed.wait_for(lock, kPoll, is_ready)) {
    lock.unlock();
    if (is_gone()) throw ApiError(kClientClosed, "the client closed the connection.");
    lock.lock();
  }
  if (pending.failure) throw ApiError(*pending.failure);
  return std::exchange(pending.events, {});
}

void SharedGenerator::submit(PendingRequest& pending) {
  for (Request& request : std::exchange(pending.requests, {})) {
    const auto prompt = std::make_shared<PromptResult>();
    request.on_prompt = [prompt](const PromptResult& result) { *prompt = result; };
    request.on_token = [&pending, prompt, first = pending.unfinished](const Sample& sample,
                                                                      std::string_view chunk) {
      const bool has_token = !sample.ids.empty();
      pending.fresh.push_back({first + sample.number, prompt,
                               has_token ? std::optional(sample.ids.back()) : std::nullopt,
                               has_token ? sample.log_probs.back() : 0, sample.top_logprobs,
                               std::string(chunk), sample.finish, sample.stop_token, sample.stop_string});
      pending.unfinished -= sample.finish != Finish::running;
    };
    request.on_error = [&pending](std::exception_ptr thrown) { pending.thrown = std::move(thrown); };
    if (!pending.ids.empty()) request.group = pending.ids.front();  // many prompts get one call's share
    pending.unfinished += request.samples;
    metrics_.prompt_tokens += std::ssize(request.prompt);
    pending.ids.push_back(generator_.submit(std::move(request)));
  }
}

void SharedGenerator::publish(PendingRequest& pending) {
  if (pending.fresh.empty()) return;
  if (!std::exchange(pending.begun, true)) metrics_.first_token.add(pending.clock.seconds());
  metrics_.generated_tokens += std::ssize(pending.fresh);
  std::move(pending.fresh.begin(), pending.fresh.end(), std::back_inserter(pending.events));
  pending.fresh.clear();
  if (pending.unfinished == 0) {
    metrics_.duration.add(pending.clock.seconds());
    end(pending, {});
  } else if (pending.streamed) {
    pending.changed.notify_one();
  }
}

void SharedGenerator::end(PendingRequest& pending, std::optional<ApiError> failure) {
  if (std::exchange(pending.ended, true)) return;
  if (pending.unfinished > 0 && !pending.ids.empty())
    generator_.cancel(pending.ids.front(), pending.ids.back());
  pending.failure = std::move(failure);
  pending.changed.notify_one();
}

void SharedGenerator::poll_requests() {
  for (const std::shared_ptr<PendingRequest>& pending : requests_) {
    if (pending->ended) continue;
    publish(*pending);
    if (pending->thrown) end(*pending, as_api_error(pending->thrown));
    if (pending->abandoned) {
      metrics_.cancelled_requests += !pending->ended;
      end(*pending, {});
    }
    try {
      if (!pending->ended) submit(*pending);
    } catch (const std::exception&) {
      end(*pending, as_api_error(std::current_exception()));
    }
  }
  requests_.remove_if([](const std::shared_ptr<PendingRequest>& pending) { return pending->abandoned; });
  metrics_.load = generator_.load();
}

void SharedGenerator::run(const std::function<bool()>& should_stop, double grace) {
  std::unique_lock lock(mutex_);
  for (Stopwatch since_stop;;) {
    poll_requests();
    if (!stopping_ && should_stop()) {
      stopping_ = true;
      since_stop = {};
    }
    if (stopping_ && (requests_.empty() || since_stop.seconds() > grace)) break;
    if (metrics_.load.running + metrics_.load.waiting == 0) {
      changed_.wait_for(lock, kPoll);
      continue;
    }
    lock.unlock();
    std::optional<ApiError> failure;
    try {
      generator_.step();
    } catch (const std::exception& error) {
      warn(error.what());
      failure.emplace(500, error.what());
    }
    lock.lock();
    for (const std::shared_ptr<PendingRequest>& pending : requests_) {
      // This failure was not one request's, so none that was in the generator can go on.
      if (failure && !pending->ids.empty()) end(*pending, failure);
    }
  }
  for (const std::shared_ptr<PendingRequest>& pending : requests_) end(*pending, shutting_down());
  changed_.wait_for(lock, kDrainTime, [&] { return metrics_.held_requests == 0; });
}

bool SharedGenerator::is_stopping() {
  const std::lock_guard lock(mutex_);
  return stopping_;
}

void SharedGenerator::count_answer(int status) {
  const std::lock_guard lock(mutex_);
  ++metrics_.answers[status];
}

std::string SharedGenerator::metrics() {
  const std::lock_guard lock(mutex_);
  return metrics_.text();
}

}  // namespace lathe::server
