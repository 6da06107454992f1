#include "server/access.h"

#include <algorithm>
#include <utility>

#include "core/ascii.h"
#include "server/api_error.h"

namespace lathe::server {
namespace {

constexpr std::string_view kAfterScheme = "://";

// Takes as long wherever they differ, so that timing tells nothing of the key.
bool is_same_secret(std::string_view given, std::string_view key) {
  size_t difference = given.size() ^ key.size();
  for (size_t i = 0; i < given.size(); ++i) difference |= given[i] != key[i % key.size()];
  return difference == 0;
}

// As a browser spells it.
std::string origin_of_flag(const std::string& flag) {
  if (is_one_of(flag, {"*", "null"})) return flag;
  std::string origin = lower_case(flag);
  if (origin.ends_with('/')) origin.pop_back();
  const size_t at = origin.find(kAfterScheme), host = at + kAfterScheme.size();
  if (at == std::string::npos || at == 0 || host == origin.size() ||
      origin.find_first_of("/*, ", host) != std::string::npos)
    fail_input("--cors {}: expected one origin with no path, such as http://localhost:3000, or '*'.", flag);
  if ((origin.starts_with("http:") && origin.ends_with(":80")) ||
      (origin.starts_with("https:") && origin.ends_with(":443")))
    origin.resize(origin.rfind(':'));
  return origin;
}

// A page that a proxy serves beside the API. A hostile page can look the same, by pointing its own name at
// this machine (DNS rebinding), but not over HTTPS, and not under a name of loopback.
bool is_same_origin(const HttpCall& call) {
  const std::string origin = lower_case(call.header("origin")), host = lower_case(call.header("host"));
  const std::string name = host.ends_with(']') ? host : host.substr(0, host.rfind(':'));
  return origin == "https://" + host ||
         (origin == "http://" + host && is_one_of(name, {"localhost", "127.0.0.1", "[::1]"}));
}

ApiError foreign_origin(const HttpCall& call) {
  return {
      403,
      fmt::format("pages on {0:.200} may not use this server. To allow them, start it with --cors {0:.200}.",
                  call.header("origin")),
      "origin_not_allowed"};
}

}  // namespace

bool is_preflight(const HttpCall& call) {
  return call.method == "OPTIONS" && call.headers.contains("origin") &&
         call.headers.contains("access-control-request-method");
}

Access::Access(std::string key, const std::vector<std::string>& origins) : key_(std::move(key)) {
  for (const std::string& flag : origins) origins_.push_back(origin_of_flag(flag));
}

bool Access::allows(const std::string& origin) const {
  return std::any_of(origins_.begin(), origins_.end(),
                     [&](const std::string& one) { return one == "*" || one == lower_case(origin); });
}

bool Access::is_foreign(const HttpCall& call) const {
  return call.headers.contains("origin") && !allows(call.header("origin")) && !is_same_origin(call);
}

bool Access::has_key(const HttpCall& call) const {
  constexpr std::string_view kScheme = "bearer ";
  const std::string header = call.header("authorization");
  return lower_case(header.substr(0, kScheme.size())) == kScheme &&
         is_same_secret(header.substr(kScheme.size()), key_);
}

// A browser sends a plain POST without asking, and only keeps the answer from the page.
void Access::check_origin(const HttpCall& call) const {
  if (key_.empty() && is_foreign(call)) throw foreign_origin(call);
}

void Access::check_key(const HttpCall& call) const {
  if (key_.empty() || has_key(call)) return;
  throw ApiError(401, "the API key is missing or wrong. Send it as \"Authorization: Bearer KEY\".",
                 "invalid_api_key");
}

HttpAnswer Access::preflight(const HttpCall& call) const {
  if (!allows(call.header("origin"))) throw foreign_origin(call);
  HttpAnswer answer{.status = 204,
                    .type = "",
                    .headers = {{"Access-Control-Allow-Methods", "GET, POST"},
                                {"Access-Control-Allow-Private-Network", "true"},
                                {"Access-Control-Max-Age", "600"}}};
  if (const std::string wanted = call.header("access-control-request-headers"); !wanted.empty())
    answer.headers.emplace_back("Access-Control-Allow-Headers", wanted);
  return answer;
}

void Access::add_cors_headers(const HttpCall& call, HttpAnswer& answer) const {
  if (!origins_.empty()) answer.headers.emplace_back("Vary", "Origin");
  const std::string origin = call.header("origin");
  if (origin.empty() || !allows(origin)) return;
  answer.headers.emplace_back("Access-Control-Allow-Origin", origin);
  answer.headers.emplace_back("Access-Control-Expose-Headers", "Retry-After");
}

}  // namespace lathe::server
