#include "core/error.h"
#include "core/interruption.h"
#include "core/progress.h"
#include "hub/client.h"
#include "hub/retry.h"

namespace lathe {

// Continues `partial` to the file's end.
void HubClient::receive(const RemoteFile& file, PartialBlob& partial) {
  constexpr int64_t kWorthProgress = 1 << 20;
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
      InterruptionScope::poll();
      if (file.size && partial.size() > total) {
        partial.clear();
        fail("{}: {} is longer than the {} bytes announced. Check any proxy.", repository_.name, file.name,
             total);
      }
      if (progress)
        progress->update(partial.size(), format_bytes(partial.size()) + " of " + format_bytes(total));
    };
    HttpReply reply = send(request);
    if (reply.status / 100 == 2 && reply.failure.empty()) {
      if (partial.size() >= total) return;
      reply.failure = "the download ended early";
    }
    if (reply.status == 416) {
      partial.clear();
      reply.failure = "the download could not be resumed";
    }
    // Only tries in a row that bring no new byte count.
    failures = partial.size() > furthest ? 1 : failures + 1;
    furthest = std::max(furthest, partial.size());
    if (wait_to_retry(reply, failures)) continue;
    // The hub has just described this file, so the name is right. A refusal with no error code comes from
    // the storage host.
    if (reply.failure.empty() && reply.status != 429 && reply.header("x-error-code").empty())
      reply.failure = fmt::format("the download was refused with HTTP {}", reply.status);
    explain(reply, file.commit, file.name);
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
        fail("{}: {} twice arrived with the wrong checksum. Check any proxy or mirror.", repository_.name,
             file.name);
    }
    partial.publish();
  }
  cache.link(file.commit, file.name, file.etag);
}

}  // namespace lathe
