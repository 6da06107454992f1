#include <microhttpd.h>

#include <chrono>
#include <map>

#include "server/http.h"
#include "server/microhttpd/exchange.h"
#include "server/microhttpd/sockets.h"
#include "server/microhttpd/workers.h"

// One thread of libmicrohttpd watches all connections with epoll, so an idle one costs no time.
namespace lathe::server {
namespace {

constexpr unsigned kSilenceSeconds = 30;
constexpr std::chrono::seconds kDrainTime{1};
// For a request's line and headers, and for the answer's headers.
constexpr size_t kConnectionBytes = 72 << 10;
// This near to the limit on connections, each new one replaces the longest silent one.
constexpr int kSpareConnections = 16;

int socket_of(MHD_Connection* connection) {
  return MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
}

MHD_Result add_header(void* call, MHD_ValueKind /*kind*/, const char* name, const char* value) {
  static_cast<HttpCall*>(call)->headers.emplace(lower_case(name), value ? value : "");
  return MHD_YES;
}

class MicrohttpdListener final : public Listener {
 public:
  MicrohttpdListener() = default;
  MicrohttpdListener(const MicrohttpdListener&) = delete;
  MicrohttpdListener& operator=(const MicrohttpdListener&) = delete;

  ~MicrohttpdListener() override {
    if (daemon_ == nullptr) {
      if (socket_ >= 0) ::close(socket_);
      return;
    }
    std::unique_lock lock(mutex_);
    stopping_ = true;
    completed_.wait_for(lock, kDrainTime, [&] { return exchanges_.empty(); });
    for (const auto& [connection, exchange] : exchanges_) exchange->close();
    lock.unlock();
    // The library refuses to stop while a connection is suspended, and a worker's last act is to resume it.
    workers_->wait();
    MHD_stop_daemon(daemon_);
  }

  int bind(const std::string& host, int port) override {
    socket_ = listen_on(host, port);
    return socket_ < 0 ? -1 : end_of(socket_, ::getsockname).port;
  }

  bool start(int threads, Screen wants_body, Handler handler) override {
    wants_body_ = std::move(wants_body);
    handler_ = std::move(handler);
    workers_ = std::make_unique<Workers>(threads);
    most_connections_ = make_room_for_connections();
    daemon_ = MHD_start_daemon(
        MHD_USE_EPOLL_INTERNAL_THREAD | MHD_ALLOW_SUSPEND_RESUME, 0, nullptr, nullptr, &on_request, this,
        MHD_OPTION_LISTEN_SOCKET, socket_, MHD_OPTION_CONNECTION_LIMIT,
        static_cast<unsigned>(most_connections_), MHD_OPTION_CONNECTION_TIMEOUT, kSilenceSeconds,
        MHD_OPTION_CONNECTION_MEMORY_LIMIT, kConnectionBytes, MHD_OPTION_NOTIFY_CONNECTION, &on_connection,
        this, MHD_OPTION_NOTIFY_COMPLETED, &on_completed, this, MHD_OPTION_END);
    return daemon_ != nullptr;
  }

 private:
  static void on_connection(void* listener, MHD_Connection* connection, void** /*context*/,
                            MHD_ConnectionNotificationCode code) {
    auto& self = *static_cast<MicrohttpdListener*>(listener);
    if (code == MHD_CONNECTION_NOTIFY_CLOSED) {
      --self.connections_;
      return self.idle_.remove(socket_of(connection));
    }
    if (++self.connections_ > self.most_connections_ - kSpareConnections) self.idle_.hang_up_on_oldest();
    self.idle_.touch(socket_of(connection));
  }

  // Comes after the headers, for each piece of the body, at its end, and when the worker has an answer.
  static MHD_Result on_request(void* listener, MHD_Connection* connection, const char* path,
                               const char* method, const char* /*version*/, const char* piece, size_t* size,
                               void** context) {
    auto& self = *static_cast<MicrohttpdListener*>(listener);
    auto* exchange = static_cast<Exchange*>(*context);
    if (exchange == nullptr) {
      *context = self.open(connection, {.method = method, .path = path});
      return MHD_YES;
    }
    if (*size > 0) {
      self.idle_.touch(socket_of(connection));
      return exchange->add_to_body({piece, std::exchange(*size, 0)}) ? MHD_YES : MHD_NO;
    }
    return exchange->mark_received() ? self.hand_to_worker(connection) : exchange->respond();
  }

  static void on_completed(void* listener, MHD_Connection* connection, void** context,
                           MHD_RequestTerminationCode /*code*/) {
    auto& self = *static_cast<MicrohttpdListener*>(listener);
    *context = nullptr;
    self.idle_.touch(socket_of(connection));
    const std::lock_guard lock(self.mutex_);
    if (const auto ended = self.exchanges_.extract(connection)) ended.mapped()->close();
    self.completed_.notify_one();
  }

  Exchange* open(MHD_Connection* connection, HttpCall call) {
    const int socket = socket_of(connection);
    idle_.touch(socket);
    call.client = end_of(socket, ::getpeername).host;
    MHD_get_connection_values(connection, MHD_HEADER_KIND, add_header, &call);
    if (!wants_body_(call)) call.fault = 401;
    const auto exchange = std::make_shared<Exchange>(connection, socket, std::move(call), body_bytes_);
    const std::lock_guard lock(mutex_);
    exchanges_[connection] = exchange;
    return exchange.get();
  }

  MHD_Result hand_to_worker(MHD_Connection* connection) {
    idle_.remove(socket_of(connection));
    const std::lock_guard lock(mutex_);
    if (stopping_) return MHD_NO;
    const std::shared_ptr<Exchange> exchange = exchanges_.at(connection);
    exchange->suspend();
    if (!workers_->add([this, exchange] { exchange->answer(handler_); })) exchange->end();
    return MHD_YES;
  }

  int socket_ = -1;
  MHD_Daemon* daemon_ = nullptr;
  Screen wants_body_;
  Handler handler_;
  std::unique_ptr<Workers> workers_;
  std::atomic<size_t> body_bytes_ = 0;

  // For the library's thread alone.
  int connections_ = 0, most_connections_ = 0;
  IdleSockets idle_;

  std::mutex mutex_;
  std::condition_variable completed_;
  std::map<MHD_Connection*, std::shared_ptr<Exchange>> exchanges_;
  bool stopping_ = false;
};

}  // namespace

Listener* lathe_new_listener() { return new MicrohttpdListener; }

}  // namespace lathe::server
