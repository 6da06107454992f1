// Gemma 4 has Gemma 3's block with plain norms. Its full layers have wider heads, its last layers may read
// the keys and values of earlier ones, and each layer may have an embedding of its own.
#include <fmt/format.h>

#include <charconv>
#include <cmath>
#include <numbers>
#include <utility>

#include "models/families/gemma.h"
#include "models/layers/rope.h"

namespace lathe {
namespace {

class Gemma4Blocks {
 public:
  explicit Gemma4Blocks(DecoderSpec spec) : spec_(std::move(spec)), qkv_(spec_.layers.size()) {}

  Value operator()(const Scope& s, Value x, Value angles, const LayerSpec& layer) {
    const int64_t width = spec_.per_layer_width;
    // Inside block 0, so that LoRA can adapt its projection, as PEFT's "all-linear" does.
    if (width > 0 && s.block == 0) inputs_ = per_layer_inputs({s.graph, "model", 0}, x);
    x = gemma_block(s, x, layer, [&](const Scope& inner, Value h) {
      return self_attend(inner, h, angles, layer.attention);
    });
    if (width > 0) {
      Value h = linear(s / "per_layer_input_gate", x, width, {spec_.init_std});
      h = activation(s, gather_columns(s, {{h, 0, width}, {inputs_, s.block * width, width}}),
                     layer.mlp.activation);
      h = linear(s / "per_layer_projection", h, spec_.width, {spec_.init_std});
      x = add(s, x, norm(s / "post_per_layer_input_norm", h, layer.norm));
    }
    const Value y = s.graph.like(x);
    emit(s, ScaleOp{}, {x, vector_parameter(s / "layer_scalar", 1, 1), y});
    return y;
  }

 private:
  // [tokens, layers * per_layer_width]
  Value per_layer_inputs(const Scope& s, Value embedded) const {
    const int64_t width = spec_.per_layer_width, total = width * std::ssize(spec_.layers);
    const Scope tokens = s / "embed_tokens_per_layer", projection = s / "per_layer_model_projection";
    Value own =
        embedding(tokens, table(tokens, spec_.per_layer_vocabulary, total, spec_.init_std), Input::ids);
    own = scale(tokens, own, std::sqrt(static_cast<float>(width)));
    Value shared =
        scale(projection, linear(projection, embedded, total, {spec_.init_std}), 1 / spec_.embedding_scale);
    shared =
        norm(s / "per_layer_projection_norm", shared, {.epsilon = spec_.final_norm.epsilon, .group = width});
    return scale(projection, add(projection, shared, own), 1 / std::numbers::sqrt2_v<float>);
  }

  Value own_qkv(const Scope& s, Value x, Value angles, const AttentionSpec& spec) const {
    const int64_t queries = spec.heads.query_width(), keys = spec.heads.key_value_width();
    std::vector<Slice> slices{{"q_proj", queries}, {"k_proj", keys}};
    if (!spec.keys_are_values) slices.push_back({"v_proj", keys});
    Value qkv = linear_group(s, x, slices, spec.qkv);
    if (spec.keys_are_values) qkv = gather_columns(s, {{qkv, 0, queries + keys}, {qkv, queries, keys}});
    return norm_and_rotate(s, qkv, angles, spec);
  }

  Value shared_qkv(const Scope& s, Value x, Value angles, const AttentionSpec& spec) const {
    const Heads& heads = spec.heads;
    Value q = linear(s / "q_proj", x, heads.query_width(), spec.qkv);
    q = norm(s / "q_norm", q, {.epsilon = spec_.final_norm.epsilon, .group = heads.width});
    q = rope(s, q, angles, {heads.query, 0, heads.width});
    return gather_columns(s, {{q, 0, heads.query_width()},
                              {qkv_[spec.kv_layer], heads.key_column(0), 2 * heads.key_value_width()}});
  }

  Value self_attend(const Scope& s, Value x, Value angles, const AttentionSpec& spec) {
    qkv_[s.block] = spec.kv_layer < 0 ? own_qkv(s, x, angles, spec) : shared_qkv(s, x, angles, spec);
    AttentionOp op{spec.heads, spec.scale, spec.window};
    op.kv_block = spec.kv_layer;
    return linear(s / "o_proj", attention(s, qkv_[s.block], op, spec.dropout), spec_.width, spec.output);
  }

  DecoderSpec spec_;
  std::vector<Value> qkv_;  // by layer
  Value inputs_;
};

// Older configs give the full layers' heads, and newer ones list the exceptions by layer.
void read_gemma4_heads(const Config& config, DecoderSpec& spec) {
  const auto change = [](Heads& heads, const Config& c, const char* width_key, const char* count_key) {
    heads.width = c.count(width_key, heads.width);
    if (count_key) heads.key_value = c.count(count_key, heads.key_value);
    if (heads.width % 2 != 0 || heads.width > 4096)
      c.refuse(width_key, "expected an even number up to 4096.");
    if (count_key && heads.query % heads.key_value != 0)
      c.refuse(count_key, "it must divide num_attention_heads.");
  };
  for (LayerSpec& layer : spec.layers) {
    AttentionSpec& a = layer.attention;
    if (a.window == 0 && !config.has("per_layer_config") && !config.is_null("per_layer_config"))
      change(a.heads, config, "global_head_dim", a.keys_are_values ? "num_global_key_value_heads" : nullptr);
  }
  const Config layers = config.section("per_layer_config");
  for (const std::string& key : layers.keys()) {
    size_t index = SIZE_MAX;
    const char* end = key.data() + key.size();
    if (std::from_chars(key.data(), end, index).ptr != end || index >= spec.layers.size())
      layers.refuse(key, "the key must be the index of a layer.");
    const Config layer = layers.section(key);
    for (const std::string& setting : layer.keys()) {
      if (setting != "head_dim" && setting != "num_key_value_heads")
        layer.refuse(setting, "Lathe lets only head_dim and num_key_value_heads differ by layer.");
    }
    change(spec.layers[index].attention.heads, layer, "head_dim", "num_key_value_heads");
  }
}

// Also gives the RoPE tables, because a kind of layer has one width of head.
void read_gemma4_sharing(const Config& config, DecoderSpec& spec) {
  const int64_t first_shared = std::ssize(spec.layers) - config.index("num_kv_shared_layers", 0);
  int32_t last_owner[2] = {-1, -1};  // of full layers, and of sliding ones
  for (int32_t i = 0; i < std::ssize(spec.layers); ++i) {
    AttentionSpec& a = spec.layers[i].attention;
    int32_t& owner = last_owner[a.window > 0];
    if (owner >= 0 && spec.layers[owner].attention.heads != a.heads)
      config.refuse("per_layer_config", "all the layers of one kind must have the same heads.");
    if (i >= first_shared) {
      if (owner < 0)
        config.refuse("num_kv_shared_layers", "each kind of layer needs an earlier one that is not shared.");
      a.kv_layer = owner;
      if (config.flag("use_double_wide_mlp", false)) spec.layers[i].mlp.width *= 2;
      continue;
    }
    if (owner < 0) {
      (a.window > 0 ? spec.local_rope : spec.rope) =
          read_rope_of_kind(config, a.window > 0 ? "sliding_attention" : "full_attention", "rope_theta",
                            a.heads.width, spec.context_length);
    }
    owner = i;
  }
}

Architecture build_gemma4(const Config& given) {
  const Config config = given.with_defaults(R"({
      "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
      "num_attention_heads": 8, "max_position_embeddings": 131072, "global_head_dim": 512, "rope_theta": 1e4,
      "rope_parameters": {"sliding_attention": {}, "full_attention":
          {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}})");
  if (config.is_set("enable_moe_block"))
    config.refuse("enable_moe_block", "Lathe runs Gemma 4 without experts only.");
  config.refuse_if_set({"rope_scaling"});
  if (!config.has("rope_parameters"))
    config.refuse("rope_parameters", "expected an object. Remove the key for the defaults.");
  DecoderSpec spec = read_gemma_spec(config, NormWeight::plain);
  std::vector<bool> slides = read_sliding_layers(config, std::ssize(spec.layers), 6);
  slides.back() = false;  // whatever the config says
  for (size_t i = 0; i < slides.size(); ++i) {
    AttentionSpec& a = spec.layers[i].attention;
    a.scale = 1;
    a.norms_values = true;
    a.window = slides[i] ? config.count("sliding_window", 512) : 0;
    a.rope = slides[i] ? RopeChoice::local : RopeChoice::global;
    a.keys_are_values = !slides[i] && config.flag("attention_k_eq_v", false);
  }
  read_gemma4_heads(config, spec);
  read_gemma4_sharing(config, spec);
  spec.per_layer_width =
      config.is_null("hidden_size_per_layer_input") ? 0 : config.index("hidden_size_per_layer_input", 256);
  if (spec.per_layer_width > 0) {
    if (spec.per_layer_width > 65536)
      config.refuse("hidden_size_per_layer_input", "Lathe supports up to 65536.");
    spec.per_layer_vocabulary = config.count("vocab_size_per_layer_input", 262144);
    if (spec.per_layer_vocabulary < spec.vocabulary)
      config.refuse("vocab_size_per_layer_input", "it must be at least vocab_size.");
  }
  Architecture architecture = build_llama_like(spec, Gemma4Blocks(spec));
  // The first checkpoints hold weights that the sharing layers never use.
  for (size_t i = 0; i < spec.layers.size(); ++i) {
    if (spec.layers[i].attention.kv_layer < 0) continue;
    for (const char* module : {"k_proj", "v_proj", "k_norm"})
      architecture.ignored_endings.push_back(fmt::format(".layers.{}.self_attn.{}.weight", i, module));
  }
  return architecture;
}

Architecture build_gemma4_unified(const Config& given) {
  given.refuse_if_set({"hidden_size_per_layer_input"});
  return build_gemma4(given.with_defaults(
      R"({"max_position_embeddings": 262144, "sliding_window": 1024, "hidden_size_per_layer_input": 0})"));
}

}  // namespace

extern const Family kGemma4{"gemma4_text", build_gemma4};
extern const Family kGemma4Unified{"gemma4_unified_text", build_gemma4_unified};

}  // namespace lathe
