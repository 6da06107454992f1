#pragma once

#include <optional>
#include <set>
#include <string>

#include "formats/gguf_reader.h"
#include "hub/hub.h"
#include "models/model.h"

// A GGUF file as a model with the config and the tensor names of transformers.
namespace lathe {

struct GgufNetwork;

// Whether `name` is a GGUF file, or OWNER/REPO:TYPE on the hub.
bool names_gguf(const std::string& name);

// The tensors are always there, because mapping them costs nothing.
Model load_gguf_model(const std::string& name, ModelFiles needed);
// Only the tokenizer and the chat template. The file's architecture and tensors may be any.
TextFormat load_gguf_text(const std::string& name);

// The file that a model was loaded from, with its tensors in their own types and order. Fused tensors are
// also there under the names of their parts.
std::optional<GgufContents> gguf_of(const Model& model);

// The parts of load_gguf_model().

// Views of the file's tensors under the graph's names. Refuses one that is missing, of another shape or type,
// or neither used nor among `settings_tensors`. Where the file fuses tensors, `contents` gains a view of
// each.
NamedTensors import_tensors(GgufContents& contents, const GgufNetwork& network, const Model& model,
                            std::set<std::string> settings_tensors);

struct GgufText {
  TextFormat format;  // without a tokenizer if the file has none
  std::vector<TokenId> stop_tokens;
  std::optional<TokenId> padding;
};
GgufText import_text(const GgufContents& contents);

// general.sampling.*, as a generation_config.json.
Json import_sampling(const GgufContents& contents);

}  // namespace lathe
