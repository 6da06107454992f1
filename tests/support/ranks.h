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
  struct Post {
    std::mutex mutex;
    std::condition_variable changed;
    std::map<std::pair<int, int>, std::deque<std::vector<std::byte>>> boxes;  // by sender and receiver
    bool closed = false;
  };

  ThreadTransport(Post& post, int rank, int size) : post_(post), rank_(rank), size_(size) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  bool announce_failure(const std::string&, bool) override { return true; }

  void interrupt() override {
    const std::lock_guard lock(post_.mutex);
    post_.closed = true;
    post_.changed.notify_all();
  }

  void exchange(std::span<const Parcel> parcels, double timeout) override {
    std::unique_lock lock(post_.mutex);
    for (int peer = 0; peer < size_; ++peer) {
      const std::span<const std::byte> out = parcels[peer].out;
      if (peer != rank_ && !out.empty()) post_.boxes[{rank_, peer}].emplace_back(out.begin(), out.end());
    }
    post_.changed.notify_all();
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_ || parcels[peer].in.empty()) continue;
      auto& box = post_.boxes[{peer, rank_}];
      post_.changed.wait_for(lock, std::chrono::duration<double>(timeout),
                             [&] { return !box.empty() || post_.closed; });
      if (box.empty()) fail("rank {} gave no answer", peer);
      if (box.front().size() != parcels[peer].in.size()) fail("rank {} is out of step", peer);
      std::copy(box.front().begin(), box.front().end(), parcels[peer].in.begin());
      box.pop_front();
    }
  }

 private:
  Post& post_;
  int rank_, size_;
};

// Runs `job` on each of `size` ranks, and throws what the first one to fail threw.
inline void on_ranks(int size, const std::function<void(const std::shared_ptr<Ranks>&)>& job) {
  ThreadTransport::Post post;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  std::vector<std::thread> threads;
  threads.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      const auto ranks = std::make_shared<Ranks>(std::make_unique<ThreadTransport>(post, rank, size));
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
