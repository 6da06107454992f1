#include "hub/hub.h"

#include <fmt/ranges.h>

#include <vector>

#include "core/ascii.h"
#include "core/error.h"
#include "core/progress.h"
#include "formats/repository_files.h"
#include "hub/client.h"
#include "hub/model/files.h"
#include "hub/model/name.h"

namespace lathe {
namespace {

struct CachedCopy {
  std::string lacking;               // a file that is needed
  std::vector<std::string> unknown;  // files that are absent, though the repository may have them

  bool is_whole() const { return lacking.empty() && unknown.empty(); }
};

class HubModel {
 public:
  HubModel(const HubSettings& settings, HubName name)
      : name_(std::move(name)), cache_(settings, name_.repository), client_(settings, name_.repository) {}

  // The folder that the cache holds for the revision; it may be incomplete.
  Path cached() const { return folder_of(cached_commit_); }
  CachedCopy inspect(RepositoryFiles needed) const { return inspect(needed, cached_commit_); }
  bool holds(RepositoryFiles files) const { return inspect(files).lacking.empty(); }

  Path update(RepositoryFiles needed, RepositoryFiles eventually, bool single_try) {
    const std::optional<RemoteFile> first =
        is_commit(name_.revision) ? std::nullopt : find_first_file(needed, single_try);
    const std::string commit = first ? first->commit : name_.revision;
    if (commit != cached_commit_) {
      for (const RepositoryFiles later : {RepositoryFiles::tokenizer, RepositoryFiles::weights}) {
        if (later > needed && later <= eventually && holds(later)) needed = later;
      }
    }
    fetch(needed, commit, first);
    // Done last, so that a broken or partial update leaves the earlier snapshot in use.
    if (first && loses_nothing(commit)) cache_.remember_commit(name_.revision, commit);
    return folder_of(commit);
  }

 private:
  Path folder_of(const std::string& commit) const {
    return (cache_.snapshot(commit) / name_.subfolder / "").parent_path();
  }

  CachedCopy inspect(RepositoryFiles needed, const std::string& commit) const {
    if (commit.empty()) return {needed == RepositoryFiles::adapter ? "this adapter" : "this model"};
    CachedCopy copy;
    const Path folder = folder_of(commit);
    copy.lacking = gather_files(needed, folder, [&](const std::string& file) {
      if (is_present(folder / file)) return true;
      if (!cache_.is_known_missing(commit, name_.subfolder + file)) copy.unknown.push_back(file);
      return false;
    });
    return copy;
  }

  // Whether `commit` is cached as far as the earlier one is.
  bool loses_nothing(const std::string& commit) const {
    const auto is_kept = [&](RepositoryFiles files) {
      const CachedCopy copy = inspect(files, commit);
      return !holds(files) || copy.lacking.empty() || copy.unknown.empty();  // the last: the hub dropped them
    };
    return commit == cached_commit_ ||
           (is_kept(RepositoryFiles::tokenizer) && is_kept(RepositoryFiles::weights) &&
            is_kept(RepositoryFiles::adapter));
  }

  // Any file that exists tells which commit the revision means.
  std::optional<RemoteFile> find_first_file(RepositoryFiles needed, bool single_try) {
    const bool is_adapter = needed == RepositoryFiles::adapter;
    std::vector<std::string> files = {"config.json", "adapter_config.json"};
    if (is_adapter) files.erase(files.begin());
    if (needed == RepositoryFiles::tokenizer)
      files.insert(files.end(), {"tokenizer.json", "tokenizer.model"});
    std::stable_partition(files.begin(), files.end(),
                          [&](const std::string& file) { return is_present(cached() / file); });
    for (const std::string& file : files) {
      if (auto remote = client_.look_up(name_.revision, name_.subfolder + file, single_try)) return remote;
    }
    fail_input(
        "{}: no such folder here, and the hub has no such model with {}{} at \"{}\". Check the spelling{}.",
        name_.repository.name, name_.subfolder, is_adapter ? "adapter_config.json" : "config.json",
        name_.revision,
        is_adapter ? "; a whole model goes with --model" : ". For GGUF files, add a type such as :Q4_K_M");
  }

  void fetch(RepositoryFiles needed, const std::string& commit, const std::optional<RemoteFile>& first) {
    std::vector<std::string> missing;
    const std::string lacking = gather_files(needed, folder_of(commit), [&](const std::string& name) {
      const std::string file = name_.subfolder + name;
      if (is_present(cache_.snapshot(commit) / file)) return true;
      if (cache_.is_known_missing(commit, file)) return false;
      auto remote = first && first->name == file ? first : client_.look_up(commit, file);
      if (!remote) {
        missing.push_back(file);
        return false;
      }
      remote->commit = commit;
      client_.download(*remote, cache_);
      return true;
    });
    if (!lacking.empty()) {
      fail_input("{}: has no {}{} on the hub. Choose a repository or @revision in the transformers layout.",
                 name_.repository.name, name_.subfolder, lacking);
    }
    // Not sooner: a mirror's 404 may mean that it lacks the whole repository.
    for (const std::string& file : missing) cache_.remember_missing(commit, file);
  }

  HubName name_;
  HubCache cache_;
  HubClient client_;
  std::string cached_commit_ = cache_.commit_of(name_.revision);
};

// Other tools fetch a model without recording what its repository lacks, and that copy has to serve offline.
// One with neither weights nor a word on its chat template is a download that broke off.
Path resolve_offline(const std::string& name, const HubModel& model, RepositoryFiles needed,
                     const Path& cache) {
  CachedCopy copy = model.inspect(needed);
  if (copy.lacking.empty() && !model.holds(RepositoryFiles::weights) &&
      !model.holds(RepositoryFiles::adapter)) {
    for (const std::string& file : copy.unknown) {
      if (is_one_of(file, {"tokenizer_config.json", "chat_template.jinja"})) copy.lacking = file;
    }
  }
  if (!copy.lacking.empty()) {
    fail_input(
        "{}: no such folder here, and the cache in {} lacks {}. Unset HF_HUB_OFFLINE and "
        "TRANSFORMERS_OFFLINE to download it.",
        name, cache.string(), copy.lacking);
  }
  if (!copy.unknown.empty() && needed != RepositoryFiles::config) {
    warn_of_hub(
        fmt::format("{}: going on without {}, which the hub may have. Run this once online to be sure.",
                    name.substr(0, name.find('@')), fmt::join(copy.unknown, ", ")));
  }
  return model.cached();
}

Path resolve_files(const std::string& name, RepositoryFiles needed, RepositoryFiles eventually) {
  if (is_present(name)) return name;
  const HubSettings settings = HubSettings::from_environment();
  HubModel model(settings, parse_hub_name(name, settings));
  if (settings.offline) return resolve_offline(name, model, needed, settings.cache);
  const CachedCopy copy = model.inspect(needed);
  try {
    return model.update(needed, eventually, /*single_try=*/copy.is_whole());
  } catch (const Error& error) {
    if (!copy.lacking.empty()) throw;
    if (!copy.is_whole()) {
      fail("{} The cached copy has no {}, so it may be incomplete. If it is whole, set HF_HUB_OFFLINE=1.",
           error.what(), fmt::join(copy.unknown, ", "));
    }
    warn(fmt::format("using the cached copy. {}", error.what()));
    return model.cached();
  }
}

}  // namespace

Path resolve_model(const std::string& name, ModelFiles needed, ModelFiles eventually) {
  return resolve_files(name, static_cast<RepositoryFiles>(needed), static_cast<RepositoryFiles>(eventually));
}

Path resolve_adapter(const std::string& name) {
  return resolve_files(name, RepositoryFiles::adapter, RepositoryFiles::adapter);
}

std::string pin_revision(const std::string& name, const Path& folder) {
  if (is_present(name)) return name;
  const std::string path = name.substr(0, name.find('@'));
  Path snapshot = folder;
  for (auto depth = std::count(path.begin(), path.end(), '/'); depth > 1; --depth)
    snapshot = snapshot.parent_path();
  return path + "@" + snapshot.filename().string();
}

}  // namespace lathe
