#include "lathe/cache.h"

#include <algorithm>
#include <set>

#include "api/options.h"
#include "api/shared_session.h"
#include "generate/sequence_pool.h"

namespace lathe::api {

struct CacheState {
  CacheState(std::shared_ptr<SharedSession> owner, int64_t sequences, int64_t length)
      : shared(std::move(owner)), pool(shared->session, shared->model, sequences, length) {}

  const std::shared_ptr<SharedSession> shared;
  SequencePool pool;
};

struct Sequence::State {
  std::shared_ptr<CacheState> cache;
  std::shared_ptr<PooledSequence> held;  // destroyed first, because its pages are the cache's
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
  const SharedSession::Lock lock(*state().cache->shared);
  return state().held->tokens;
}

int64_t Sequence::length() const {
  const SharedSession::Lock lock(*state().cache->shared);
  return std::ssize(state().held->tokens);
}

Sequence Sequence::fork() const {
  const State& own = state();
  const SharedSession::Lock lock(*own.cache->shared);
  return Sequence(std::make_unique<State>(State{own.cache, own.cache->pool.add(own.held.get())}));
}

void Sequence::truncate(int64_t length) {
  const SharedSession::Lock lock(*state().cache->shared);
  PooledSequence& held = *state().held;
  held.truncate(in_range("length", length, 0, static_cast<double>(held.tokens.size())));
}

Cache::Cache(const Model& model, const CacheSize& size) {
  const SharedSession::Lock lock(*model.shared_);
  const int64_t sequences = in_range("sequences", size.sequences, 1, 65536),
                length = length_for(model.shared_->model, size.length, "length");
  // Beyond that, LongRoPE would give every sequence its long factors.
  const int64_t limit = size.length > 0 ? length : model.shared_->model.architecture.short_length;
  state_ = std::make_shared<CacheState>(model.shared_, sequences, std::min(length, limit));
}

Sequence Cache::sequence() const {
  const SharedSession::Lock lock(*state_->shared);
  return Sequence(std::make_unique<Sequence::State>(Sequence::State{state_, state_->pool.add(nullptr)}));
}

Logits Cache::extend(const std::vector<Extension>& extensions, LogitsOf wanted, const Poll& poll) const {
  const lathe::Model& model = state_->shared->model;
  const SharedSession::Lock lock(*state_->shared, poll);
  Logits logits{.vocabulary = model.architecture.vocabulary()};
  const auto rows_of = [&](const Extension& e) { return wanted == LogitsOf::all ? std::ssize(e.tokens) : 1; };
  std::set<const PooledSequence*> seen;
  std::vector<SequencePool::Append> appends;
  for (const Extension& extension : extensions) {
    const std::string where = fmt::format("extension {}", seen.size());
    const Sequence::State& state = extension.sequence.state();
    if (state.cache != state_) fail_input("{} has a sequence of another cache. Extend it there.", where);
    if (!seen.insert(state.held.get()).second)
      fail_input("{} has the sequence of an earlier one. Fork it, or join their tokens.", where);
    model.check_ids(extension.tokens, where);
    const int64_t length = std::ssize(state.held->tokens) + std::ssize(extension.tokens);
    if (length > state_->pool.longest_sequence()) {
      fail_input("{} makes a sequence of {} tokens, and the cache's length is {}. Make a longer cache.",
                 where, length, state_->pool.longest_sequence());
    }
    if (length < rows_of(extension))
      fail_input("{} leaves its sequence empty, so there are no logits. Give it a token.", where);
    appends.push_back({state.held.get(), extension.tokens, rows_of(extension)});
    logits.rows += rows_of(extension);
  }
  logits.values.resize(logits.rows * logits.vocabulary);
  state_->pool.extend(appends, logits.values.data(), poll);
  return logits;
}

}  // namespace lathe::api
