#include "models/model.h"

#include <algorithm>

#include "core/error.h"
#include "core/json.h"
#include "models/llama_checkpoint.h"
#include "models/program_file.h"
#include "models/saving.h"

namespace lathe {
namespace {

namespace fs = std::filesystem;

void add_once(std::vector<TokenId>& ids, TokenId id) {
  if (std::find(ids.begin(), ids.end(), id) == ids.end()) ids.push_back(id);
}

// The special token with which the template closes an answer. Base models often list another as their EOS.
std::optional<TokenId> end_of_turn(const TextFormat& text) {
  if (!text.chat) return {};
  try {
    const RenderedChat chat = text.chat->render_for_training(
        {{{"role", "user"}, {"content", "a"}}, {{"role", "assistant"}, {"content", "b"}}}, nullptr);
    const std::vector<TokenId> ids =
        text.tokenizer->encode(std::string_view(chat.text).substr(0, chat.answers.at(0).end), false).ids;
    if (!ids.empty() && text.tokenizer->is_special(ids.back())) return ids.back();
  } catch (const InputError&) {
    // A template may refuse this chat and still render the user's; it reports its own faults when it is used.
  }
  return {};
}

}  // namespace

Model Model::from_config(const Json& config, const std::string& origin, DType stored) {
  const Config settings(config, origin);
  Model model{.name = origin,
              .config = std::make_shared<const Json>(config),
              .generation_config = std::make_shared<const Json>(Json::object()),
              .architecture = read_architecture(settings),
              .stop_tokens = settings.ids("eos_token_id")};
  for (Parameter& parameter : model.graph().parameters) parameter.stored = stored;
  return model;
}

Model Model::load(const std::string& name, ModelFiles needed) {
  if (is_program_file(name)) return read_program_file(name);
  if (const std::optional<Path> file = find_llama_checkpoint(name))
    return read_llama_checkpoint(*file, needed);
  // The config is checked before gigabytes of weights are fetched for it.
  const Path folder = resolve_model(name, ModelFiles::config);
  if (!fs::is_directory(folder))
    fail_input(
        "{}: is a file. Name the folder that holds config.json and the weights, a .pth or an exported "
        "program.",
        name);
  if (!fs::exists(folder / "config.json")) {
    fail_input("{}: holds no config.json. {}", name,
               fs::exists(folder / "adapter_config.json") ? "It is an adapter: pass it as --adapter."
                                                          : "Name a model's folder, or its .pth file.");
  }
  const Json config = read_json_object(folder / "config.json");
  const Config settings(config, (folder / "config.json").string());
  const std::string stored = settings.text("dtype", settings.text("torch_dtype"));
  Model model = from_config(config, (folder / "config.json").string(),
                            stored == "bfloat16"  ? DType::bf16
                            : stored == "float16" ? DType::f16
                                                  : DType::f32);
  model.name = fs::exists(name) ? fs::canonical(name).string() : name;
  model.pinned_name =
      fs::exists(name) ? name : name.substr(0, name.find('@')) + "@" + folder.filename().string();
  if (needed == ModelFiles::config) return model;

  resolve_model(model.pinned_name, needed);
  if (const Path file = folder / "generation_config.json"; fs::exists(file)) {
    model.generation_config = std::make_shared<const Json>(read_json_object(file));
    for (const TokenId id : Config(*model.generation_config, file.string()).ids("eos_token_id"))
      add_once(model.stop_tokens, id);
  }
  if (fs::exists(folder / "tokenizer.json") || fs::exists(folder / "tokenizer.model")) {
    model.set_text(Tokenizer::load(folder), ChatTemplate::load(folder));
  }
  if (needed == ModelFiles::weights) model.load_weights();
  return model;
}

void Model::load_weights() {
  if (!tensors.empty()) return;  // a model in a file came whole
  const Path folder = resolve_model(pinned_name, ModelFiles::weights);
  tensors = rename_for(architecture, read_model_weights(folder).tensors);
  match_tensors(graph().parameters, tensors, folder.string(),
                "Check that config.json belongs to these weights.");
}

int64_t Model::parameter_count(bool trained_only) const {
  int64_t count = 0;
  for (const Parameter& parameter : graph().parameters)
    count += parameter.trained || !trained_only ? parameter.size() : 0;
  return count;
}

void Model::set_text(std::shared_ptr<const Tokenizer> tokenizer, std::optional<ChatTemplate> chat) {
  text = {std::move(tokenizer), std::move(chat)};
  text.end_of_text = text.tokenizer->eos();
  if (!text.end_of_text && !stop_tokens.empty()) text.end_of_text = stop_tokens.front();
  for (const std::optional<TokenId> id : {text.end_of_text, end_of_turn(text)}) {
    if (id) add_once(stop_tokens, *id);
  }
}

const TextFormat& Model::required_text() const {
  if (!text.tokenizer)
    fail_input("{}: holds no tokenizer.json or tokenizer.model. Copy the model's tokenizer files there.",
               find_llama_checkpoint(name) ? Path(name).parent_path().string() : name);
  return text;
}

void Model::check_ids(std::span<const TokenId> ids, const std::string& where) const {
  for (const TokenId id : ids) {
    if (id >= 0 && id < architecture.vocabulary()) continue;
    fail_input("{} holds token {}, but the model has only {} tokens. Use the tokenizer that belongs to it.",
               where, id, architecture.vocabulary());
  }
}

void Model::check_length(int64_t length, const std::string& where) const {
  if (length <= architecture.position_limit()) return;
  fail_input("{} takes {} positions, but the model has only {}. Make it shorter.", where, length,
             architecture.position_limit());
}

ParameterStore Model::make_store(Backend& backend, ThreadPool& threads, uint64_t seed) const {
  return {backend, graph().parameters, make_source(tensors, seed, threads)};
}

void Model::save(const ParameterStore& store, const Path& folder) const {
  save_trained(store, folder / "model.safetensors");
  save_beside_weights(*this, DType::f32, folder);
}

TextFormat load_text_format(const std::string& name) {
  TextFormat format;
  if (name == "bytes") {
    format.tokenizer = Tokenizer::bytes();
  } else {
    const Path path = resolve_model(name, ModelFiles::tokenizer);
    format.tokenizer = Tokenizer::load(path);
    if (fs::is_directory(path)) format.chat = ChatTemplate::load(path);
  }
  format.end_of_text = format.tokenizer->eos();
  return format;
}

}  // namespace lathe
