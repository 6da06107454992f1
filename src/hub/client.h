#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "hub/cache.h"
#include "hub/http.h"
#include "hub/settings.h"

namespace lathe {

// What the hub says of a file. `commit` and `etag` are safe to use as file names.
struct RemoteFile {
  std::string name;
  std::string commit;
  std::string etag;
  std::optional<int64_t> size;
};

// Talks to the hub about one repository. A refusal is an InputError; a hub out of reach is an Error.
class HubClient {
 public:
  HubClient(const HubSettings& settings, std::string repository);

  // Empty if the hub has no such file. `single_try` makes one short try, for a caller who has a cached copy.
  std::optional<RemoteFile> look_up(const std::string& revision, const std::string& file,
                                    bool single_try = false);

  // Puts the file in its snapshot, downloading what the cache lacks of it.
  void download(const RemoteFile& file, const HubCache& cache);

 private:
  std::string url_of(const std::string& revision, const std::string& file) const;
  HttpReply send(HttpRequest request);
  void receive(const RemoteFile& file, PartialBlob& partial);
  [[noreturn]] void explain(const HttpReply& reply, const std::string& revision,
                            const std::string& file) const;

  HubSettings settings_;
  std::string repository_;
  HttpClient http_;
};

}  // namespace lathe
