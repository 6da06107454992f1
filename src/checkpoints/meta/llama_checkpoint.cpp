#include "checkpoints/meta/llama_checkpoint.h"

#include <algorithm>

#include "checkpoints/meta/llama_names.h"
#include "core/ascii.h"
#include "core/error.h"
#include "core/json.h"
#include "formats/repository_files.h"
#include "formats/torch/torch_file.h"

namespace lathe {
namespace {

namespace fs = std::filesystem;

constexpr const char* kEmbedding = "model.embed_tokens.weight";
constexpr const char* kHead = "lm_head.weight";

bool holds_transformers_model(const Path& folder) {
  const auto holds = [&](const std::string& name) {
    return is_present(folder / name) || is_present(folder / (name + ".index.json"));
  };
  return is_present(folder / "config.json") && (holds("model.safetensors") || holds("pytorch_model.bin"));
}

ConvertedLlama convert_either(const Path& file) {
  const NamedTensors tensors = read_torch_file(file).tensors;
  if (const NamedTensors meta = state_dict_with(kMetaEmbedding, tensors); !meta.empty())
    return convert_meta(file, meta);
  // GPT-2 has that embedding too.
  if (const NamedTensors lit = state_dict_with(kLitLlamaEmbedding, tensors);
      lit.contains("transformer.ln_f.scale"))
    return convert_lit_llama(file, lit);
  const bool is_adapter = std::any_of(tensors.begin(), tensors.end(), [](const auto& entry) {
    return entry.first.ends_with(".lora_A") || entry.first.ends_with(".gating_factor");
  });
  if (is_adapter)
    fail_input("{}: holds an adapter, not a model. Pass it as --adapter, with its base as --model.",
               file.string());
  fail_input(
      "{}: holds neither Meta's tensors nor lit-llama's. For a model of transformers, name the folder that "
      "holds config.json and pytorch_model.bin.",
      file.string());
}

// Neither layout can tie them, so a tied model has a copy.
bool drop_tied_head(NamedTensors& tensors) {
  const auto head = tensors.find(kHead);
  if (head == tensors.end() || !hold_the_same(head->second, tensors.at(kEmbedding))) return false;
  tensors.erase(head);
  return true;
}

Json config_of(ConvertedLlama& llama, const Path& file) {
  const auto shape_of = [&](const std::string& name) {
    return required_matrix(llama.tensors, name, file).shape;
  };
  const std::vector<int64_t> embedding = shape_of(kEmbedding);
  Json config{
      {"architectures", Json::array({"LlamaForCausalLM"})},
      {"model_type", "llama"},
      {"vocab_size", embedding[0]},
      {"hidden_size", embedding[1]},
      {"intermediate_size", shape_of("model.layers.0.mlp.gate_proj.weight")[0]},
      {"num_attention_heads", llama.heads},
      {"num_key_value_heads", shape_of("model.layers.0.self_attn.k_proj.weight")[0] / llama.head_width},
      {"head_dim", llama.head_width},
      {"hidden_act", "silu"},
      {"tie_word_embeddings", drop_tied_head(llama.tensors)}};
  config.update(*llama.settings);
  return config;
}

// Each line is a token in base 64 and its rank, and the first is "!".
bool is_tiktoken_file(const Path& path) { return read_start(path, 6) == "IQ== 0"; }

// Both layouts keep one tokenizer for all sizes, in the folder above. Meta's repositories on the hub have the
// checkpoint in original/, under a tokenizer.json.
std::optional<Path> find_tokenizer_folder(const Path& folder) {
  for (const Path& place : {folder, folder.parent_path()}) {
    const Path pieces = place / "tokenizer.model";
    if (is_present(place / "tokenizer.json")) return place;
    if (!is_present(pieces)) continue;
    if (!is_tiktoken_file(pieces)) return place;
    if (is_present(folder.parent_path() / "tokenizer.json")) return folder.parent_path();
    fail_input(
        "{}: is in tiktoken's format, which names no special tokens and has no chat template. Copy "
        "tokenizer.json and tokenizer_config.json from the model's Hugging Face repository into {}.",
        pieces.string(), folder.string());
  }
  return {};
}

}  // namespace

const StoredTensor& required_matrix(const NamedTensors& tensors, std::string_view name, const Path& file) {
  const auto found = tensors.find(std::string(name));
  if (found == tensors.end() || found->second.shape.size() != 2 || found->second.size() == 0)
    fail_input("{}: has no matrix {}. Use a checkpoint of the whole model.", file.string(), name);
  return found->second;
}

bool is_torch_checkpoint(const Path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) &&
         (is_one_of(path.extension().string(), {".pth", ".pt"}) || is_torch_file(path));
}

std::optional<Path> find_llama_checkpoint(const Path& path) {
  if (is_torch_checkpoint(path)) return path;
  std::error_code ignored;
  if (!fs::is_directory(path, ignored) || holds_transformers_model(path)) return {};
  for (const char* name : {"consolidated.00.pth", "consolidated.pth", "lit-llama.pth"}) {
    if (is_present(path / name)) return path / name;
  }
  return {};
}

Model read_llama_checkpoint(const Path& given, ModelFiles needed) {
  // Not the file's own canonical path: in the hub's cache it is a link to a blob that has no neighbours.
  const Path file = fs::canonical(fs::absolute(given).parent_path()) / given.filename();
  ConvertedLlama llama = convert_either(file);
  Json config = config_of(llama, file);
  TextFormat text;
  if (const auto folder =
          needed == ModelFiles::config ? std::nullopt : find_tokenizer_folder(file.parent_path())) {
    text = load_text_format(folder->string());
    if (const auto id = text.tokenizer->bos()) config["bos_token_id"] = *id;
    if (const auto id = text.tokenizer->eos()) config["eos_token_id"] = *id;
  }
  Model model = Model::from_config(config, file.string());
  model.pinned_name = model.name;
  model.tokenizer_folder = file.parent_path();
  if (text.tokenizer) model.set_text(text.tokenizer, text.chat);
  model.tensors = std::move(llama.tensors);
  match_tensors(model.graph().parameters, model.tensors, file.string(),
                "The names are those of transformers. Check that the file is a whole LLaMA, and that any "
                "params.json beside it belongs to it.");
  return model;
}

}  // namespace lathe
