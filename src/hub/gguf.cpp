#include "hub/gguf.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>

#include "core/ascii.h"
#include "core/error.h"
#include "core/progress.h"
#include "formats/gguf_reader.h"
#include "formats/repository_files.h"
#include "hub/client.h"

namespace lathe {
namespace {

struct GgufName {
  std::string repository, type, revision;

  explicit GgufName(const std::string& name) {
    const size_t at = name.find('@'), colon = std::min(name.find(':'), at);
    repository = name.substr(0, colon);
    type = colon < at ? name.substr(colon + 1, at - colon - 1) : "";
    revision = at == name.npos ? "main" : name.substr(at + 1);
  }
};

// Q4_K is not a word of "Q4_K_M", nor F16 of "BF16".
bool has_type(const std::string& file, const std::string& type) {
  const std::string name = lower_case(Path(file).filename().string());
  for (size_t at = name.find(type); at != name.npos; at = name.find(type, at + 1)) {
    const char next = name[at + type.size()];
    if ((at == 0 || !std::isalnum(static_cast<unsigned char>(name[at - 1]))) && (next == '.' || next == '-'))
      return true;
  }
  return false;
}

// The first part of the one model that `name` means among `files`.
std::string choose_gguf(const GgufName& name, const std::vector<std::string>& files, const char* where) {
  std::vector<std::string> models, matches;
  for (const std::string& file : files) {
    if (!file.ends_with(".gguf") || gguf_part_names(file).front() != file) continue;
    if (file == name.type) return file;
    // These hold a vision tower, an importance matrix and the layers of multi-token prediction.
    const std::string stem = lower_case(Path(file).stem().string());
    if (stem.find("mmproj") != stem.npos || stem.starts_with("imatrix") || stem.starts_with("mtp-")) continue;
    models.push_back(file);
    if (Path(file).filename() == name.type || has_type(file, lower_case(name.type))) matches.push_back(file);
  }
  if (matches.size() == 1) return matches.front();
  if (!matches.empty()) {
    fail_input("{}: several files are {}: {}. Write one's name after the colon.", name.repository, name.type,
               fmt::join(matches, ", "));
  }
  if (models.empty()) fail_input("{}: has no GGUF file {}. Check the name.", name.repository, where);
  fail_input("{}: has no {} file {}. It has {}.", name.repository, name.type, where, fmt::join(models, ", "));
}

// Empty unless all its parts are there. Other tools may have filled the cache without keeping a listing.
std::optional<std::string> cached_gguf(const GgufName& name, const HubCache& cache,
                                       const std::string& commit) {
  if (commit.empty()) return {};
  const Path snapshot = cache.snapshot(commit);
  std::vector<std::string> files;
  if (const Listing* listing = cache.listing(commit)) {
    for (const auto& entry : *listing) files.push_back(entry.first);
  } else {
    std::error_code ignored;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(snapshot, ignored))
      files.push_back(entry.path().lexically_relative(snapshot).string());
  }
  try {
    const std::string first = choose_gguf(name, files, "");
    const auto is_cached = [&](const std::string& part) { return is_present(snapshot / part); };
    return std::ranges::all_of(gguf_part_names(first), is_cached) ? std::optional(first) : std::nullopt;
  } catch (const InputError&) {
    return {};
  }
}

std::string download_gguf(const GgufName& name, const HubCache& cache, HubClient& client,
                          const std::string& commit) {
  const Listing* known = cache.listing(commit);
  const Listing listing = known ? *known : client.list_files(commit);
  std::vector<std::string> files;
  for (const auto& entry : listing) files.push_back(entry.first);
  std::string first = choose_gguf(name, files, "on the hub");
  const std::vector<std::string> parts = gguf_part_names(first);
  for (const std::string& part : parts) {
    if (!listing.contains(part))
      fail_input("{}: lacks {} on the hub. Choose another type or @revision.", name.repository, part);
  }
  for (const std::string& part : parts) {
    if (is_present(cache.snapshot(commit) / part)) continue;
    std::optional<RemoteFile> remote = client.look_up(commit, part);
    if (!remote)
      fail("{}: the hub lists {} but does not serve it. Check HF_ENDPOINT, or try again later.",
           name.repository, part);
    remote->commit = commit;
    client.download(*remote, cache);
  }
  // Other types that an earlier commit brought stay within reach offline, where this one has the same bytes.
  for (const auto& [file, listed] : listing) {
    if (stays_inside(listed.etag()) && is_present(cache.blob(listed.etag())))
      cache.link(commit, file, listed.etag());
  }
  cache.remember_listing(commit, listing);
  return first;
}

}  // namespace

bool is_hub_gguf(const std::string& name) {
  const GgufName parsed(name);
  return !parsed.type.empty() && parsed.repository.find('/') != std::string::npos &&
         is_repository_name(parsed.repository) && stays_inside(parsed.type) &&
         stays_inside(parsed.revision) && !is_present(name);
}

HubGguf fetch_gguf(const std::string& text) {
  const GgufName name(text);
  const HubSettings settings = HubSettings::from_environment();
  const HubRepository repository{RepositoryType::model, name.repository};
  const HubCache cache(settings, repository);
  const auto found = [&](const std::string& commit, const std::string& file) {
    return HubGguf{cache.snapshot(commit) / file,
                   fmt::format("{}:{}@{}", name.repository, name.type, commit)};
  };
  const std::string cached_commit = cache.commit_of(name.revision);
  const std::optional<std::string> cached = cached_gguf(name, cache, cached_commit);
  if (cached && (settings.offline || is_commit(name.revision))) return found(cached_commit, *cached);
  if (settings.offline) {
    fail_input("{}: the cache in {} lacks it. Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE to download it.",
               text, settings.cache.string());
  }
  HubClient client(settings, repository);
  try {
    const std::string commit =
        is_commit(name.revision) ? name.revision : client.commit_of(name.revision, cached.has_value());
    if (cached && commit == cached_commit) return found(commit, *cached);
    const std::string file = download_gguf(name, cache, client, commit);
    // Done last, so that a broken update leaves the earlier snapshot in use.
    cache.remember_commit(name.revision, commit);
    return found(commit, file);
  } catch (const Error& error) {
    if (!cached) throw;
    warn(fmt::format("using the cached copy. {}", error.what()));
    return found(cached_commit, *cached);
  }
}

}  // namespace lathe
