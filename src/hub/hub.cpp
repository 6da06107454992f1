#include "hub/hub.h"

#include <functional>
#include <vector>

#include "core/ascii.h"
#include "core/error.h"
#include "core/progress.h"
#include "formats/repository_files.h"
#include "formats/safetensors.h"
#include "hub/client.h"

namespace lathe {
namespace {

constexpr const char* kConfig = "config.json";
constexpr const char* kAdapterConfig = "adapter_config.json";

struct HubName {
  std::string repository;
  std::string revision;
};

bool is_name_part(std::string_view part) {
  constexpr size_t kLongest = 96;
  const auto is_word = [](unsigned char c) { return c < 128 && (std::isalnum(c) != 0 || c == '_'); };
  return !part.empty() && part.size() <= kLongest && is_word(part.front()) && is_word(part.back()) &&
         std::all_of(part.begin(), part.end(), [&](char c) { return is_word(c) || c == '-' || c == '.'; }) &&
         part.find("--") == part.npos && part.find("..") == part.npos;
}

// Whether a valid hub name is more likely a mistyped path.
bool looks_local(const Path& name) {
  if (is_one_of(name.extension().string(),
                {".json", ".model", ".safetensors", ".pth", ".pt", ".bin", ".gguf"}))
    return true;
  if (name.has_parent_path()) return is_present(name.parent_path());
  // These predate owners on the hub, and adapters still name them as their base.
  return !is_one_of(name.string(), {"gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl", "distilgpt2"});
}

HubName parse_hub_name(const std::string& name, const HubSettings& settings) {
  const size_t at = name.find('@');
  HubName hub{name.substr(0, at), at == name.npos ? "main" : name.substr(at + 1)};
  const size_t slash = hub.repository.find('/');
  if (!is_name_part(hub.repository.substr(0, slash)) || !is_name_part(hub.repository.substr(slash + 1)) ||
      !stays_inside(hub.revision)) {
    const bool is_address = name.find("://") != name.npos;
    fail_input("{}: no such folder or file. {}", name,
               is_address ? "Name a hub model as owner/model, without the address." : "Check the path.");
  }
  if (at == name.npos && looks_local(name) && !is_present(HubCache(settings, name).folder())) {
    fail_input("{}: no such folder or file. Check the path, or write {} for a model on the hub.", name,
               slash == name.npos ? "owner/model" : name + "@main");
  }
  return hub;
}

// Calls `get`, which says whether a file is now in `snapshot`, for each file that is needed or optional.
// Returns what a usable model still lacks; nothing if it is whole.
std::string gather(ModelFiles needed, const Path& snapshot,
                   const std::function<bool(const std::string&)>& get) {
  const bool model = get(kConfig);
  const bool adapter = get(kAdapterConfig);
  if (!model && !adapter && needed != ModelFiles::tokenizer) return kConfig;
  if (model) get("generation_config.json");
  if (needed == ModelFiles::config) return "";

  const bool one_file_tokenizer = get("tokenizer.json");
  const bool tokenizer = one_file_tokenizer || get("tokenizer.model");
  if (tokenizer) {
    get("tokenizer_config.json");
    get("special_tokens_map.json");
    if (get("chat_template.jinja")) get("additional_chat_templates/tool_use.jinja");
    if (!one_file_tokenizer) get("added_tokens.json");
  }
  if (adapter && !tokenizer) get("chat_template.jinja");  // its prompt style
  // An adapter may rely on its base's tokenizer, and weights are of use without one.
  if (needed == ModelFiles::tokenizer) return tokenizer || adapter ? "" : "tokenizer.json or tokenizer.model";

  const bool adapter_weights = adapter && (get("adapter_model.safetensors") || get("adapter_model.bin"));
  if (!model) return adapter_weights ? "" : "adapter_model.safetensors";
  for (const std::string single : {"model.safetensors", "pytorch_model.bin"}) {
    if (get(single)) return "";
    const std::string index = single + ".index.json";
    if (!get(index)) continue;
    for (const std::string& shard : read_shard_names(snapshot / index)) {
      if (!get(shard)) return shard;
    }
    return "";
  }
  return adapter_weights ? "" : "model.safetensors or pytorch_model.bin";
}

class HubModel {
 public:
  HubModel(const HubSettings& settings, const HubName& name, ModelFiles needed)
      : name_(name), needed_(needed), cache_(settings, name.repository), client_(settings, name.repository) {}

  // The snapshot that the cache holds for the revision; it may be incomplete.
  Path cached() const { return cache_.snapshot(cached_commit_); }

  std::string lacking_in_cache() const {
    if (cached_commit_.empty()) return "this model";
    return gather(needed_, cached(), [&](const std::string& file) { return is_present(cached() / file); });
  }

  Path update(bool single_try) {
    const std::optional<RemoteFile> first =
        is_commit(name_.revision) ? std::nullopt : find_first_file(single_try);
    const std::string commit = first ? first->commit : name_.revision;
    Path snapshot = cache_.snapshot(commit);
    std::vector<std::string> missing;
    const std::string lacking = gather(needed_, snapshot, [&](const std::string& file) {
      if (is_present(snapshot / file)) return true;
      if (cache_.is_known_missing(commit, file)) return false;
      auto remote = first && first->name == file ? first : client_.look_up(commit, file, single_try);
      if (!remote) {
        missing.push_back(file);
        return false;
      }
      remote->commit = commit;
      client_.download(*remote, cache_);
      return true;
    });
    if (!lacking.empty()) {
      fail_input("{}: has no {} on the hub. Choose a repository or @revision in the transformers layout.",
                 name_.repository, lacking);
    }
    // Done last, so that an interrupted update leaves the earlier snapshot in use.
    for (const std::string& file : missing) cache_.remember_missing(commit, file);
    if (first) cache_.remember_commit(name_.revision, commit);
    return snapshot;
  }

 private:
  // Any file that exists tells which commit the revision means.
  std::optional<RemoteFile> find_first_file(bool single_try) {
    std::vector<std::string> files = {kConfig, kAdapterConfig};
    if (needed_ == ModelFiles::tokenizer) files.insert(files.end(), {"tokenizer.json", "tokenizer.model"});
    std::stable_partition(files.begin(), files.end(),
                          [&](const std::string& file) { return is_present(cached() / file); });
    for (const std::string& file : files) {
      if (auto remote = client_.look_up(name_.revision, file, single_try)) return remote;
    }
    fail_input(
        "{}: no such folder here, and the hub has no such model with a config.json at \"{}\". Check the "
        "spelling.",
        name_.repository, name_.revision);
  }

  HubName name_;
  ModelFiles needed_;
  HubCache cache_;
  HubClient client_;
  std::string cached_commit_ = cache_.commit_of(name_.revision);
};

}  // namespace

Path resolve_model(const std::string& name, ModelFiles needed) {
  if (is_present(name)) return name;
  const HubSettings settings = HubSettings::from_environment();
  HubModel model(settings, parse_hub_name(name, settings), needed);
  const std::string lacking = model.lacking_in_cache();
  if (settings.offline) {
    if (lacking.empty()) return model.cached();
    fail_input(
        "{}: no such folder here, and the cache in {} lacks {}. Unset HF_HUB_OFFLINE and "
        "TRANSFORMERS_OFFLINE to download it.",
        name, settings.cache.string(), lacking);
  }
  try {
    return model.update(/*single_try=*/lacking.empty());
  } catch (const Error& error) {
    if (!lacking.empty()) throw;
    warn(fmt::format("using the cached copy. {}", error.what()));
    return model.cached();
  }
}

}  // namespace lathe
