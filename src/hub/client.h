#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "hub/cache.h"
#include "hub/http.h"
#include "hub/listing.h"
#include "hub/repository.h"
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
// `single_try` makes one short try, for a caller who has a cached copy.
class HubClient {
 public:
  HubClient(const HubSettings& settings, HubRepository repository);

  // Empty if the hub has no such file.
  std::optional<RemoteFile> look_up(const std::string& revision, const std::string& file,
                                    bool single_try = false);
  std::string commit_of(const std::string& revision, bool single_try);
  Listing list_files(const std::string& commit);

  // Puts the file in its snapshot, downloading what the cache lacks of it.
  void download(const RemoteFile& file, const HubCache& cache);

 private:
  std::string url_of(const std::string& revision, const std::string& file) const;
  std::string api_url(const char* route, const std::string& revision) const;
  HttpReply follow(HttpRequest request);
  HttpReply send(const HttpRequest& request);
  // Sends a request for metadata until it is answered. With `body`, it is a GET.
  HttpReply ask(const std::string& url, bool single_try, std::string* body = nullptr);
  void receive(const RemoteFile& file, PartialBlob& partial);
  [[noreturn]] void explain(const HttpReply& reply, const std::string& revision,
                            const std::string& file) const;
  [[noreturn]] void refuse_answer(const std::string& expected) const;

  HubSettings settings_;
  HubRepository repository_;
  HttpClient http_;
  bool token_refused_ = false;
};

// The client is made anew for each stage of loading a model, so a warning would otherwise be repeated.
void warn_of_hub(const std::string& message);

}  // namespace lathe
