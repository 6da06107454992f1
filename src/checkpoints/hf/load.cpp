#include "checkpoints/hf/hf.h"

#include "checkpoints/gguf/gguf_import.h"
#include "checkpoints/hf/quantized.h"
#include "checkpoints/training_checkpoint.h"
#include "core/error.h"
#include "core/json.h"
#include "models/expert_tensors.h"
#include "models/wrappers.h"

namespace lathe {

namespace fs = std::filesystem;

Model load_hf_model(const std::string& name, ModelFiles needed) {
  // The config is checked before gigabytes of weights are fetched for it.
  const Path folder = folder_of_configs(
      resolve_model(name, ModelFiles::config, needed == ModelFiles::config ? needed : ModelFiles::weights));
  if (!fs::is_directory(folder))
    fail_input(
        "{}: is a file. Name the folder that holds config.json and the weights, a .gguf, a .pth or an "
        "exported program.",
        name);
  if (!fs::exists(folder / "config.json")) {
    fail_input("{}: holds no config.json. {}", name,
               fs::exists(folder / "adapter_config.json")
                   ? "It is an adapter: pass it as --adapter."
                   : "Name a model's folder, or its .gguf or .pth file.");
  }
  const Json config = read_json_object(folder / "config.json");
  const Config settings(config, (folder / "config.json").string());
  const std::string stored =
      settings.text("dtype", settings.text("torch_dtype", text_config(settings).text("dtype")));
  Model model = Model::from_config(config, (folder / "config.json").string(),
                                   stored == "bfloat16"  ? DType::bf16
                                   : stored == "float16" ? DType::f16
                                                         : DType::f32);
  model.name = fs::exists(name) ? fs::canonical(name).string() : name;
  model.pinned_name = pin_revision(name, folder);
  if (needed == ModelFiles::config) return model;

  resolve_model(model.pinned_name, needed);
  if (const Path file = folder / "generation_config.json"; fs::exists(file)) {
    model.generation_config = std::make_shared<const Json>(read_json_object(file));
    for (const TokenId id : Config(*model.generation_config, file.string()).ids("eos_token_id"))
      model.add_stop_token(id);
  }
  if (fs::exists(folder / "tokenizer.json") || fs::exists(folder / "tokenizer.model")) {
    model.set_text(Tokenizer::load(folder), ChatTemplate::load(folder));
  }
  if (needed == ModelFiles::weights) load_weights(model);
  return model;
}

void load_weights(Model& model) {
  if (!model.tensors.empty()) return;  // a model in a file came whole
  const Path folder = resolve_model(model.pinned_name, ModelFiles::weights);
  if (is_training_checkpoint(folder)) {
    model.tensors = read_checkpoint_weights(folder, model.graph().parameters);
  } else {
    NamedTensors stored = read_model_weights(folder).tensors;
    join_quantized_tensors(model, stored);
    model.tensors = rename_for(model.architecture, std::move(stored), model.checkpoint);
    stack_experts(model.graph().parameters, model.tensors);
  }
  match_tensors(model.graph().parameters, model.tensors, folder.string(),
                "Check that config.json belongs to these weights.");
}

TextFormat load_text_format(const std::string& name) {
  if (names_gguf(name)) return load_gguf_text(name);
  TextFormat format;
  if (name == "bytes") {
    format.tokenizer = Tokenizer::bytes();
  } else {
    const Path path = folder_of_configs(resolve_model(name, ModelFiles::tokenizer));
    format.tokenizer = Tokenizer::load(path);
    if (fs::is_directory(path)) format.chat = ChatTemplate::load(path);
  }
  format.end_of_text = format.tokenizer->eos();
  return format;
}

}  // namespace lathe
