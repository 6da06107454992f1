#include "hub/model/files.h"

#include "formats/safetensors.h"

namespace lathe {
namespace {

using GetFile = std::function<bool(const std::string&)>;

// Returns whether there is a tokenizer. An adapter may bring settings or a template for its base's.
bool gather_text_files(const GetFile& get, bool is_adapter) {
  const bool one_file_tokenizer = get("tokenizer.json");
  const bool tokenizer = one_file_tokenizer || get("tokenizer.model");
  if (!tokenizer && !is_adapter) return false;
  get("tokenizer_config.json");
  get("special_tokens_map.json");
  if (get("chat_template.jinja")) get("additional_chat_templates/tool_use.jinja");
  if (!one_file_tokenizer) get("added_tokens.json");
  return tokenizer;
}

std::string gather_adapter(const GetFile& get) {
  if (!get("adapter_config.json")) return "adapter_config.json";
  get("generation_config.json");
  gather_text_files(get, /*is_adapter=*/true);
  return get("adapter_model.safetensors") || get("adapter_model.bin") ? "" : "adapter_model.safetensors";
}

std::string gather_weights(const Path& folder, const GetFile& get) {
  for (const std::string single : {"model.safetensors", "pytorch_model.bin"}) {
    if (get(single)) return "";
    const std::string index = single + ".index.json";
    if (!get(index)) continue;
    for (const std::string& shard : read_shard_names(folder / index)) {
      if (!get(shard)) return shard;
    }
    return "";
  }
  return "model.safetensors or pytorch_model.bin";
}

}  // namespace

std::string gather_files(RepositoryFiles needed, const Path& folder, const GetFile& get) {
  if (needed == RepositoryFiles::adapter) return gather_adapter(get);
  const bool model = get("config.json");
  const bool adapter = !model && get("adapter_config.json");
  if (!model && !adapter && needed != RepositoryFiles::tokenizer) return "config.json";
  if (model) get("generation_config.json");
  if (needed == RepositoryFiles::config) return "";
  if (adapter && needed == RepositoryFiles::weights) return gather_adapter(get);

  const bool tokenizer = gather_text_files(get, adapter);
  // An adapter may rely on its base's tokenizer, and weights are of use without one.
  if (needed == RepositoryFiles::weights) return gather_weights(folder, get);
  return tokenizer || adapter ? "" : "tokenizer.json or tokenizer.model";
}

}  // namespace lathe
