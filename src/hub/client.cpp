#include "hub/client.h"

#include <thread>

#include "core/ascii.h"
#include "core/error.h"
#include "core/progress.h"
#include "formats/repository_files.h"

namespace lathe {
namespace {

constexpr int kLookUpTries = 3;
constexpr int kDownloadTries = 5;  // in a row that bring no new byte
constexpr int kMaxRedirects = 10;
constexpr double kHurriedSeconds = 3;
constexpr int64_t kWorthProgress = 1 << 20;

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

bool may_pass(const HttpReply& reply) {
  return !reply.failure.empty() || reply.status == 408 || reply.status == 429 || reply.status >= 500;
}

void pause_after(const HttpReply& reply, int failures) {
  constexpr int64_t kLongestSeconds = 60;
  const auto asked = std::chrono::seconds(std::min(reply.number("retry-after").value_or(0), kLongestSeconds));
  const std::chrono::milliseconds backoff(50 << (2 * failures - 2));  // 0.05, 0.2, 0.8, 3.2 s
  if (asked.count() > 0) note(fmt::format("the hub asks for a pause of {} s", asked.count()));
  std::this_thread::sleep_for(std::max<std::chrono::milliseconds>(asked, backoff));
}

}  // namespace

HubClient::HubClient(const HubSettings& settings, std::string repository)
    : settings_(settings), repository_(std::move(repository)), http_(settings.ca_file, settings.ca_folder) {}

std::string HubClient::url_of(const std::string& revision, const std::string& file) const {
  return fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, repository_,
                     percent_encoded(revision, "-._~"), percent_encoded(file, "-._~/"));
}

// Follows redirects. A HEAD request stops at the first one that describes the file. The token is sent to the
// endpoint only.
HttpReply HubClient::send(HttpRequest request) {
  request.headers.insert(request.headers.end(), {"Accept-Encoding: identity", "User-Agent: lathe"});
  const size_t public_headers = request.headers.size();
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    const std::string origin = origin_of(request.url);
    if (!origin.starts_with("https://") && !origin.starts_with("http://"))
      fail("{}: refusing an address that is not HTTP or HTTPS. Check HF_ENDPOINT.", repository_);
    request.headers.resize(public_headers);
    if (!settings_.token.empty() && origin == origin_of(settings_.endpoint))
      request.headers.push_back("Authorization: Bearer " + settings_.token);
    HttpReply reply = http_.send(request);
    if (reply.redirect.empty() || (!request.on_body && describes_file(reply))) return reply;
    request.url = reply.redirect;
  }
  fail("{}: {} redirects without end. Check HF_ENDPOINT.", repository_, host_of(settings_.endpoint));
}

void HubClient::explain(const HttpReply& reply, const std::string& revision, const std::string& file) const {
  const std::string host = host_of(settings_.endpoint);
  const std::string code = reply.header("x-error-code");
  const char* token_advice = settings_.token.empty() ? "set HF_TOKEN to a token that may read it"
                                                     : "check that your token is valid and may read it";
  if (!reply.failure.empty()) {
    fail("{}: cannot get {} from {}: {}. Check the network, proxy and certificates, then run this again.",
         repository_, file, host, reply.failure);
  }
  if (code == "GatedRepo") {
    fail_input("{}: is gated. Accept its terms at https://{}/{}, and {}.", repository_, host, repository_,
               token_advice);
  }
  if (code == "RevisionNotFound")
    fail_input("{}: has no branch, tag or commit \"{}\". Check what follows the @.", repository_, revision);
  if (code == "RepoNotFound" || reply.status == 401 || reply.status == 403) {
    fail_input(
        "{}: no such folder here, and {} has no such model or keeps it private (HTTP {}). Check the "
        "spelling, or {}.",
        repository_, host, reply.status, token_advice);
  }
  fail("{}: {} answered HTTP {} for {}. Try again later.", repository_, host, reply.status, file);
}

std::optional<RemoteFile> HubClient::look_up(const std::string& revision, const std::string& file,
                                             bool single_try) {
  const double timeout =
      single_try ? std::min(settings_.metadata_timeout, kHurriedSeconds) : settings_.metadata_timeout;
  const HttpRequest request{.url = url_of(revision, file), .timeout = timeout};
  HttpReply reply = send(request);
  for (int failures = 1; may_pass(reply) && !single_try && failures < kLookUpTries; ++failures) {
    pause_after(reply, failures);
    reply = send(request);
  }
  // Mirrors leave the code out.
  if (reply.status == 404 && is_one_of(reply.header("x-error-code"), {"EntryNotFound", ""})) return {};
  if (!reply.failure.empty() || reply.status >= 400) explain(reply, revision, file);

  RemoteFile remote{file, reply.header("x-repo-commit"), etag_of(reply), size_of_file(reply)};
  if (!is_commit(remote.commit) || !stays_inside(remote.etag) || remote.etag.find('/') != std::string::npos) {
    fail("{}: {} gave no valid commit and ETag for {}. Check HF_ENDPOINT and any proxy.", repository_,
         host_of(settings_.endpoint), file);
  }
  return remote;
}

// Continues `partial` to the file's end.
void HubClient::receive(const RemoteFile& file, PartialBlob& partial) {
  const int64_t total = file.size.value_or(0);
  std::optional<Progress> progress;
  if (settings_.progress && total >= kWorthProgress) progress.emplace(file.name, total, partial.size());
  int64_t furthest = partial.size();
  for (int failures = 0; file.size != partial.size();) {
    HttpRequest request{.url = url_of(file.commit, file.name), .timeout = settings_.download_timeout};
    if (partial.size() > 0) request.headers.push_back(fmt::format("Range: bytes={}-", partial.size()));
    bool started = false;
    request.on_body = [&](const HttpReply& reply, std::string_view piece) {
      if (!std::exchange(started, true) && reply.status != 206) partial.clear();
      partial.append(piece);
      if (file.size && partial.size() > total) {
        partial.clear();
        fail("{}: {} is longer than the {} bytes announced. Check any proxy.", repository_, file.name, total);
      }
      if (progress)
        progress->update(partial.size(), format_bytes(partial.size()) + " of " + format_bytes(total));
    };
    HttpReply reply = send(request);
    if (reply.status / 100 == 2 && reply.failure.empty()) {
      if (partial.size() >= total) return;
      reply.failure = "the download ended early";
    }
    const bool range_refused = reply.status == 416;
    if (range_refused) partial.clear();
    failures = partial.size() > furthest ? 1 : failures + 1;
    furthest = std::max(furthest, partial.size());
    if (!(may_pass(reply) || range_refused) || failures == kDownloadTries) {
      // The hub has just described this file, so the name is right. A refusal with no error code comes from
      // the storage host.
      if (reply.failure.empty() && reply.header("x-error-code").empty())
        reply.failure = fmt::format("the download was refused with HTTP {}", reply.status);
      explain(reply, file.commit, file.name);
    }
    pause_after(reply, failures);
  }
}

void HubClient::download(const RemoteFile& file, const HubCache& cache) {
  const BlobLock lock(cache.lock(file.etag), file.name);
  std::error_code absent;
  const auto cached_size = static_cast<int64_t>(std::filesystem::file_size(cache.blob(file.etag), absent));
  if (absent || (file.size && file.size != cached_size)) {
    PartialBlob partial(cache.blob(file.etag));
    if (file.size && partial.size() > *file.size) partial.clear();
    // An earlier run's partial download may be damaged, so a checksum mismatch restarts the download once.
    for (bool fresh_start = false;; fresh_start = true) {
      receive(file, partial);
      if (partial.matches_name()) break;
      partial.clear();
      if (fresh_start)
        fail("{}: {} twice arrived with the wrong checksum. Check any proxy or mirror.", repository_,
             file.name);
    }
    partial.publish();
  }
  cache.link(file.commit, file.name, file.etag);
}

}  // namespace lathe
