#include "lathe/cache.h"

#include <set>

#include "api/options.h"
#include "api/page_pool.h"

namespace lathe::api {

struct Sequence::State {
  std::shared_ptr<PagePool> pool;
  std::shared_ptr<HeldSequence> held;  // goes first, as its pages are the pool's
};

Sequence::Sequence(std::unique_ptr<State> state) : state_(std::move(state)) {}
Sequence::Sequence(Sequence&&) noexcept = default;
Sequence& Sequence::operator=(Sequence&&) noexcept = default;
Sequence::~Sequence() = default;

Sequence::State& Sequence::state() const {
  if (!state_) fail_input("this sequence was moved from. Use the one that it was moved to.");
  return *state_;
}

Tokens Sequence::tokens() const {
  const Engine::Lock lock(state().pool->engine());
  return state().held->tokens;
}

int64_t Sequence::length() const {
  const Engine::Lock lock(state().pool->engine());
  return std::ssize(state().held->tokens);
}

Sequence Sequence::fork() const {
  const State& own = state();
  const Engine::Lock lock(own.pool->engine());
  return Sequence(std::make_unique<State>(State{own.pool, own.pool->add(own.held.get())}));
}

void Sequence::truncate(int64_t length) {
  const Engine::Lock lock(state().pool->engine());
  HeldSequence& held = *state().held;
  held.tokens.resize(in_range("length", length, 0, static_cast<double>(held.tokens.size())));
  held.written.truncate(length);
}

Cache::Cache(const Model& model, const CacheSize& size) {
  const Engine::Lock lock(*model.engine_);
  pool_ = std::make_shared<PagePool>(model.engine_, size);
}

Sequence Cache::sequence() const {
  const Engine::Lock lock(pool_->engine());
  return Sequence(std::make_unique<Sequence::State>(Sequence::State{pool_, pool_->add(nullptr)}));
}

Logits Cache::extend(const std::vector<Extension>& extensions, LogitsOf wanted, const Poll& poll) const {
  const lathe::Model& model = pool_->engine().model;
  const Engine::Lock lock(pool_->engine(), poll);
  Logits logits{.vocabulary = model.architecture.vocabulary()};
  const auto rows_of = [&](const Extension& e) { return wanted == LogitsOf::all ? std::ssize(e.tokens) : 1; };
  std::set<const HeldSequence*> seen;
  for (const Extension& extension : extensions) {
    const std::string where = fmt::format("extension {}", seen.size());
    const Sequence::State& state = extension.sequence.state();
    if (state.pool != pool_) fail_input("{} has a sequence of another cache. Extend it there.", where);
    if (!seen.insert(state.held.get()).second)
      fail_input("{} has the sequence of an earlier one. Fork it, or join their tokens.", where);
    model.check_ids(extension.tokens, where);
    const int64_t length = std::ssize(state.held->tokens) + std::ssize(extension.tokens);
    if (length > pool_->longest_sequence()) {
      fail_input("{} makes a sequence of {} tokens, and the cache's length is {}. Make a longer cache.",
                 where, length, pool_->longest_sequence());
    }
    if (length < rows_of(extension))
      fail_input("{} leaves its sequence empty, so there are no logits. Give it a token.", where);
    logits.rows += rows_of(extension);
  }
  logits.values.resize(logits.rows * logits.vocabulary);

  std::vector<std::pair<HeldSequence*, int64_t>> old_lengths;
  try {
    std::vector<PagePool::Job> jobs;
    float* next = logits.values.data();
    for (const Extension& extension : extensions) {
      HeldSequence& held = *extension.sequence.state().held;
      const int64_t rows = rows_of(extension);
      old_lengths.emplace_back(&held, std::ssize(held.tokens));
      held.tokens.insert(held.tokens.end(), extension.tokens.begin(), extension.tokens.end());
      if (rows > 0) jobs.push_back({&held, std::ssize(held.tokens) - rows, next});
      next += rows * logits.vocabulary;
    }
    pool_->write(std::move(jobs), poll);
  } catch (...) {
    for (const auto& [held, length] : old_lengths) {
      held->tokens.resize(length);
      held->written.truncate(length);
    }
    throw;
  }
  return logits;
}

}  // namespace lathe::api
