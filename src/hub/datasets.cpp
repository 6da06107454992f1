#include "hub/datasets.h"

#include <fmt/ranges.h>

#include "core/ascii.h"
#include "core/error.h"
#include "core/progress.h"
#include "formats/repository_files.h"
#include "hub/client.h"
#include "hub/dataset/choice.h"

namespace lathe {
namespace {

constexpr std::string_view kDatasetScheme = "hf://datasets/";
constexpr const char* kCard = "README.md";

struct DatasetUri {
  HubRepository repository;
  std::string revision, path;
  std::string root;  // the URI without its path
};

// The end of the first `count` parts of a path that starts at `at`.
size_t end_of_parts(const std::string& text, size_t at, int count) {
  for (; count > 0 && at < text.size(); --count) at = text.find('/', at + 1);
  return std::min(at, text.size());
}

DatasetUri parse_dataset_uri(std::string uri) {
  while (uri.ends_with('/')) uri.pop_back();
  const size_t start = std::min(kDatasetScheme.size(), uri.size());
  size_t end = end_of_parts(uri, start, 2);
  const size_t at = std::min(uri.find('@', start), end);
  // Other revisions spell a slash as %2F, as in huggingface_hub.
  if (uri.substr(at).starts_with("@refs/pr/") || uri.substr(at).starts_with("@refs/convert/"))
    end = end_of_parts(uri, at, 3);
  DatasetUri parsed{{RepositoryType::dataset, uri.substr(start, at - start)},
                    at < end ? uri.substr(at + 1, end - at - 1) : "main",
                    uri.substr(std::min(end + 1, uri.size())),
                    uri.substr(0, end)};
  for (size_t slash = 0; (slash = lower_case(parsed.revision).find("%2f")) != std::string::npos;)
    parsed.revision.replace(slash, 3, "/");
  if (!uri.starts_with(kDatasetScheme) || !is_repository_name(parsed.repository.name) ||
      !stays_inside(parsed.revision) || !(parsed.path.empty() || stays_inside(parsed.path)))
    fail_input("{}: is not a dataset's name. Write hf://datasets/OWNER/NAME[@REVISION][/PATH].", uri);
  return parsed;
}

// One commit of a dataset. Without a client, only the cache is used.
class DatasetSnapshot {
 public:
  DatasetSnapshot(const DatasetUri& uri, const HubCache& cache, HubClient* client, std::string commit)
      : uri_(uri), cache_(cache), client_(client), commit_(std::move(commit)) {}

  DatasetChoice fetch(DatasetSplit split) {
    if (commit_.empty()) refuse_uncached("this dataset");
    // A file needs no listing, which takes a request for each thousand files.
    const bool may_be_file = Path(uri_.path).has_extension() && !is_glob(uri_.path);
    if (may_be_file && get(uri_.path)) return {{uri_.path}};

    const Listing* listing = cache_.listing(commit_);
    if (!listing && !client_) refuse_uncached(may_be_file ? uri_.path : "its list of files");
    const Listing listed = listing ? Listing() : client_->list_files(commit_);
    if (!listing) listing = &listed;
    DatasetChoice choice =
        listing->contains(uri_.path) ? DatasetChoice{{uri_.path}} : choose(*listing, split);
    for (const std::string& file : choice.files) require(file);
    cache_.remember_listing(commit_, *listing);
    return choice;
  }

 private:
  DatasetChoice choose(const Listing& listing, DatasetSplit split) {
    DatasetContents contents{uri_.root};
    for (const auto& file : listing) contents.files.push_back(file.first);
    if (listing.contains(kCard)) {
      require(kCard);
      try {
        contents.configs =
            read_dataset_card(read_file(cache_.snapshot(commit_) / kCard), uri_.root + "/" + kCard);
      } catch (const InputError&) {
        if (!is_glob(uri_.path)) throw;
      }
    }
    return choose_dataset_files(std::move(contents), uri_.path, split);
  }

  bool get(const std::string& file) {
    const Path path = cache_.snapshot(commit_) / file;
    if (is_present(path)) return !std::filesystem::is_directory(path);
    if (!client_) return link_cached_blob(file);
    std::optional<RemoteFile> remote = client_->look_up(commit_, file);
    if (!remote) return false;
    remote->commit = commit_;
    client_->download(*remote, cache_);
    return true;
  }

  // A file that an earlier commit brought serves a later one in which it is unchanged.
  bool link_cached_blob(const std::string& file) const {
    const Listing* listing = cache_.listing(commit_);
    if (!listing || !listing->contains(file)) return false;
    const std::string& etag = listing->at(file).etag();
    if (!stays_inside(etag) || !is_present(cache_.blob(etag))) return false;
    cache_.link(commit_, file, etag);
    return true;
  }

  void require(const std::string& file) {
    if (get(file)) return;
    if (!client_) refuse_uncached(file);
    fail("{}: the hub lists {} but does not serve it. Check HF_ENDPOINT, or try again later.", uri_.root,
         file);
  }

  [[noreturn]] void refuse_uncached(const std::string& what) const {
    fail_input("{}: the cache in {} lacks {}. Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE to download it.",
               uri_.root, cache_.folder().parent_path().string(), what);
  }

  const DatasetUri& uri_;
  const HubCache& cache_;
  HubClient* client_;
  std::string commit_;
};

struct FetchedDataset {
  std::string commit;
  DatasetChoice choice;
};

// Whether each split that the cache holds for the revision is there for `commit` too.
bool keeps_splits(const DatasetUri& uri, const HubCache& cache, const std::string& commit) {
  DatasetUri whole = uri;
  whole.path.clear();
  for (const DatasetUri& place : {uri, whole}) {
    for (const DatasetSplit split : {DatasetSplit::train, DatasetSplit::validation, DatasetSplit::test}) {
      const auto holds = [&](const std::string& one) {
        try {
          DatasetSnapshot(place, cache, nullptr, one).fetch(split);
          return true;
        } catch (const InputError&) {
          return false;
        }
      };
      if (holds(cache.commit_of(uri.revision)) && !holds(commit)) return false;
    }
  }
  return true;
}

FetchedDataset update_dataset(const DatasetUri& uri, DatasetSplit split, const HubSettings& settings,
                              const HubCache& cache) {
  const auto fetch = [&](HubClient* client, const std::string& commit) {
    return FetchedDataset{commit, DatasetSnapshot(uri, cache, client, commit).fetch(split)};
  };
  std::optional<FetchedDataset> cached;
  try {
    cached = fetch(nullptr, cache.commit_of(uri.revision));
  } catch (const InputError&) {
    if (settings.offline) throw;
  }
  if (cached && (settings.offline || is_commit(uri.revision))) return *cached;

  HubClient client(settings, uri.repository);
  std::string commit = uri.revision;
  try {
    if (!is_commit(commit)) commit = client.commit_of(uri.revision, /*single_try=*/cached.has_value());
    if (cached && cached->commit == commit) return *cached;
    FetchedDataset fetched = fetch(&client, commit);
    // Done last, so that a broken update leaves the earlier snapshot in use.
    if (keeps_splits(uri, cache, commit)) cache.remember_commit(uri.revision, commit);
    return fetched;
  } catch (const Error& error) {
    if (!cached) throw;
    warn(fmt::format("using the cached copy. {}", error.what()));
    return *cached;
  }
}

}  // namespace

bool is_hub_dataset(const std::string& uri) { return uri.starts_with("hf://"); }

std::vector<Path> fetch_dataset(const std::string& uri, DatasetSplit split) {
  const DatasetUri parsed = parse_dataset_uri(uri);
  const HubSettings settings = HubSettings::from_environment();
  const HubCache cache(settings, parsed.repository);
  const auto [commit, choice] = update_dataset(parsed, split, settings, cache);

  const FileNames& files = choice.files;
  if (!choice.description.empty()) {
    note(fmt::format("{}: reading {} at commit {:.7}: {}{}", uri, choice.description, commit, files.front(),
                     files.size() > 1 ? fmt::format(" and {} more", files.size() - 1) : ""));
  }
  for (const std::string& warning : choice.warnings) warn(fmt::format("{}: {}.", uri, warning));
  std::vector<Path> paths;
  paths.reserve(files.size());
  for (const std::string& file : files) paths.push_back(cache.snapshot(commit) / file);
  return paths;
}

}  // namespace lathe
