#include <fmt/ranges.h>

#include <algorithm>

#include "checkpoints/gguf/families/families.h"
#include "checkpoints/gguf/gguf_import.h"
#include "core/ascii.h"
#include "core/error.h"
#include "hub/gguf.h"

namespace lathe {
namespace {

namespace fs = std::filesystem;

// Not its canonical path: the hub's cache links to files that have lost the names of their parts.
HubGguf locate_gguf(const std::string& name) {
  if (is_hub_gguf(name)) return fetch_gguf(name);
  const Path file = fs::canonical(fs::absolute(name).parent_path()) / Path(name).filename();
  return {file, file.string()};
}

const GgufFamily& family_in(const GgufContents& contents) {
  GgufSettings general(contents, "general.");
  if (const std::string type = general.text("type", "model"); type != "model")
    general.refuse("type", "--model takes a whole language model.");
  // Rotations of the activations, which come without a new architecture or type of tensor.
  GgufSettings(contents, "prism.").refuse_unread();
  std::vector<std::string_view> names;
  for (const GgufFamily& family : kGgufFamilies) {
    if (!family.read) continue;
    if (family.architecture == general.text("architecture")) return family;
    names.push_back(family.architecture);
  }
  general.refuse("architecture", fmt::format("Lathe reads {}.", fmt::join(names, ", ")));
}

// Those that became settings, and those of the layers of multi-token prediction.
std::set<std::string> tensors_without_parameters(GgufConfigReader& reader) {
  std::set<std::string> names = reader.settings.taken_tensors();
  const int64_t blocks = reader.settings.count("block_count");
  for (const auto& [name, tensor] : reader.settings.contents().tensors) {
    if (!name.starts_with("blk.")) continue;
    const int64_t block = parse_number<int64_t>(name.substr(4, name.find('.', 4) - 4)).value_or(0);
    if (block >= reader.layers && block < blocks) names.insert(name);
  }
  return names;
}

Model model_without_text(GgufContents& contents) {
  const GgufFamily& family = family_in(contents);
  GgufConfigReader reader(contents, std::string(family.architecture));
  Json& config = reader.config;
  // Null, because some families' default ids lie past a small vocabulary.
  config.update({{"architectures", Json::array({fmt::format("{}ForCausalLM", family.class_name)})},
                 {"model_type", family.model_type},
                 {"bos_token_id", nullptr},
                 {"eos_token_id", nullptr},
                 {"pad_token_id", nullptr}});
  family.read(reader);
  reader.settings.refuse_unread();

  const std::string origin = contents.path.string() + ", as a config.json";
  Model model = Model::from_config(config, origin);

  GgufFile unused;
  GgufNetwork network(unused, Config(config, origin), *model.architecture.description, family.architecture);
  network.is_loading = true;
  family.describe(network);
  model.tensors = import_tensors(contents, network, model, tensors_without_parameters(reader));
  match_tensors(model.graph().parameters, model.tensors, contents.path.string(), "Convert the model again.");
  return model;
}

Json id_or_null(std::optional<TokenId> id) { return id ? Json(*id) : Json(); }

void add_text(Model& model, const GgufContents& contents, Json& config, Json& generation) {
  GgufText text = import_text(contents);
  const std::shared_ptr<const Tokenizer> tokenizer = text.format.tokenizer;
  if (!tokenizer) return;
  if (tokenizer->size() > model.architecture.vocabulary()) {
    fail_input("{}: has {} tokens, but token_embd.weight has only {} rows. Convert the model again.",
               contents.path.string(), tokenizer->size(), model.architecture.vocabulary());
  }
  model.stop_tokens = std::move(text.stop_tokens);
  model.set_text(tokenizer, std::move(text.format.chat));
  config["bos_token_id"] = id_or_null(tokenizer->bos());
  config["eos_token_id"] = id_or_null(tokenizer->eos());
  config["pad_token_id"] = id_or_null(text.padding);
  if (!model.stop_tokens.empty()) generation["eos_token_id"] = model.stop_tokens;
}

}  // namespace

bool names_gguf(const std::string& name) { return is_gguf_file(name) || is_hub_gguf(name); }

Model load_gguf_model(const std::string& name, ModelFiles needed) {
  const HubGguf found = locate_gguf(name);
  GgufContents contents = read_gguf(found.file);
  Model model = model_without_text(contents);
  model.name = is_hub_gguf(name) ? name : found.pinned_name;
  model.pinned_name = found.pinned_name;
  Json config = *model.config;
  Json generation = import_sampling(contents);
  if (needed != ModelFiles::config) add_text(model, contents, config, generation);
  model.config = std::make_shared<const Json>(config);
  model.generation_config = std::make_shared<const Json>(std::move(generation));
  return model;
}

TextFormat load_gguf_text(const std::string& name) {
  TextFormat format = import_text(read_gguf(locate_gguf(name).file)).format;
  if (!format.tokenizer) fail_input("{}: holds no tokenizer. Name a file or a folder that has one.", name);
  return format;
}

std::optional<GgufContents> gguf_of(const Model& model) {
  if (!names_gguf(model.pinned_name)) return {};
  GgufContents contents = read_gguf(locate_gguf(model.pinned_name).file);
  model_without_text(contents);  // for the views that it adds
  return contents;
}

}  // namespace lathe
