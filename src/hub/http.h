#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lathe {

struct HttpReply {
  int status = 0;
  std::map<std::string, std::string> headers;  // by lower-case name
  std::string redirect;                        // the absolute address that a redirect names
  std::string failure;                         // why the exchange broke off; empty if it ran to its end

  // Empty if absent.
  std::string header(const std::string& name) const;
  std::optional<int64_t> number(const std::string& name) const;
};

struct HttpRequest {
  std::string url;
  std::vector<std::string> headers;
  double timeout = 10;  // seconds: for all of a HEAD, or of silence in a GET
  // Makes the request a GET, and receives each piece of a successful reply's body.
  std::function<void(const HttpReply& reply, std::string_view piece)> on_body;
};

// Keeps connections open between requests. Redirects are left to the caller, who knows what each host may
// see.
class HttpClient {
 public:
  // Empty certificate paths mean the system's own.
  HttpClient(std::string ca_file, std::string ca_folder)
      : ca_file_(std::move(ca_file)), ca_folder_(std::move(ca_folder)) {}

  HttpReply send(const HttpRequest& request);

 private:
  std::string ca_file_;
  std::string ca_folder_;
  std::shared_ptr<void> handle_;
};

}  // namespace lathe
