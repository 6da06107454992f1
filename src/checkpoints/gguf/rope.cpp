#include "checkpoints/gguf/rope.h"

#include <algorithm>
#include <cmath>

#include "core/json.h"
#include "core/progress.h"
#include "models/layers/rope.h"

namespace lathe {
namespace {

bool nearly_equal(double a, double b) { return std::abs(a - b) <= 1e-6 * std::abs(b); }

const char* rope_key(const Config& config) {
  return config.is_set("rope_scaling") ? "rope_scaling" : "rope_parameters";
}

Config rope_section(const Config& config) {
  const Config all = config.section(rope_key(config));
  return all.has("full_attention") ? all.section("full_attention") : all;
}

// The base, if each frequency is the same share of the one before. They are without scaling or with linear.
std::optional<double> geometric_base(const std::vector<double>& frequencies) {
  if (frequencies.size() == 1) return 10000;
  const double ratio = frequencies[0] / frequencies[1];
  for (size_t j = 1; j < frequencies.size(); ++j) {
    if (!nearly_equal(frequencies[j] * ratio, frequencies[j - 1])) return {};
  }
  return std::pow(ratio, frequencies.size());
}

// Each family has a default of its own, so what is built on this value is checked against the table.
double stated_base(const GgufNetwork& network) {
  return rope_section(network.config).number("rope_theta", network.config.number("rope_theta", 10000));
}

void add_rope_basics(const GgufNetwork& network, double base, double attention_factor) {
  network.add_count("rope.dimension_count", 2 * std::ssize(network.spec.rope->frequencies));
  network.add_real("rope.freq_base", base);
  if (!nearly_equal(attention_factor, 1)) network.add_real("rope.scaling.attn_factor", attention_factor);
}

void add_scaling(const GgufNetwork& network, const std::string& type, double factor) {
  network.file.add_text(network.key("rope.scaling.type"), type);
  network.add_real("rope.scaling.factor", factor);
}

// False if llama.cpp's YaRN does not give the model's frequencies.
bool add_usual_yarn(const GgufNetwork& network, const RopeSupport& support) {
  const RopeTableOp& op = *network.spec.rope;
  const Config rope = rope_section(network.config);
  const double factor = rope.number("factor", 0), base = stated_base(network);
  if (rope.text("rope_type", rope.text("type")) != "yarn" || factor < 1) return false;
  const char* length_key = "original_max_position_embeddings";
  const int64_t length =
      support.original_length > 0
          ? support.original_length
          : network.config.count(length_key, rope.count(length_key, network.spec.context_length));
  const auto matches = [&](bool truncate) {
    const Json usual{{"rope_type", "yarn"},
                     {"rope_theta", base},
                     {"factor", factor},
                     {length_key, length},
                     {"truncate", truncate}};
    const RopeTableOp theirs = read_rope(Config::of(Json{{"rope_parameters", usual}}, network.config.file()),
                                         2 * std::ssize(op.frequencies), network.spec.context_length);
    return std::ranges::equal(theirs.frequencies, op.frequencies, nearly_equal);
  };
  if (!matches(true)) {
    if (!support.untruncated || !matches(false)) return false;
    warn("llama.cpp ignores YaRN's \"truncate\": false, so some of its RoPE frequencies differ a little.");
    network.file.add_flag(network.key("rope.scaling.yarn_truncate"), false);
  }
  // llama.cpp applies YaRN's usual attention factor itself.
  add_rope_basics(network, base, op.scale / (1 + 0.1 * std::log(factor)));
  add_scaling(network, "yarn", factor);
  if (support.original_length == 0) network.add_count("rope.scaling.original_context_length", length);
  return true;
}

}  // namespace

double add_rope(const GgufNetwork& network, const RopeSupport& support) {
  if (network.is_loading) return stated_base(network);
  const RopeTableOp& op = *network.spec.rope;
  if (support.original_length > 0)
    network.add_count("rope.scaling.original_context_length", support.original_length);
  if (add_usual_yarn(network, support)) return stated_base(network);
  if (const auto base = geometric_base(op.frequencies)) {
    add_rope_basics(network, *base, op.scale);
    if (op.frequencies[0] != 1) add_scaling(network, "linear", 1 / op.frequencies[0]);
    return *base;
  }
  if (!support.divisors)
    network.refuse(rope_key(network.config), "scales this family's positions only by linear and usual yarn");
  const double base = add_rope_for_divisors(network);
  network.add_vector("rope_freqs.weight", rope_divisors(op.frequencies, base));
  return base;
}

double unscaled_base(const GgufNetwork& network, const RopeTableOp& op) {
  const auto base = geometric_base(op.frequencies);
  if (!base || op.frequencies[0] != 1 || op.scale != 1)
    network.refuse("rope_parameters", "does not scale the positions of this family's sliding layers");
  return *base;
}

double add_rope_for_divisors(const GgufNetwork& network) {
  const double base = stated_base(network);
  add_rope_basics(network, base, network.spec.rope->scale);
  return base;
}

std::vector<float> rope_divisors(const std::vector<double>& frequencies, double base) {
  constexpr double kNeverTurns = 1e30;
  std::vector<float> divisors;
  for (const double frequency : frequencies) {
    const double share = static_cast<double>(divisors.size()) / static_cast<double>(frequencies.size());
    divisors.push_back(static_cast<float>(frequency == 0 ? kNeverTurns : std::pow(base, -share) / frequency));
  }
  return divisors;
}

}  // namespace lathe
