#include "generate/lockstep.h"

#include <algorithm>
#include <condition_variable>
#include <thread>
#include <utility>

#include "core/error.h"

namespace lathe {
namespace {

// A message is its length in words, one of these, and for a batch the adapter and its lists.
enum class Order : uint8_t { batch, heartbeat, end };
using Words = std::vector<int32_t>;

// Most messages fit in this many words, and so take one exchange.
constexpr size_t kFirstWords = 256;

Words message_of(Order order) { return {0, static_cast<int32_t>(order)}; }

// From the first rank to the others.
void broadcast_words(Ranks& group, Words& words) {
  const auto move = [&](std::span<int32_t> part) {
    std::vector<PeerMessage> messages(group.size());
    if (group.rank() > 0) messages.front().in = std::as_writable_bytes(part);
    for (int rank = 1; rank < group.size() && group.rank() == 0; ++rank)
      messages[rank].out = std::as_bytes(part);
    group.exchange(messages);
  };
  if (group.rank() == 0) words.front() = static_cast<int32_t>(words.size());
  words.resize(std::max(words.size(), kFirstWords));
  move(std::span(words).first(kFirstWords));
  words.resize(words.front());
  if (words.size() > kFirstWords) move(std::span(words).subspan(kFirstWords));
}

// What a program that decodes reads of a batch.
template <class AnyBatch, class List>
std::vector<List*> lists_of(AnyBatch& b, List& copies) {
  return {&copies,         &b.ids,   &b.positions,      &b.offsets,     &b.prompts,
          &b.page_offsets, &b.pages, &b.window_offsets, &b.state_slots, &b.scored_rows};
}

}  // namespace

Lockstep::Lockstep(Ranks& group, KvCache& cache, RunBatch run_batch)
    : group_(group), cache_(cache), run_batch_(std::move(run_batch)) {
  if (group.size() == 1 || group.rank() > 0) return;
  cache.on_copy = [this](CacheKind kind, int32_t to, int32_t from) {
    copies_.insert(copies_.end(), {static_cast<int32_t>(kind), to, from});
  };
}

void Lockstep::on_first_rank(const std::function<void()>& work, const Signal& should_stop) {
  if (group_.size() == 1) return work();
  try {
    group_.rank() == 0 ? lead(work) : follow(should_stop);
  } catch (const std::exception& error) {
    // Messages on their way use the session's memory, so they have to end first.
    group_.announce_failure(error.what(), dynamic_cast<const InputError*>(&error) != nullptr);
    throw;
  }
}

// The heartbeat keeps waiting ranks from timing out, and finds a lost one while nothing runs.
void Lockstep::lead(const std::function<void()>& work) {
  {
    const std::jthread heartbeat([this](const std::stop_token& is_over) {
      const std::chrono::duration<double> interval(std::min(1.0, group_.timeout() / 4));
      std::mutex mutex;
      std::unique_lock lock(mutex);
      std::condition_variable_any woken;
      try {
        while (!woken.wait_for(lock, is_over, interval, [&] { return is_over.stop_requested(); })) {
          with_others([&] {
            Words words = message_of(Order::heartbeat);
            broadcast_words(group_, words);
            if (group_.any(false)) must_stop_ = true;
          });
        }
      } catch (const std::exception&) {
        return;  // failure_ has it
      }
    });
    is_leading_ = true;
    work();
    is_leading_ = false;
  }
  with_others([&] {
    Words words = message_of(Order::end);
    broadcast_words(group_, words);
  });
}

void Lockstep::follow(const Signal& should_stop) {
  for (;;) {
    Words words;
    broadcast_words(group_, words);
    const auto order = static_cast<Order>(words[1]);
    if (order == Order::end) return;
    if (order == Order::heartbeat) {
      group_.any(should_stop && should_stop());
      continue;
    }
    Batch batch;
    auto next = words.begin() + 3;
    for (Words* list : lists_of(batch, copies_)) {
      list->assign(next + 1, next + 1 + *next);
      next += 1 + *next;
    }
    for (size_t i = 0; i < copies_.size(); i += 3)
      cache_.copy(static_cast<CacheKind>(copies_[i]), copies_[i + 1], copies_[i + 2]);
    run_batch_(words[2], batch);
  }
}

void Lockstep::run(int32_t adapter, const Batch& batch) {
  if (group_.size() == 1) return run_batch_(adapter, batch);
  if (!is_leading_) fail("a model that is split over tensor ranks decodes only within on_first_rank()");
  Words words = message_of(Order::batch);
  words.push_back(adapter);
  const Words copies = std::exchange(copies_, {});
  for (const Words* list : lists_of(batch, copies)) {
    words.push_back(static_cast<int32_t>(list->size()));
    words.insert(words.end(), list->begin(), list->end());
  }
  with_others([&] {
    broadcast_words(group_, words);
    run_batch_(adapter, batch);
  });
}

void Lockstep::with_others(const std::function<void()>& talk) {
  const std::lock_guard lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
  try {
    talk();
  } catch (...) {
    failure_ = std::current_exception();
    must_stop_ = true;
    throw;
  }
}

}  // namespace lathe
