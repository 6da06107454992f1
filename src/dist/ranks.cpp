#include "dist/ranks.h"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <thread>

#include "core/error.h"
#include "core/os/launcher.h"
#include "core/progress.h"

namespace lathe {

// Runs every exchange in the background, first in, first out.
class Ranks::CommunicationThread {
 public:
  CommunicationThread() = default;
  CommunicationThread(const CommunicationThread&) = delete;
  CommunicationThread& operator=(const CommunicationThread&) = delete;
  ~CommunicationThread() { stop(); }

  bool is_current() const { return std::this_thread::get_id() == thread_.get_id(); }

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
  void serve() {
    std::unique_lock lock(mutex_);
    while (!failure_) {
      changed_.wait(lock, [&] { return !queue_.empty() || stopping_; });
      if (stopping_) return;
      const std::function<void()> work = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      std::exception_ptr failure;
      try {
        work();
      } catch (...) {
        failure = std::current_exception();
      }
      lock.lock();
      failure_ = failure;
      finished_ += !failure;
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  Ticket started_ = 0, finished_ = 0;
  std::exception_ptr failure_;
  bool stopping_ = false;
  std::thread thread_{[this] { serve(); }};
};

Ranks::Ranks(std::unique_ptr<Transport> transport) : transport_(std::move(transport)) {
  if (!transport_) return;
  rank_ = transport_->rank();
  size_ = transport_->size();
  communication_thread_ = std::make_unique<CommunicationThread>();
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

void Ranks::exchange(std::span<const PeerMessage> messages) {
  if (communication_thread_ && !communication_thread_->is_current())
    return wait(start([&] { exchange(messages); }));
  std::copy(messages[rank_].out.begin(), messages[rank_].out.end(), messages[rank_].in.begin());
  if (transport_) transport_->exchange(messages, timeout_);
}

std::vector<std::vector<double>> Ranks::all_gather(const std::vector<double>& mine) {
  std::vector<std::vector<double>> all(size_, mine);
  std::vector<PeerMessage> messages(size_);
  for (int rank = 0; rank < size_; ++rank)
    messages[rank] = {std::as_bytes(std::span(mine)), std::as_writable_bytes(std::span(all[rank]))};
  exchange(messages);
  return all;
}

std::vector<std::string> Ranks::all_gather(std::string_view mine) {
  const auto lengths = all_gather(std::vector{static_cast<double>(mine.size())});
  std::vector<std::string> all(size_);
  std::vector<PeerMessage> messages(size_);
  for (int rank = 0; rank < size_; ++rank) {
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
  if (communication_thread_) return communication_thread_->start(std::move(work));
  work();
  return 0;
}

void Ranks::wait(Ticket ticket) {
  if (communication_thread_) communication_thread_->wait(ticket);
}

void Ranks::abandon() noexcept {
  if (!transport_) return;
  transport_->interrupt();
  communication_thread_->stop();
}

bool Ranks::announce_failure(const std::string& message, bool bad_input) {
  abandon();
  if (!shows_failure_) shows_failure_ = !transport_ || transport_->announce_failure(message, bad_input);
  return *shows_failure_;
}

}  // namespace lathe
