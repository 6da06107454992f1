#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

// As much of HTTP as the server needs. A call gets a thread of its own once all of it has arrived.
namespace lathe::server {

// Room for a few hundred thousand ids, or a million tokens of text.
constexpr size_t kLargestBody = 4 << 20;

struct HttpCall {
  std::string method, path, body;
  std::string client;                          // its address
  std::map<std::string, std::string> headers;  // by name, in lower case
  // A status, if the body could not be read: 413 if it is over kLargestBody, 415 for an unknown encoding, 400
  // for a broken one, and 429 if other bodies fill the room for them.
  int fault = 0;
  std::function<bool()> is_gone;  // whether the client has hung up

  // Empty if there is none.
  std::string header(const std::string& name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? "" : found->second;
  }
};

struct HttpAnswer {
  int status = 200;
  std::string body;
  std::string type = "application/json";
  std::vector<std::pair<std::string, std::string>> headers;
  // If set, the body goes on with each piece that this waits for. It is destroyed when the client hangs up.
  std::function<std::optional<std::string>()> more;
};

// Destroying it gives running calls a second, and then hangs up on them.
class Listener {
 public:
  using Handler = std::function<HttpAnswer(const HttpCall&)>;  // it must not throw
  // Sees a call when its headers have come. If it says no, the body is thrown away, and the fault is 401.
  using Screen = std::function<bool(const HttpCall&)>;

  virtual ~Listener() = default;

  // Port 0 takes a free one. Returns the port, or -1 with errno set unless the host is unknown.
  virtual int bind(const std::string& host, int port) = 0;
  // Answers in the background from now on. Calls beyond `threads` are queued. Returns false on failure.
  virtual bool start(int threads, Screen wants_body, Handler handler) = 0;
};

std::unique_ptr<Listener> make_listener();

// The module's one export.
extern "C" [[gnu::visibility("default")]] Listener* lathe_new_listener();

}  // namespace lathe::server
