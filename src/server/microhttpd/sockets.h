#pragma once

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <list>
#include <memory>
#include <string>
#include <unordered_map>

namespace lathe::server {

// -1 on failure, with errno set unless the host is unknown.
inline int listen_on(const std::string& host, int port) {
  const addrinfo hints{.ai_flags = AI_PASSIVE | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  int failure = 0;
  if (::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) found = nullptr;
  int socket = -1;
  for (const addrinfo* one = found; one != nullptr && socket < 0; one = one->ai_next) {
    socket = ::socket(one->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    const int on = 1, off = 0;
    ::setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    ::setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);  // connections inherit it
    if (one->ai_family == AF_INET6) ::setsockopt(socket, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
    if (::bind(socket, one->ai_addr, one->ai_addrlen) == 0 && ::listen(socket, SOMAXCONN) == 0) break;
    failure = errno;
    if (socket >= 0) ::close(socket);
    socket = -1;
  }
  if (found != nullptr) ::freeaddrinfo(found);
  errno = failure;
  return socket;
}

struct SocketEnd {
  std::string host = "-";
  int port = -1;
};

// `get` is getsockname or getpeername.
inline SocketEnd end_of(int socket, decltype(&::getpeername) get) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  char host[NI_MAXHOST], port[NI_MAXSERV];
  constexpr int kNumeric = NI_NUMERICHOST | NI_NUMERICSERV;
  if (get(socket, address, &size) != 0 ||
      ::getnameinfo(address, size, host, sizeof host, port, sizeof port, kNumeric) != 0)
    return {};
  return {host, std::stoi(port)};
}

// Raises the limit on open files, which is often 1,024 for the sake of select(), and returns how many
// connections fit under it.
inline int make_room_for_connections() {
  // An idle connection can keep 72 KiB.
  constexpr rlim_t kMostConnections = 8192, kOtherFiles = 64;
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = std::max(limit.rlim_cur, std::min(limit.rlim_max, kMostConnections + kOtherFiles));
  ::setrlimit(RLIMIT_NOFILE, &limit);
  ::getrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<int>(
      std::min(kMostConnections, limit.rlim_cur - std::min(kOtherFiles, limit.rlim_cur / 2)));
}

// Connections that are not being answered, the longest silent first. One thread uses it.
class IdleSockets {
 public:
  void touch(int socket) {
    remove(socket);
    places_[socket] = order_.insert(order_.end(), socket);
  }

  void remove(int socket) {
    if (const auto place = places_.extract(socket)) order_.erase(place.mapped());
  }

  void hang_up_on_oldest() {
    if (order_.empty()) return;
    ::shutdown(order_.front(), SHUT_RDWR);
    remove(order_.front());
  }

 private:
  std::list<int> order_;
  std::unordered_map<int, std::list<int>::iterator> places_;
};

}  // namespace lathe::server
