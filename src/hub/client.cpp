#include "hub/client.h"

#include <mutex>
#include <set>

#include "core/ascii.h"
#include "core/error.h"
#include "core/interruption.h"
#include "core/json.h"
#include "core/progress.h"
#include "formats/repository_files.h"
#include "hub/retry.h"

namespace lathe {
namespace {

constexpr int kMaxRedirects = 10;
constexpr double kHurriedSeconds = 3;
constexpr size_t kLongestAnswer = 256 << 20;
constexpr const char* kRenewToken = "Run `hf auth login`, or set HF_TOKEN to a new one";

std::string percent_encoded(std::string_view text, std::string_view kept) {
  std::string encoded;
  for (const unsigned char c : text) {
    const bool plain = (c < 128 && std::isalnum(c) != 0) || kept.find(c) != kept.npos;
    encoded += plain ? std::string(1, c) : fmt::format("%{:02X}", c);
  }
  return encoded;
}

// Scheme, host and port.
std::string origin_of(std::string_view url) {
  return lower_case(url.substr(0, url.find('/', url.find("://") + 3)));
}

// For messages: an endpoint may carry a password.
std::string host_of(std::string_view url) {
  const std::string origin = origin_of(url);
  return origin.substr(origin.find_last_of("/@") + 1);
}

// A redirect's own ETag and length describe the redirect, not the file.
std::string etag_of(const HttpReply& reply) {
  std::string etag = reply.header("x-linked-etag");
  if (etag.empty() && reply.redirect.empty()) etag = reply.header("etag");
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  return etag;
}

std::optional<int64_t> size_of_file(const HttpReply& reply) {
  const auto linked = reply.number("x-linked-size");
  return linked || !reply.redirect.empty() ? linked : reply.number("content-length");
}

bool describes_file(const HttpReply& reply) {
  return !reply.header("x-repo-commit").empty() && !etag_of(reply).empty();
}

// From a header such as `<https://host/page2>; rel="next"`. Empty on the last page.
std::string next_page(const HttpReply& reply) {
  const std::string links = reply.header("link");
  const size_t relation = std::min(links.find("rel=\"next\""), links.find("rel=next"));
  const size_t start = links.rfind('<', relation), end = links.rfind('>', relation);
  if (relation == links.npos || start >= end || end == links.npos) return "";
  return links.substr(start + 1, end - start - 1);
}

}  // namespace

void warn_of_hub(const std::string& message) {
  static std::mutex mutex;
  static std::set<std::string> said;
  const std::lock_guard lock(mutex);
  if (said.insert(message).second) warn(message);
}

HubClient::HubClient(const HubSettings& settings, HubRepository repository)
    : settings_(settings), repository_(std::move(repository)), http_(settings.ca_file, settings.ca_folder) {}

std::string HubClient::url_of(const std::string& revision, const std::string& file) const {
  return fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, repository_.url_path(),
                     percent_encoded(revision, "-._~"), percent_encoded(file, "-._~/"));
}

std::string HubClient::api_url(const char* route, const std::string& revision) const {
  return fmt::format("{}/api/{}s/{}/{}/{}", settings_.endpoint, repository_.noun(), repository_.name, route,
                     percent_encoded(revision, "-._~"));
}

// Follows redirects. A HEAD request stops at the first one that describes the file. The token is sent to the
// endpoint only.
HttpReply HubClient::follow(HttpRequest request) {
  request.headers.insert(request.headers.end(), {"Accept-Encoding: identity", "User-Agent: lathe"});
  const size_t public_headers = request.headers.size();
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    const std::string origin = origin_of(request.url);
    if (!origin.starts_with("https://") && !origin.starts_with("http://"))
      fail("{}: refusing an address that is not HTTP or HTTPS. Check HF_ENDPOINT.", repository_.name);
    request.headers.resize(public_headers);
    if (!settings_.token.empty() && !token_refused_ && origin == origin_of(settings_.endpoint))
      request.headers.push_back("Authorization: Bearer " + settings_.token);
    HttpReply reply = http_.send(request);
    if (reply.redirect.empty() || (!request.on_body && describes_file(reply))) return reply;
    request.url = reply.redirect;
  }
  fail("{}: {} redirects without end. Check HF_ENDPOINT.", repository_.name, host_of(settings_.endpoint));
}

// The hub answers 401 to a token that has expired, even for a public repository. A valid token that may not
// read the repository gets 403 or 404.
HttpReply HubClient::send(const HttpRequest& request) {
  InterruptionScope::poll();
  HttpReply reply = follow(request);
  if (reply.status != 401 || settings_.token.empty() || token_refused_) return reply;
  token_refused_ = true;
  reply = follow(request);
  if (reply.status != 401) {
    warn_of_hub(
        fmt::format("{} refused your token, which has expired or is invalid; going on without it. {}.",
                    host_of(settings_.endpoint), kRenewToken));
  }
  return reply;
}

HttpReply HubClient::ask(const std::string& url, bool single_try, std::string* body) {
  HttpRequest request{.url = url, .timeout = settings_.metadata_timeout};
  if (single_try) request.timeout = std::min(request.timeout, kHurriedSeconds);
  if (body) {
    request.on_body = [&](const HttpReply&, std::string_view piece) {
      if (body->append(piece).size() > kLongestAnswer) refuse_answer("end to its answer");
    };
  }
  for (int failures = 1;; ++failures) {
    if (body) body->clear();
    HttpReply reply = send(request);
    if (single_try || !wait_to_retry(reply, failures)) return reply;
  }
}

void HubClient::explain(const HttpReply& reply, const std::string& revision, const std::string& file) const {
  const std::string& name = repository_.name;
  const std::string host = host_of(settings_.endpoint);
  const std::string code = reply.header("x-error-code");
  const char* token_advice = settings_.token.empty() ? "set HF_TOKEN to a token that may read it"
                                                     : "check that your token is valid and may read it";
  if (!reply.failure.empty()) {
    fail("{}: cannot get {} from {}: {}. Check the network, proxy and certificates, then run this again.",
         name, file, host, reply.failure);
  }
  if (token_refused_ && (reply.status == 401 || reply.status == 403)) {
    fail_input(
        "{}: {} refused your token (HTTP 401), which has expired or is invalid, and has no public {} of this "
        "name. {}.",
        name, host, repository_.noun(), kRenewToken);
  }
  if (code == "GatedRepo") {
    fail_input("{}: is gated. Accept its terms at https://{}/{}, and {}.", name, host, repository_.url_path(),
               token_advice);
  }
  if (code == "RevisionNotFound")
    fail_input("{}: has no branch, tag or commit \"{}\". Check what follows the @.", name, revision);
  if (code == "RepoNotFound" || reply.status == 401 || reply.status == 403 || reply.status == 404) {
    fail_input("{}: {}{} has no such {} or keeps it private (HTTP {}). Check the spelling, or {}.", name,
               repository_.type == RepositoryType::model ? "no such folder here, and " : "", host,
               repository_.noun(), reply.status, token_advice);
  }
  const bool token_would_help = reply.status == 429 && (settings_.token.empty() || token_refused_);
  fail("{}: {} answered HTTP {} for {}. Try again later{}.", name, host, reply.status, file,
       token_would_help ? ", or set HF_TOKEN for a higher rate limit" : "");
}

void HubClient::refuse_answer(const std::string& expected) const {
  fail("{}: {} gave no {}. Check HF_ENDPOINT and any proxy.", repository_.name, host_of(settings_.endpoint),
       expected);
}

std::optional<RemoteFile> HubClient::look_up(const std::string& revision, const std::string& file,
                                             bool single_try) {
  const HttpReply reply = ask(url_of(revision, file), single_try);
  // Mirrors leave the code out.
  if (reply.status == 404 && is_one_of(reply.header("x-error-code"), {"EntryNotFound", ""})) return {};
  if (!reply.failure.empty() || reply.status >= 400) explain(reply, revision, file);

  RemoteFile remote{file, reply.header("x-repo-commit"), etag_of(reply), size_of_file(reply)};
  if (!is_commit(remote.commit) || !stays_inside(remote.etag) || remote.etag.find('/') != std::string::npos)
    refuse_answer("valid commit and ETag for " + file);
  return remote;
}

std::string HubClient::commit_of(const std::string& revision, bool single_try) {
  // Looking a file up has a far higher rate limit than the API, and nearly every repository has a card.
  if (const auto card = look_up(revision, "README.md", single_try)) return card->commit;
  std::string body;
  const HttpReply reply = ask(api_url("revision", revision), single_try, &body);
  if (!reply.failure.empty() || reply.status >= 400) explain(reply, revision, "its commit");
  const Json info = parse_json_or_null(body);
  if (!info.contains("sha") || !info.at("sha").is_string() || !is_commit(info.at("sha").get<std::string>()))
    refuse_answer("valid commit");
  return info.at("sha");
}

Listing HubClient::list_files(const std::string& commit) {
  Listing listing;
  std::set<std::string> seen;
  for (std::string url = api_url("tree", commit) + "?recursive=true&expand=false"; !url.empty();) {
    std::string body;
    const HttpReply reply = ask(url, /*single_try=*/false, &body);
    if (!reply.failure.empty() || reply.status >= 400) explain(reply, commit, "its list of files");
    if (!seen.insert(url).second || !add_listed_files(parse_json_or_null(body), listing))
      refuse_answer("valid list of files");
    url = next_page(reply);
    // Mirrors pass on the hub's own address, so only the query is taken: it holds the cursor.
    if (const size_t query = url.find('?'); query != url.npos) url.replace(0, query, api_url("tree", commit));
  }
  return listing;
}

}  // namespace lathe
