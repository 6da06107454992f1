#pragma once

#include <arpa/inet.h>
#include <fmt/format.h>
#include <sys/socket.h>
#include <unistd.h>

#include <functional>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "core/ascii.h"
#include "lathe/error.h"

namespace lathe {

struct MockRequest {
  std::string method;
  std::string path;
  std::map<std::string, std::string> headers;  // by lower-case name
};

struct MockReply {
  int status = 200;
  std::map<std::string, std::string> headers;
  std::string body;
  size_t cut_after = std::string::npos;  // bytes of the body sent before the connection closes
  bool silent = false;                   // says nothing until the client gives up
};

// An HTTP server on a free loopback port. It takes one request for each connection.
class MockServer {
 public:
  using Handler = std::function<MockReply(const MockRequest&)>;

  explicit MockServer(Handler handler) : handler_(std::move(handler)) {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    socklen_t size = sizeof address;
    if (::bind(listener_, generic, size) != 0 || ::listen(listener_, 8) != 0) throw Error("cannot listen");
    ::getsockname(listener_, generic, &size);
    url_ = fmt::format("http://127.0.0.1:{}", ntohs(address.sin_port));
    thread_ = std::thread([this] {
      for (int peer = 0; (peer = ::accept(listener_, nullptr, nullptr)) >= 0; ::close(peer)) serve(peer);
    });
  }
  MockServer(const MockServer&) = delete;
  MockServer& operator=(const MockServer&) = delete;
  ~MockServer() {
    ::shutdown(listener_, SHUT_RDWR);
    thread_.join();
    ::close(listener_);
  }

  const std::string& url() const { return url_; }

  // Those since the last call.
  std::vector<MockRequest> take_requests() {
    const std::lock_guard lock(mutex_);
    return std::exchange(requests_, {});
  }

 private:
  static MockRequest receive(int peer) {
    std::string text;
    for (char c = 0; !text.ends_with("\r\n\r\n") && ::recv(peer, &c, 1, 0) == 1;) text += c;
    std::istringstream lines(text);
    MockRequest request;
    lines >> request.method >> request.path;
    for (std::string line; std::getline(lines, line);) {
      if (const size_t colon = line.find(':'); colon != line.npos)
        request.headers[lower_case(line.substr(0, colon))] = trimmed(line.substr(colon + 1));
    }
    return request;
  }

  void serve(int peer) {
    const MockRequest request = receive(peer);
    {
      const std::lock_guard lock(mutex_);
      requests_.push_back(request);
    }
    const MockReply reply = handler_(request);
    if (char ignored = 0; reply.silent && ::recv(peer, &ignored, 1, 0) <= 0) return;
    std::string text = fmt::format("HTTP/1.1 {} Mock\r\nConnection: close\r\nContent-Length: {}\r\n",
                                   reply.status, reply.body.size());
    for (const auto& [name, value] : reply.headers) text += fmt::format("{}: {}\r\n", name, value);
    text += "\r\n" + (request.method == "HEAD" ? "" : reply.body.substr(0, reply.cut_after));
    ::send(peer, text.data(), text.size(), MSG_NOSIGNAL);
  }

  Handler handler_;
  int listener_ = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  std::string url_;
  std::mutex mutex_;
  std::vector<MockRequest> requests_;
  std::thread thread_;
};

}  // namespace lathe
