#include "server/engine.h"

#include <utility>

#include "core/progress.h"

namespace lathe::server {
namespace {

// How often a waiting thread looks for what cannot wake it: a signal, or a client that has hung up.
constexpr std::chrono::milliseconds kPoll{50};
// For the last answers to get under way before the listener goes.
constexpr std::chrono::seconds kFarewell{1};

}  // namespace

struct Engine::Order {
  std::vector<Request> requests;  // until they are submitted
  bool streamed = false;
  Stopwatch clock;

  // For the engine's thread alone, so that a step takes no lock.
  std::vector<RequestId> ids;
  std::vector<Event> fresh;
  int64_t unfinished = 0;
  bool begun = false;

  std::vector<Event> events;
  std::optional<ApiError> failure;
  bool ended = false, abandoned = false;
  std::condition_variable changed;
};

Engine::Place::Place(Engine& engine, std::vector<Request> requests, bool streamed)
    : engine_(engine), order_(std::make_shared<Order>()) {
  order_->requests = std::move(requests);
  order_->streamed = streamed;
  const std::lock_guard lock(engine.mutex_);
  if (engine.stopping_) throw shutting_down();
  if (engine.metrics_.held_requests >= engine.most_requests_) {
    throw ApiError(429,
                   fmt::format("the queue is full at {} requests. Try again shortly.", engine.most_requests_),
                   "queue_full");
  }
  engine.orders_.push_back(order_);
  ++engine.metrics_.held_requests;
  engine.changed_.notify_one();
}

Engine::Place::~Place() {
  const std::lock_guard lock(engine_.mutex_);
  order_->abandoned = true;
  --engine_.metrics_.held_requests;
  engine_.changed_.notify_one();
}

std::vector<Event> Engine::Place::take(const std::function<bool()>& is_gone) {
  Order& order = *order_;
  const auto is_ready = [&] { return order.ended || (order.streamed && !order.events.empty()); };
  std::unique_lock lock(engine_.mutex_);
  while (!order.changed.wait_for(lock, kPoll, is_ready)) {
    lock.unlock();
    if (is_gone()) throw ApiError(499, "the client closed the connection.");
    lock.lock();
  }
  if (order.failure) throw ApiError(*order.failure);
  return std::exchange(order.events, {});
}

void Engine::submit(Order& order) {
  for (Request& request : std::exchange(order.requests, {})) {
    request.on_token = [&order, first = order.unfinished](const Sample& sample, std::string_view chunk) {
      order.fresh.push_back({first + sample.number, sample.ids.back(), sample.log_probs.back(),
                             sample.alternatives, std::string(chunk), sample.finish, sample.stop_token,
                             sample.stop_string});
      order.unfinished -= sample.finish != Finish::running;
    };
    order.unfinished += request.samples;
    metrics_.prompt_tokens += std::ssize(request.prompt);
    order.ids.push_back(generator_.submit(std::move(request)));
  }
}

void Engine::publish(Order& order) {
  if (order.fresh.empty()) return;
  if (!std::exchange(order.begun, true)) metrics_.first_token.add(order.clock.seconds());
  metrics_.generated_tokens += std::ssize(order.fresh);
  std::move(order.fresh.begin(), order.fresh.end(), std::back_inserter(order.events));
  order.fresh.clear();
  if (order.unfinished == 0) {
    metrics_.duration.add(order.clock.seconds());
    end(order, {});
  } else if (order.streamed) {
    order.changed.notify_one();
  }
}

void Engine::end(Order& order, std::optional<ApiError> failure) {
  if (std::exchange(order.ended, true)) return;
  if (order.unfinished > 0 && !order.ids.empty()) generator_.cancel(order.ids.front(), order.ids.back());
  order.failure = std::move(failure);
  order.changed.notify_one();
}

void Engine::tend_orders() {
  for (const std::shared_ptr<Order>& order : orders_) {
    if (order->ended) continue;
    publish(*order);
    if (order->abandoned) {
      metrics_.cancelled_requests += !order->ended;
      end(*order, {});
    }
    try {
      if (!order->ended) submit(*order);
    } catch (const InputError& error) {
      end(*order, ApiError(400, error.what()));
    }
  }
  orders_.remove_if([](const std::shared_ptr<Order>& order) { return order->abandoned; });
  metrics_.load = generator_.load();
}

void Engine::run(const std::function<bool()>& should_stop, double grace) {
  std::unique_lock lock(mutex_);
  for (Stopwatch since_stop;;) {
    tend_orders();
    if (!stopping_ && should_stop()) {
      stopping_ = true;
      since_stop = {};
    }
    if (stopping_ && (orders_.empty() || since_stop.seconds() > grace)) break;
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
    for (const std::shared_ptr<Order>& order : orders_) {
      // The step broke off midway, so no request that was in the generator can go on.
      if (failure && !order->ids.empty()) end(*order, failure);
    }
  }
  for (const std::shared_ptr<Order>& order : orders_) end(*order, shutting_down());
  changed_.wait_for(lock, kFarewell, [&] { return metrics_.held_requests == 0; });
}

bool Engine::is_stopping() {
  const std::lock_guard lock(mutex_);
  return stopping_;
}

void Engine::count_answer(int status) {
  const std::lock_guard lock(mutex_);
  ++metrics_.answers[status];
}

std::string Engine::metrics() {
  const std::lock_guard lock(mutex_);
  return metrics_.text();
}

}  // namespace lathe::server
