// llama.cpp's RoPE settings as those of transformers.
#include <algorithm>
#include <cmath>

#include "checkpoints/gguf/config_reader.h"
#include "checkpoints/gguf/rope.h"
#include "models/layers/rope.h"

namespace lathe {
namespace {

double stated_rope_factor(GgufSettings& s) {
  const double factor = s.number("rope.scaling.factor", s.number("rope.scale_linear", 0));
  return factor == 0 || s.text("rope.scaling.type") == "none" ? 1 : factor;
}

Json yarn_of(GgufSettings& s, double factor, int64_t trained_length) {
  Json yarn{{"rope_type", "yarn"}, {"factor", factor}, {"original_max_position_embeddings", trained_length}};
  yarn["beta_fast"] = s.positive("rope.scaling.yarn_beta_fast", 32);
  yarn["beta_slow"] = s.positive("rope.scaling.yarn_beta_slow", 1);
  yarn["truncate"] = s.flag("rope.scaling.yarn_truncate", true);
  s.expect("rope.scaling.yarn_ext_factor", 1);
  const auto weight = [&](double strength) { return 1 + 0.1 * strength * std::log(std::max(factor, 1.0)); };
  const double usual = weight(1) / weight(s.number("rope.scaling.yarn_log_multiplier", 0));
  yarn["attention_factor"] =
      s.positive("rope.scaling.yarn_attn_factor", usual) * s.positive("rope.scaling.attn_factor", 1);
  return yarn;
}

// The file keeps only the divisors of Llama 3's scaling, so the published settings are tried.
std::optional<Json> llama3_of(const std::vector<double>& divisors, double base) {
  Json rope{{"rope_type", "llama3"},   {"factor", std::ranges::max(divisors)},     {"low_freq_factor", 1.0},
            {"high_freq_factor", 4.0}, {"original_max_position_embeddings", 8192}, {"rope_theta", base}};
  const RopeTableOp op =
      read_rope(Config::of(Json{{"rope_parameters", rope}}, ""), 2 * std::ssize(divisors), 8192);
  const auto agree = [](double a, double b) { return std::abs(a - b) <= 1e-5 * b; };
  if (!std::ranges::equal(rope_divisors(op.frequencies, base), divisors, agree)) return {};
  return rope;
}

}  // namespace

double GgufConfigReader::share_of_head(int64_t columns) const {
  const auto whole = static_cast<double>(head_width), share = static_cast<double>(columns) / whole;
  return static_cast<int64_t>(whole * share) == columns ? share : std::nextafter(share, 1.0);
}

Json GgufConfigReader::rope(bool is_partial) {
  GgufSettings& s = settings;
  const int64_t columns = s.count("rope.dimension_count", head_width), pairs = columns / 2;
  if (columns > head_width || columns % 2 != 0)
    s.refuse("rope.dimension_count", "expected an even number up to the width of a head.");
  const std::string type = s.text("rope.scaling.type", "linear");
  if (type != "none" && type != "linear" && type != "yarn" && type != "longrope")
    s.refuse("rope.scaling.type", "Lathe supports none, linear, yarn and longrope.");
  const int64_t trained_length = s.count("rope.scaling.original_context_length", context_length);
  const double base = s.positive("rope.freq_base", 10000), factor = stated_rope_factor(s),
               attention_factor = s.positive("rope.scaling.attn_factor", 1);
  const bool has_divisors = s.has_tensor("rope_freqs.weight"),
             has_two_sets = s.has_tensor("rope_factors_long.weight");

  Json rope{{"rope_type", "default"}};
  if (type == "yarn") {
    rope = yarn_of(s, factor, trained_length);
  } else if (has_divisors || has_two_sets || attention_factor != 1) {
    const auto divisors = [&](const char* own_name) {
      std::vector<double> values = has_two_sets   ? s.take_vector(own_name, pairs)
                                   : has_divisors ? s.take_vector("rope_freqs.weight", pairs)
                                                  : std::vector<double>(pairs, 1);
      for (double& value : values) value *= factor;
      return values;
    };
    const std::vector<double> near = divisors("rope_factors_short.weight");
    const bool may_be_llama3 = !has_two_sets && attention_factor == 1;
    // LongRoPE with the same factors at every length expresses any divisors.
    rope = (may_be_llama3 ? llama3_of(near, base) : std::nullopt)
               .value_or(Json{{"rope_type", "longrope"},
                              {"short_factor", near},
                              {"long_factor", divisors("rope_factors_long.weight")},
                              {"factor", std::max(1.0, static_cast<double>(context_length) /
                                                           static_cast<double>(trained_length))},
                              {"attention_factor", attention_factor},
                              {"original_max_position_embeddings", trained_length}});
  } else if (factor != 1) {
    rope = {{"rope_type", "linear"}, {"factor", factor}};
  }
  rope["rope_theta"] = base;
  if (is_partial || columns != head_width) rope["partial_rotary_factor"] = share_of_head(columns);
  return rope;
}

}  // namespace lathe
