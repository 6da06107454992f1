#include <httplib.h>
#include <poll.h>

#include <future>

#include "server/http.h"
#include "server/httplib/bounded_server.h"

namespace lathe::server {
namespace {

using Handling = httplib::Server::HandlerResponse;

// A body that is refused is still read this far, because many clients listen only once they have sent it all.
constexpr size_t kLargestDrained = 64 * kLargestBody;
constexpr time_t kSilenceSeconds = 30;
constexpr std::chrono::seconds kDrainTime{1};
constexpr int kMaxDescriptors = 1 << 16;

// The address and port at one end of a socket, as httplib spells them.
std::pair<std::string, std::string> end_of(int socket, decltype(&::getpeername) get) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  char host[NI_MAXHOST], port[NI_MAXSERV];
  if (get(socket, address, &size) != 0 || (storage.ss_family != AF_INET && storage.ss_family != AF_INET6) ||
      ::getnameinfo(address, size, host, sizeof host, port, sizeof port, NI_NUMERICHOST | NI_NUMERICSERV) !=
          0)
    return {};
  return {host, port};
}

// httplib notices a hang-up only when it writes, and shows handlers no socket, so this finds it by its ends.
class HangUpWatch {
 public:
  explicit HangUpWatch(const httplib::Request& request)
      : remote_(request.remote_addr, std::to_string(request.remote_port)),
        local_(request.local_addr, std::to_string(request.local_port)) {}

  bool operator()() {
    for (int socket = 0; socket_ < 0 && socket < kMaxDescriptors; ++socket) {
      if (end_of(socket, ::getpeername) == remote_ && end_of(socket, ::getsockname) == local_)
        socket_ = socket;
    }
    // A socket that has been reset has no peer any more.
    pollfd watched{socket_, POLLRDHUP, 0};
    return socket_ < 0 || ::poll(&watched, 1, 0) > 0;
  }

 private:
  std::pair<std::string, std::string> remote_, local_;
  int socket_ = -1;
};

HttpCall call_of(const httplib::Request& request, int fault = 0) {
  return {.method = request.method,
          .path = request.path,
          .authorization = request.get_header_value("Authorization"),
          .fault = fault,
          .is_gone = HangUpWatch(request)};
}

void put(HttpAnswer answer, httplib::Response& response) {
  response.status = answer.status;
  for (const auto& [name, value] : answer.headers) response.set_header(name, value);
  if (!answer.more) return response.set_content(answer.body, answer.type);
  const auto stream = std::make_shared<HttpAnswer>(std::move(answer));
  response.set_chunked_content_provider(stream->type, [stream](size_t, httplib::DataSink& sink) {
    for (std::optional<std::string> piece = stream->body; piece; piece = stream->more()) {
      // An empty write would end the body.
      if (!piece->empty() && !sink.write(piece->data(), piece->size())) return false;
    }
    sink.done();
    return true;
  });
}

// httplib's pool keeps its threads, and each goes on filling its stack and its own store of freed memory.
class ThreadPerCall final : public httplib::TaskQueue {
  // void or bool, by httplib's version.
  using Accepted = decltype(std::declval<httplib::TaskQueue&>().enqueue(std::function<void()>()));

 public:
  explicit ThreadPerCall(int most) : most_(most) {}

  // While this waits, new connections stay in the system's backlog.
  Accepted enqueue(std::function<void()> call) override {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return live_ < most_; });
    try {
      std::thread([this, call] {
        call();
        const std::lock_guard ending(mutex_);
        --live_;
        changed_.notify_all();
      }).detach();
      ++live_;
    } catch (const std::system_error&) {
      lock.unlock();
      call();  // the system has no more threads to give
    }
    return static_cast<Accepted>(true);
  }

  void shutdown() override {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return live_ == 0; });
  }

 private:
  const int most_;
  int live_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
};

class HttplibListener final : public Listener {
 public:
  HttplibListener() {
    // The default, SO_REUSEPORT, would let two servers share a port in silence.
    server_.set_socket_options([this](int socket) {
      const int on = 1;
      ::setsockopt(socket_ = socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    });
    server_.set_tcp_nodelay(true);
    // An idle connection would hold a thread, and a body left unread would be taken for the next call.
    server_.set_keep_alive_max_count(1);
    server_.set_read_timeout(kSilenceSeconds);
    server_.set_write_timeout(kSilenceSeconds);
  }
  HttplibListener(const HttplibListener&) = delete;
  HttplibListener& operator=(const HttplibListener&) = delete;

  ~HttplibListener() override {
    server_.stop();
    if (!listening_.valid() || listening_.wait_for(kDrainTime) == std::future_status::ready) return;
    // Clients that are slow to send or to read would keep their threads.
    for (int socket = 0; socket < kMaxDescriptors; ++socket) {
      if (end_of(socket, ::getsockname).second == port_) ::shutdown(socket, SHUT_RDWR);
    }
    listening_.wait();
  }

  int bind(const std::string& host, int port) override {
    errno = 0;
    port = port == 0 ? server_.bind_to_any_port(host) : server_.bind_to_port(host, port) ? port : -1;
    if (socket_ < 0) errno = 0;
    port_ = std::to_string(port);
    // With httplib's backlog of 5, a burst of clients would wait a second to try again.
    return port < 0 || ::listen(socket_, SOMAXCONN) != 0 ? -1 : port;
  }

  void start(int threads, Handler handler) override {
    handler_ = std::move(handler);
    server_.new_task_queue = [threads] { return new ThreadPerCall(threads); };
    server_.set_pre_routing_handler([this](const httplib::Request& request, httplib::Response& response) {
      // Else httplib would cut answers to a range, and spend longer on Brotli than the model on sampling.
      auto& mutable_request = const_cast<httplib::Request&>(request);
      mutable_request.ranges.clear();
      mutable_request.headers.erase("Accept-Encoding");
      if (request.method == "POST" &&
          (request.has_header("Content-Length") || request.has_header("Transfer-Encoding")))
        return Handling::Unhandled;
      put(handler_(call_of(request)), response);
      return Handling::Handled;
    });
    server_.Post("[^]*", [this](const httplib::Request& request, httplib::Response& response,
                                const httplib::ContentReader& read) {
      put(handler_(with_body(request, read)), response);
    });
    server_.set_error_handler(httplib::Server::HandlerWithResponse(
        [this](const httplib::Request& request, httplib::Response& response) {
          if (!response.body.empty()) return Handling::Unhandled;
          put(handler_(call_of(request, response.status)), response);
          return Handling::Handled;
        }));
    listening_ = std::async(std::launch::async, [this] { server_.listen_after_bind(); });
    // Until then, stop() would do nothing.
    while (!server_.is_running()) std::this_thread::yield();
  }

 private:
  // Counts the bytes itself, since httplib's own limit misses chunked and compressed bodies.
  static HttpCall with_body(const httplib::Request& request, const httplib::ContentReader& read) {
    HttpCall call = call_of(request);
    size_t size = 0;
    const auto take = [&](const char* data, size_t count) {
      if ((size += count) <= kLargestBody) call.body.append(data, count);
      return size <= kLargestDrained;
    };
    const bool whole =
        request.is_multipart_form_data() ? read([](const auto&) { return true; }, take) : read(take);
    call.fault = size > kLargestBody ? 413 : whole ? 0 : 400;
    return call;
  }

  BoundedServer server_;
  int socket_ = -1;
  std::string port_;
  Handler handler_;
  std::future<void> listening_;
};

}  // namespace

Listener* lathe_new_listener() { return new HttplibListener; }

}  // namespace lathe::server
