#include "models/layers/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace lathe {
namespace {

constexpr double kTwoPi = 2 * std::numbers::pi;

double positive(const Config& config, const std::string& key, std::optional<double> fallback = {}) {
  const double value = config.number(key, fallback);
  if (value == 0) config.refuse(key, "expected a number above 0.");
  return value;
}

// Slows each frequency by `factor`, to the degree in [0, 1] that share(index, frequency) gives.
template <class Share>
void scale_frequencies(RopeTableOp& op, double factor, Share share) {
  for (size_t i = 0; i < op.frequencies.size(); ++i) {
    double& frequency = op.frequencies[i];
    frequency = std::lerp(frequency, frequency / factor,
                          std::clamp(share(static_cast<double>(i), frequency), 0.0, 1.0));
  }
}

void apply_yarn(RopeTableOp& op, const Config& rope, double theta, double factor, double trained_length) {
  const double width = 2.0 * static_cast<double>(op.frequencies.size());
  // The pair that rotates this many times over the length that the model was trained at.
  const auto pair_with = [&](double rotations) {
    return width * std::log(trained_length / (kTwoPi * rotations)) / (2 * std::log(theta));
  };
  double low = pair_with(positive(rope, "beta_fast", 32)), high = pair_with(positive(rope, "beta_slow", 1));
  if (rope.flag("truncate", true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, width - 1);
  scale_frequencies(op, factor,
                    [&](double i, double) { return (i - low) / (high == low ? 0.001 : high - low); });

  const auto weight = [&](double strength) {
    return factor <= 1 ? 1 : 1 + 0.1 * strength * std::log(factor);
  };
  const bool both = rope.is_set("mscale") && rope.is_set("mscale_all_dim");
  op.scale = static_cast<float>(
      rope.number("attention_factor",
                  both ? weight(rope.number("mscale")) / weight(rope.number("mscale_all_dim")) : weight(1)));
}

}  // namespace

void check_rotary_heads(const Config& config, const Heads& heads) {
  if (heads.width > 0 && heads.width % 2 == 0 && heads.width <= 4096) return;
  config.refuse(config.has("head_dim") ? "head_dim" : "num_attention_heads",
                "rotary positions need heads of an even width, up to 4096.");
}

RopeTableOp read_rope(const Config& config, int64_t head_width, int64_t context_length) {
  const Config rope = config.section(config.is_set("rope_scaling") ? "rope_scaling" : "rope_parameters");
  for (const Config* place : {&config, &rope}) {
    if (place->number("partial_rotary_factor", 1) != 1)
      place->refuse("partial_rotary_factor", "Lathe rotates whole heads only.");
  }
  const double theta = positive(rope, "rope_theta", positive(config, "rope_theta", 10000));
  RopeTableOp op;
  for (int64_t j = 0; j < head_width; j += 2)
    op.frequencies.push_back(std::pow(theta, -static_cast<double>(j) / static_cast<double>(head_width)));

  const char* type_key = rope.has("rope_type") ? "rope_type" : "type";
  const std::string type = rope.text(type_key, "default");
  const char* length_key = "original_max_position_embeddings";
  const auto trained_length =
      static_cast<double>(config.count(length_key, rope.count(length_key, context_length)));
  if (type == "linear") {
    scale_frequencies(op, positive(rope, "factor"), [](double, double) { return 1.0; });
  } else if (type == "llama3") {
    const double low = rope.number("low_freq_factor"), high = rope.number("high_freq_factor");
    scale_frequencies(op, positive(rope, "factor"), [&](double, double frequency) {
      return (high - trained_length * frequency / kTwoPi) / (high - low);
    });
  } else if (type == "yarn") {
    apply_yarn(op, rope, theta,
               positive(rope, "factor", static_cast<double>(context_length) / trained_length),
               trained_length);
  } else if (type != "default") {
    rope.refuse(type_key, "Lathe supports default, linear, llama3 and yarn.");
  }
  return op;
}

}  // namespace lathe
