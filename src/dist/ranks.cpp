#include "dist/ranks.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <numeric>
#include <optional>
#include <thread>

#include "core/error.h"
#include "core/os/launcher.h"
#include "core/progress.h"

namespace lathe {
namespace {

// Runs every exchange in the background, first in, first out.
class CommunicationThread {
 public:
  CommunicationThread() = default;
  CommunicationThread(const CommunicationThread&) = delete;
  CommunicationThread& operator=(const CommunicationThread&) = delete;
  ~CommunicationThread() { stop(); }

  // Whether the caller is part of the work in progress.
  bool is_current() const { return std::this_thread::get_id() == worker_.load(); }

  // On the calling thread, after all earlier work.
  void run(const std::function<void()>& work) {
    std::unique_lock lock(mutex_);
    ++callers_;
    changed_.wait(lock, [&] { return (queue_.empty() && is_idle()) || failure_ || stopping_; });
    if (stopping_ && !failure_) fail("the ranks have been disconnected");
    if (!failure_) perform(work, lock);
    if (--callers_ > 0 || !queue_.empty() || failure_) changed_.notify_all();
    if (failure_) std::rethrow_exception(failure_);
  }

  Ticket start(std::function<void()> work) {
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(work));
    changed_.notify_all();
    return ++started_;
  }

  void wait(Ticket ticket) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return finished_ >= ticket || failure_ || stopping_; });
    if (finished_ >= ticket) return;
    if (failure_) std::rethrow_exception(failure_);
    fail("the ranks have been disconnected");
  }

  void stop() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
      changed_.notify_all();
    }
    if (thread_.joinable()) thread_.join();
  }

 private:
  bool is_idle() const { return worker_.load() == std::thread::id(); }

  void perform(const std::function<void()>& work, std::unique_lock<std::mutex>& lock) {
    worker_ = std::this_thread::get_id();
    lock.unlock();
    std::exception_ptr failure;
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    failure_ = failure;
    worker_ = std::thread::id();
  }

  void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return (!queue_.empty() && is_idle()) || failure_ || stopping_; });
      if (failure_ || stopping_) return;
      const std::function<void()> work = std::move(queue_.front());
      queue_.pop_front();
      perform(work, lock);
      finished_ += !failure_;
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  Ticket started_ = 0, finished_ = 0;
  std::exception_ptr failure_;
  bool stopping_ = false;
  int callers_ = 0;  // of run()
  std::atomic<std::thread::id> worker_;
  std::thread thread_{[this] { serve(); }};
};

}  // namespace

// What the groups of one launch share.
struct Ranks::Launch {
  std::unique_ptr<Transport> transport;
  std::atomic<double> timeout = 600;
  std::optional<bool> shows_failure;
  std::optional<CommunicationThread> thread;
};

Ranks::Ranks(std::unique_ptr<Transport> transport)
    : launch_(std::make_shared<Launch>()),
      members_(transport ? transport->size() : 1),
      rank_(transport ? transport->rank() : 0) {
  std::iota(members_.begin(), members_.end(), 0);
  launch_->transport = std::move(transport);
  if (launch_->transport) launch_->thread.emplace();
}

Ranks::Ranks(const Ranks& parent, const std::vector<int>& members, Overlap overlap)
    : launch_(parent.launch_),
      rank_(static_cast<int>(std::find(members.begin(), members.end(), parent.rank_) - members.begin())),
      overlap_(overlap) {
  for (const int member : members) members_.push_back(parent.members_.at(member));
  if (rank_ == size()) fail("rank {} made a group that it is not in", parent.global_rank(parent.rank_));
}

Ranks::~Ranks() = default;

std::shared_ptr<Ranks> Ranks::join() {
  if (launched_ranks() == 1 && torchrun_processes() > 1) {
    warn(fmt::format(
        "RANK and WORLD_SIZE are set, as by torchrun, but Lathe does not use them, so this process "
        "works alone. To share the work, start it as: mpirun -np {} lathe ...",
        torchrun_processes()));
  }
  return std::make_shared<Ranks>(launched_ranks() > 1 ? open_mpi() : nullptr);
}

double Ranks::timeout() const { return launch_->timeout; }

void Ranks::set_timeout(double seconds) { launch_->timeout = seconds; }

void Ranks::exchange(std::span<const PeerMessage> messages) {
  if (size() > 1 && !launch_->thread->is_current()) return launch_->thread->run([&] { exchange(messages); });
  std::copy(messages[rank_].out.begin(), messages[rank_].out.end(), messages[rank_].in.begin());
  if (size() == 1) return;
  std::vector<PeerMessage> by_global_rank(launch_->transport->size());
  for (int rank = 0; rank < size(); ++rank) by_global_rank[members_[rank]] = messages[rank];
  launch_->transport->exchange(by_global_rank, launch_->timeout);
}

std::vector<std::vector<double>> Ranks::all_gather(const std::vector<double>& mine) {
  std::vector<std::vector<double>> all(size(), mine);
  std::vector<PeerMessage> messages(size());
  for (int rank = 0; rank < size(); ++rank)
    messages[rank] = {std::as_bytes(std::span(mine)), std::as_writable_bytes(std::span(all[rank]))};
  exchange(messages);
  return all;
}

std::vector<std::string> Ranks::all_gather(std::string_view mine) {
  const auto lengths = all_gather(std::vector{static_cast<double>(mine.size())});
  std::vector<std::string> all(size());
  std::vector<PeerMessage> messages(size());
  for (int rank = 0; rank < size(); ++rank) {
    all[rank].resize(static_cast<size_t>(lengths[rank][0]));
    messages[rank] = {std::as_bytes(std::span(mine)), std::as_writable_bytes(std::span(all[rank]))};
  }
  exchange(messages);
  return all;
}

double Ranks::sum(double mine) {
  double total = 0;
  for (const std::vector<double>& theirs : all_gather(std::vector{mine})) total += theirs[0];
  return total;
}

double Ranks::max(double mine) {
  const auto all = all_gather(std::vector{mine});
  return std::max_element(all.begin(), all.end())->front();
}

Ticket Ranks::start(std::function<void()> work) {
  if (size() > 1 && overlap_ == Overlap::yes) return launch_->thread->start(std::move(work));
  size() > 1 ? launch_->thread->run(work) : work();
  return 0;
}

void Ranks::wait(Ticket ticket) {
  if (ticket > 0) launch_->thread->wait(ticket);
}

void Ranks::abandon() noexcept {
  if (!launch_->transport) return;
  launch_->transport->interrupt();
  launch_->thread->stop();
}

bool Ranks::announce_failure(const std::string& message, bool bad_input) {
  abandon();
  if (!launch_->shows_failure)
    launch_->shows_failure = !launch_->transport || launch_->transport->announce_failure(message, bad_input);
  return *launch_->shows_failure;
}

}  // namespace lathe
