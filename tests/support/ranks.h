#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <thread>

#include "core/error.h"
#include "dist/ranks.h"

namespace lathe {

// Ranks as threads of one process, so that tests need no launcher.
class ThreadTransport final : public Transport {
 public:
  struct Channels {
    std::mutex mutex;
    std::condition_variable changed;
    std::map<std::pair<int, int>, std::deque<std::vector<std::byte>>> queues;  // by sender and receiver
    bool closed = false;
  };

  ThreadTransport(Channels& channels, int rank, int size) : channels_(channels), rank_(rank), size_(size) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  bool announce_failure(const std::string&, bool) override { return true; }

  void interrupt() override {
    const std::lock_guard lock(channels_.mutex);
    channels_.closed = true;
    channels_.changed.notify_all();
  }

  void exchange(std::span<const PeerMessage> messages, double timeout) override {
    std::unique_lock lock(channels_.mutex);
    for (int peer = 0; peer < size_; ++peer) {
      const std::span<const std::byte> out = messages[peer].out;
      if (peer != rank_ && !out.empty()) channels_.queues[{rank_, peer}].emplace_back(out.begin(), out.end());
    }
    channels_.changed.notify_all();
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_ || messages[peer].in.empty()) continue;
      auto& queue = channels_.queues[{peer, rank_}];
      channels_.changed.wait_for(lock, std::chrono::duration<double>(timeout),
                                 [&] { return !queue.empty() || channels_.closed; });
      if (queue.empty()) fail("rank {} gave no answer", peer);
      if (queue.front().size() != messages[peer].in.size()) fail("rank {} is out of step", peer);
      std::copy(queue.front().begin(), queue.front().end(), messages[peer].in.begin());
      queue.pop_front();
    }
  }

 private:
  Channels& channels_;
  int rank_, size_;
};

// Runs `job` on each of `size` ranks, and throws what the first one to fail threw.
inline void on_ranks(int size, const std::function<void(const std::shared_ptr<Ranks>&)>& job) {
  ThreadTransport::Channels channels;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  std::vector<std::thread> threads;
  threads.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      const auto ranks = std::make_shared<Ranks>(std::make_unique<ThreadTransport>(channels, rank, size));
      ranks->set_timeout(30);
      try {
        job(ranks);
      } catch (...) {
        if (!failed.exchange(true)) failure = std::current_exception();
        ranks->abandon();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace lathe
