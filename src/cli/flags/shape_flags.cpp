#include "cli/flags/shape_flags.h"

#include "cli/flags/shared_flags.h"
#include "core/error.h"

namespace lathe::cli {
namespace {

constexpr const char* kSizes = "A new model's sizes";
constexpr const char* kParts = "Its parts (defaults: llama's / gpt's)";

}  // namespace

void add_shape_flags(Flags& flags, Shape& s) {
  flags.group(kSizes);
  flags.choice("--arch", s.arch, {{"llama", "llama"}, {"gpt", "gpt"}, {"lstm", "lstm"}},
               "Decides the parts (default: llama)");
  flags.add("--layers", s.layers, {1, 4096}, "Blocks");
  flags.add("--hidden", s.hidden, {1, 1 << 20}, "Width");
  flags.add("--heads", s.heads, kSize, "Attention heads (default: heads of 64)");
  flags.add("--kv-heads", s.kv_heads, kSize, "Key and value heads (default: as many)");
  flags.add("--head-width", s.head_width, {1, 4096}, "Width of a head (default: the heads fill the width)");
  flags.add("--ffn", s.ffn, kSize, "Feed-forward width (default: 8/3 of the width if gated, else 4 times)");
  flags.add("--vocab-size", s.vocabulary, kSize, "Tokens (default: the tokenizer's, or the corpus's)");
  flags.add("--max-positions", s.context_length, kSize, "The longest sequence (default: --seq)");

  flags.group(kParts);
  flags.choice<std::optional<NormKind>, NormKind>(
      "--norm", s.norm, {{"rmsnorm", NormKind::rms}, {"layernorm", NormKind::layer}}, "rmsnorm / layernorm");
  flags.add("--norm-eps", s.norm_epsilon, kAboveZero, "Added to the variance");
  flags.choice<std::optional<ActivationOp>, ActivationOp>("--activation", s.activation,
                                                          {{"swiglu", {Activation::silu, true}},
                                                           {"geglu", {Activation::gelu, true}},
                                                           {"reglu", {Activation::relu, true}},
                                                           {"gelu-tanh", {Activation::gelu_tanh}},
                                                           {"gelu", {Activation::gelu}},
                                                           {"relu", {Activation::relu}},
                                                           {"silu", {Activation::silu}}},
                                                          "swiglu / gelu-tanh");
  flags.choice<std::optional<Positions>, Positions>(
      "--positions", s.positions,
      {{"rope", Positions::rope}, {"learned", Positions::learned}, {"none", Positions::none}},
      "rope / learned");
  flags.add("--rope-base", s.rope_theta, {1, 1e15}, "RoPE's theta");
  flags.add("--rope-share", s.rope_share, {kAboveZero.least, 1}, "The share of each head that turns");
  const std::vector<std::pair<std::string, bool>> answers{{"no", false}, {"yes", true}};
  flags.choice("--biases", s.biases, answers, "In the linear layers: no / yes", "yes");
  flags.choice("--tied-head", s.tied, answers, "The head is the embedding (default: yes)", "yes");
  flags.add("--dropout", s.dropout, kBelowOne, "Of the embeddings, and of what each block adds (default: 0)");
  flags.add("--attention-dropout", s.attention_dropout, kBelowOne, "Of attention's weights (default: 0)");
  flags.add("--init-std", s.init_std, kAboveZero, "Deviation of the initial weights");
}

void resolve_shape_flags(const Flags& flags, const Shape& shape, PretrainOptions& options) {
  flags.only_if(shape.arch != "lstm",
                {"--heads", "--kv-heads", "--head-width", "--ffn", "--max-positions", "--norm", "--norm-eps",
                 "--activation", "--positions", "--rope-base", "--rope-share", "--biases", "--tied-head",
                 "--attention-dropout", "--init-std"},
                "with --arch lstm");
  for (const char* group : {kSizes, kParts}) {
    for (const std::string& flag : flags.given_in(group)) {
      if (!options.model.empty() || !options.preset.empty()) {
        fail_input("describe the model in one way: {} says what it is, so leave out {}.",
                   options.model.empty() ? "--shape" : "--model", flag);
      }
      options.shape = shape;
    }
  }
}

}  // namespace lathe::cli
