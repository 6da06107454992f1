#pragma once

#include <httplib.h>
#include <poll.h>

namespace lathe::server {

#ifdef LATHE_HTTPLIB_BEFORE_0_18

// These versions hold a line of any length, and any number of headers. They read lines a byte at a time.
class BoundedStream final : public httplib::Stream {
 public:
  explicit BoundedStream(httplib::Stream& inner) : inner_(inner) {}

  // The headers count as one line. From here on, as between the chunks of a body, each counts on its own.
  void start_body() {
    in_body_ = true;
    line_bytes_ = 0;
  }

  ssize_t read(char* to, size_t size) override {
    constexpr size_t kLongestLine = 64 << 10;
    if (size == 1 && ++line_bytes_ > kLongestLine) return -1;
    const ssize_t count = inner_.read(to, size);
    if (in_body_ && count == 1 && *to == '\n') line_bytes_ = 0;
    return count;
  }

  ssize_t write(const char* from, size_t size) override { return inner_.write(from, size); }
  bool is_readable() const override { return inner_.is_readable(); }
  bool is_writable() const override { return inner_.is_writable(); }
  socket_t socket() const override { return inner_.socket(); }
  void get_remote_ip_and_port(std::string& ip, int& port) const override {
    inner_.get_remote_ip_and_port(ip, port);
  }
  void get_local_ip_and_port(std::string& ip, int& port) const override {
    inner_.get_local_ip_and_port(ip, port);
  }

 private:
  httplib::Stream& inner_;
  size_t line_bytes_ = 0;
  bool in_body_ = false;
};

// Answers one call on each connection.
class BoundedServer final : public httplib::Server {
  bool process_and_close_socket(socket_t socket) override {
    const auto answer = [&](httplib::Stream& plain) {
      BoundedStream stream(plain);
      bool closed = false;
      return process_request(stream, true, closed, [&](httplib::Request&) { stream.start_body(); });
    };
    pollfd watched{socket, POLLIN, 0};
    const bool answered =
        ::poll(&watched, 1, static_cast<int>(1000 * keep_alive_timeout_sec_)) != 0 &&
        httplib::detail::process_client_socket(socket, read_timeout_sec_, 0, write_timeout_sec_, 0, answer);
    ::shutdown(socket, SHUT_RDWR);
    ::close(socket);
    return answered;
  }
};

#else

using BoundedServer = httplib::Server;

#endif

}  // namespace lathe::server
