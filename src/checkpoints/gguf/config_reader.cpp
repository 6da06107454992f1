#include "checkpoints/gguf/config_reader.h"

#include <algorithm>

#include "core/error.h"

namespace lathe {

GgufConfigReader::GgufConfigReader(const GgufContents& contents, const std::string& architecture)
    : settings(contents, architecture + ".") {
  GgufSettings& s = settings;
  const auto embedding = contents.tensors.find("token_embd.weight");
  if (embedding == contents.tensors.end())
    fail_input("{}: has no token_embd.weight, so it holds no whole model.", contents.path.string());
  // The layers of multi-token prediction come last, and are not run.
  layers = s.count("block_count") - s.index("nextn_predict_layers", 0);
  if (layers < 1 || layers > 4096) s.refuse("block_count", "Lathe supports from 1 to 4096 layers.");
  width = s.count("embedding_length");
  context_length = s.count("context_length");
  // Where a list's layers differ and a family does not expect it, the shapes of the tensors tell.
  const int64_t heads = s.by_layer("attention.head_count", layers).front();
  if (heads == 0) s.refuse("attention.head_count", "expected at least 1.");
  key_value_heads = s.by_layer("attention.head_count_kv", layers, heads);
  mlp_widths = s.by_layer("feed_forward_length", layers, 0);
  head_width = s.count("attention.key_length", std::max<int64_t>(width / heads, 1));
  if (head_width > 4096) s.refuse("attention.key_length", "Lathe supports up to 4096.");
  s.expect("attention.value_length", head_width);
  s.expect("attention.causal", true);
  s.ignore({"vocab_size", "rope.scaling.finetuned"});
  config = {{"vocab_size", embedding->second.row_count()},
            {"hidden_size", width},
            {"intermediate_size", mlp_widths.front()},
            {"num_hidden_layers", layers},
            {"num_attention_heads", heads},
            {"num_key_value_heads", std::ranges::max(key_value_heads)},
            {"head_dim", head_width},
            {"max_position_embeddings", context_length},
            {"tie_word_embeddings", !s.has_tensor("output.weight")}};
  if (architecture == "gpt2" || architecture == "gptneox") {
    config["layer_norm_eps"] = s.number("attention.layer_norm_epsilon");
  } else {
    config["rms_norm_eps"] = s.number("attention.layer_norm_rms_epsilon");
    s.ignore({"attention.layer_norm_epsilon"});
  }
}

bool GgufConfigReader::has_any(std::initializer_list<const char*> names) const {
  return std::ranges::any_of(
      names, [&](const char* name) { return settings.has_tensor(fmt::format("blk.0.{}", name)); });
}

void GgufConfigReader::rename(const char* from, const char* to) {
  config[to] = Json(config[from]);
  config.erase(from);
}

void GgufConfigReader::set_layer_types(const std::vector<bool>& marked, const char* kind) {
  Json& types = config["layer_types"] = Json::array();
  for (const bool is_marked : marked) types.push_back(is_marked ? kind : "full_attention");
}

void GgufConfigReader::read_windows(int64_t period) {
  const int64_t window = settings.index("attention.sliding_window", 0);
  std::vector<bool> slides = settings.layer_pattern("attention.sliding_window_pattern", layers, period);
  if (window == 0) slides.assign(layers, false);
  config["sliding_window"] = window > 0 ? window : context_length;
  set_layer_types(slides, "sliding_attention");
}

void GgufConfigReader::set_rope_by_kind(Json full, double default_sliding_base) {
  const double base = settings.positive("rope.freq_base_swa", default_sliding_base);
  config["rope_parameters"] = {{"full_attention", std::move(full)},
                               {"sliding_attention", {{"rope_type", "default"}, {"rope_theta", base}}}};
}

}  // namespace lathe
