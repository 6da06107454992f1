#pragma once

#include <microhttpd.h>
#include <poll.h>

#include <condition_variable>
#include <mutex>
#include <utility>

#include "server/microhttpd/body.h"

namespace lathe::server {

// One call and its answer. The library's thread reads the call and writes the answer, and a worker makes it.
// The connection is suspended for as long as the worker has nothing for it.
class Exchange {
 public:
  Exchange(MHD_Connection* connection, int socket, HttpCall call, std::atomic<size_t>& all_held)
      : connection_(connection), socket_(socket), call_(std::move(call)), body_(all_held) {}

  // For the library's thread.

  bool add_to_body(std::string_view piece) { return body_.add(piece, call_); }

  // False if it was already.
  bool mark_received() { return !std::exchange(received_, true); }

  void suspend() {
    const std::lock_guard lock(mutex_);
    suspend_locked();
  }

  MHD_Result respond() {
    std::unique_lock lock(mutex_);
    if (!answer_) return MHD_NO;
    HttpAnswer answer = std::move(*answer_);
    constexpr size_t kBlock = 16 << 10;
    MHD_Response* response =
        is_stream_
            ? MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, kBlock, read_stream, this, nullptr)
            : MHD_create_response_from_buffer(answer.body.size(), answer.body.data(), MHD_RESPMEM_MUST_COPY);
    lock.unlock();
    if (response == nullptr) return MHD_NO;
    if (!answer.type.empty()) MHD_add_response_header(response, "Content-Type", answer.type.c_str());
    for (const auto& [name, value] : answer.headers)
      MHD_add_response_header(response, name.c_str(), value.c_str());
    const MHD_Result queued = MHD_queue_response(connection_, answer.status, response);
    MHD_destroy_response(response);
    return queued;
  }

  // For any thread. The worker stops at its next look, and the socket is not touched again.
  void close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    drained_.notify_one();
  }

  // For the worker.

  void answer(const Listener::Handler& handler) {
    try {
      body_.decode(call_);
      call_.is_gone = [this] { return is_gone(); };
      HttpAnswer answer = handler(call_);
      body_.release(call_);
      const auto more = std::exchange(answer.more, nullptr);
      begin(std::move(answer), more != nullptr);
      for (std::optional<std::string> piece; more && (piece = more()) && write(*piece);) {
      }
    } catch (const std::bad_alloc&) {
      close();
    }
    end();
  }

  void end() {
    const std::lock_guard lock(mutex_);
    ended_ = true;
    resume_locked();
  }

 private:
  void suspend_locked() {
    MHD_suspend_connection(connection_);
    suspended_ = true;
  }

  void resume_locked() {
    if (std::exchange(suspended_, false)) MHD_resume_connection(connection_);
  }

  // The library does not watch a suspended connection.
  bool is_gone() {
    const std::lock_guard lock(mutex_);
    pollfd watched{socket_, POLLRDHUP, 0};
    return closed_ || ::poll(&watched, 1, 0) > 0;
  }

  void begin(HttpAnswer answer, bool is_stream) {
    const std::lock_guard lock(mutex_);
    is_stream_ = is_stream;
    if (is_stream) unsent_ = std::exchange(answer.body, {});
    answer_ = std::move(answer);
    resume_locked();
  }

  // False if the client has gone.
  bool write(const std::string& piece) {
    constexpr size_t kMostUnsent = 256 << 10;
    std::unique_lock lock(mutex_);
    drained_.wait(lock, [&] { return closed_ || unsent_.size() < kMostUnsent; });
    unsent_ += piece;
    if (!piece.empty()) resume_locked();
    return !closed_;
  }

  static ssize_t read_stream(void* exchange, uint64_t /*offset*/, char* to, size_t room) {
    auto& self = *static_cast<Exchange*>(exchange);
    const std::lock_guard lock(self.mutex_);
    if (self.closed_) return MHD_CONTENT_READER_END_WITH_ERROR;
    if (self.unsent_.empty()) {
      if (self.ended_) return MHD_CONTENT_READER_END_OF_STREAM;
      self.suspend_locked();
      return 0;
    }
    const size_t count = self.unsent_.copy(to, room, self.sent_);
    if ((self.sent_ += count) == self.unsent_.size()) {
      self.unsent_.clear();
      self.sent_ = 0;
      self.drained_.notify_one();
    }
    return static_cast<ssize_t>(count);
  }

  MHD_Connection* const connection_;
  const int socket_;
  HttpCall call_;
  BodyReader body_;
  bool received_ = false;

  std::mutex mutex_;
  std::condition_variable drained_;
  std::optional<HttpAnswer> answer_;
  std::string unsent_;  // of a stream, from `sent_` on
  size_t sent_ = 0;
  bool is_stream_ = false, suspended_ = false, ended_ = false, closed_ = false;
};

}  // namespace lathe::server
