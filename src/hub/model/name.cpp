#include "hub/model/name.h"

#include "core/ascii.h"
#include "core/error.h"
#include "formats/repository_files.h"
#include "hub/cache.h"

namespace lathe {
namespace {

bool names_a_file(const Path& name) {
  return is_one_of(name.extension().string(),
                   {".json", ".model", ".safetensors", ".pth", ".pt", ".bin", ".gguf"});
}

// Whether a valid hub name is more likely a mistyped path.
bool looks_local(const Path& name) {
  if (names_a_file(name)) return true;
  if (name.has_parent_path()) return is_present(*name.begin());
  // These predate owners on the hub, and adapters still name them as their base.
  return !is_one_of(name.string(), {"gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl", "distilgpt2"});
}

}  // namespace

HubName parse_hub_name(const std::string& name, const HubSettings& settings) {
  const size_t at = name.find('@');
  const std::string path = name.substr(0, at);
  const size_t slash = path.find('/'), second_slash = path.find('/', slash + 1);
  HubName hub{{RepositoryType::model, path.substr(0, second_slash)},
              second_slash == path.npos ? "" : path.substr(second_slash + 1) + "/",
              at == name.npos ? "main" : name.substr(at + 1)};
  if (!is_repository_name(hub.repository.name) || !stays_inside(path) || !stays_inside(hub.revision)) {
    const bool is_address = name.find("://") != name.npos;
    fail_input("{}: no such folder or file. {}", name,
               is_address ? "Name a hub model as owner/model, without the address." : "Check the path.");
  }
  if (!hub.subfolder.empty() && names_a_file(path))
    fail_input("{}: no such folder or file. Check the path. On the hub, name the folder that holds it.",
               name);
  if (at == name.npos && looks_local(name) && !is_present(HubCache(settings, hub.repository).folder())) {
    fail_input("{}: no such folder or file. Check the path, or write {} for a model on the hub.", name,
               slash == name.npos ? "owner/model" : name + "@main");
  }
  return hub;
}

}  // namespace lathe
