#pragma once

#include <string>
#include <vector>

#include "server/http.h"

namespace lathe::server {

// Who may call: the API key, and the web pages that browsers let read the answers (CORS).
class Access {
 public:
  // An empty `key` asks for none. Throws InputError for an origin that is neither * nor SCHEME://HOST[:PORT].
  Access(std::string key, const std::vector<std::string>& origins);

  // Whether the call passes both checks below.
  bool admits(const HttpCall& call) const { return key_.empty() ? !is_foreign(call) : has_key(call); }

  // These throw ApiError.
  void check_origin(const HttpCall& call) const;
  void check_key(const HttpCall& call) const;
  HttpAnswer preflight(const HttpCall& call) const;

  void add_cors_headers(const HttpCall& call, HttpAnswer& answer) const;

 private:
  bool allows(const std::string& origin) const;
  bool is_foreign(const HttpCall& call) const;
  bool has_key(const HttpCall& call) const;

  std::string key_;
  std::vector<std::string> origins_;
};

// Whether a browser is asking if a page may make a call.
bool is_preflight(const HttpCall& call);

}  // namespace lathe::server
