#include "models/layers/rope.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/json.h"

namespace lathe {
namespace {

constexpr double kTwoPi = 2 * std::numbers::pi;

constexpr const char* kPartialKey = "partial_rotary_factor";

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
  double low = pair_with(rope.positive("beta_fast", 32)), high = pair_with(rope.positive("beta_slow", 1));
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

// What every type of RoPE reads.
struct RopeSettings {
  Config rope;
  std::string type_key, type;
  double theta, partial;
  int64_t trained_length;

  RopeSettings(const Config& config, int64_t context_length)
      : rope(config.section(config.is_set("rope_scaling") ? "rope_scaling" : "rope_parameters")),
        type_key(rope.has("rope_type") ? "rope_type" : "type"),
        type(rope.text(type_key, "default")),
        theta(rope.positive("rope_theta", config.positive("rope_theta", 10000))),
        partial(rope.number(kPartialKey, config.number(kPartialKey, 1))),
        trained_length(config.count("original_max_position_embeddings",
                                    rope.count("original_max_position_embeddings", context_length))) {
    if (partial > 1) (rope.has(kPartialKey) ? rope : config).refuse(kPartialKey, "expected at most 1.");
  }

  int64_t part_of(int64_t head_width) const {
    return static_cast<int64_t>(static_cast<double>(head_width) * partial);
  }

  RopeTableOp unscaled(int64_t width) const {
    RopeTableOp op;
    for (int64_t j = 0; j < width; j += 2)
      op.frequencies.push_back(std::pow(theta, -static_cast<double>(j) / static_cast<double>(width)));
    return op;
  }
};

int64_t rotary_width(const Config& config, const RopeSettings& r, int64_t head_width) {
  const int64_t width = r.part_of(head_width);
  if (width == 0 || width % 2 != 0) {
    (r.rope.has(kPartialKey) ? r.rope : config)
        .refuse(kPartialKey, "it must leave an even number of a head's columns to rotate, and at least 2.");
  }
  return width;
}

std::vector<double> divided_by(const Config& rope, const char* key, const std::vector<double>& frequencies) {
  std::vector<double> values = rope.numbers(key);
  if (values.size() != frequencies.size() || std::count(values.begin(), values.end(), 0.0) > 0)
    rope.refuse(key, fmt::format("expected {} numbers above 0.", frequencies.size()));
  for (size_t j = 0; j < values.size(); ++j) values[j] = frequencies[j] / values[j];
  return values;
}

RopeTableOp scaled_rope(const RopeSettings& r, int64_t width, int64_t context_length) {
  const Config& rope = r.rope;
  const auto trained_length = static_cast<double>(r.trained_length);
  RopeTableOp op = r.unscaled(width);
  if (r.type == "linear") {
    scale_frequencies(op, rope.positive("factor"), [](double, double) { return 1.0; });
  } else if (r.type == "llama3") {
    const double low = rope.number("low_freq_factor"), high = rope.number("high_freq_factor");
    scale_frequencies(op, rope.positive("factor"), [&](double, double frequency) {
      return (high - trained_length * frequency / kTwoPi) / (high - low);
    });
  } else if (r.type == "yarn") {
    apply_yarn(op, rope, r.theta,
               rope.positive("factor", static_cast<double>(context_length) / trained_length), trained_length);
  } else if (r.type == "longrope" && rope.has("short_factor") &&
             rope.numbers("short_factor") == rope.numbers("long_factor")) {
    // A divisor for each frequency, at any length. GGUF files hold their scaling in this way.
    op.frequencies = divided_by(rope, "short_factor", op.frequencies);
    op.scale = static_cast<float>(rope.number("attention_factor"));
  } else if (r.type != "default") {
    rope.refuse(r.type_key, "Lathe supports default, linear, llama3 and yarn.");
  }
  return op;
}

}  // namespace

void check_rotary_heads(const Config& config, const Heads& heads) {
  if (heads.width > 0 && heads.width % 2 == 0 && heads.width <= 4096) return;
  config.refuse(config.has("head_dim") ? "head_dim" : "num_attention_heads",
                "rotary positions need heads of an even width, up to 4096.");
}

RopeTableOp read_rope(const Config& config, int64_t head_width, int64_t context_length) {
  const RopeSettings r(config, context_length);
  for (const Config* place : {&config, &r.rope}) {
    if (place->number(kPartialKey, 1) != 1)
      place->refuse(kPartialKey, "this family rotates whole heads only.");
  }
  return scaled_rope(r, head_width, context_length);
}

RopeTableOp read_partial_rope(const Config& config, int64_t head_width, int64_t context_length) {
  const RopeSettings r(config, context_length);
  return scaled_rope(r, rotary_width(config, r, head_width), context_length);
}

RopeTableOp read_longrope(const Config& config, int64_t head_width, int64_t context_length) {
  const RopeSettings r(config, context_length);
  RopeTableOp op = r.unscaled(rotary_width(config, r, head_width));
  if (r.type == "default") return op;
  // The last two are its earlier names.
  if (r.type != "longrope" && r.type != "su" && r.type != "yarn")
    r.rope.refuse(r.type_key, "this family has default and longrope.");
  op.long_frequencies = divided_by(r.rope, "long_factor", op.frequencies);
  op.frequencies = divided_by(r.rope, "short_factor", op.frequencies);
  op.short_length = r.trained_length;
  if (r.trained_length < 2) config.refuse("original_max_position_embeddings", "expected at least 2.");
  const auto trained_length = static_cast<double>(r.trained_length);
  const double factor = r.rope.number("factor", static_cast<double>(context_length) / trained_length);
  op.scale = static_cast<float>(r.rope.number(
      "attention_factor", factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(trained_length))));
  return op;
}

RopeTableOp read_rope_of_kind(const Config& config, const std::string& kind, const std::string& theta_key,
                              int64_t head_width, int64_t context_length) {
  const Config kinds = config.section("rope_parameters");
  for (const std::string& key : kinds.keys()) {
    if (key != "full_attention" && key != "sliding_attention")
      kinds.refuse(key, "expected only the sections full_attention and sliding_attention.");
  }
  Json section = kinds.section(kind).json();
  if (kind == "full_attention") section.update(config.section("rope_scaling").json());
  section.erase("truncate");  // transformers does not look for it here
  Json flat{{"rope_parameters", section}, {"rope_theta", config.positive(theta_key)}};
  if (config.has(kPartialKey)) flat[kPartialKey] = config.number(kPartialKey);
  const Config one(flat, config.file() + ": " + kind);
  const RopeSettings r(one, context_length);
  if (r.type != "proportional") return read_rope(one, head_width, context_length);
  // The pairs are those of a whole head, and the slow ones stand still.
  RopeTableOp op = r.unscaled(head_width);
  scale_frequencies(op, r.rope.positive("factor", 1), [](double, double) { return 1.0; });
  std::fill(op.frequencies.begin() + r.part_of(head_width) / 2, op.frequencies.end(), 0.0);
  return op;
}

}  // namespace lathe
