#include "models/registry.h"

#include <fmt/ranges.h>

#include <vector>

#include "core/json.h"
#include "models/quantization_config.h"
#include "models/wrappers.h"

namespace lathe {

#define LATHE_FAMILY(name) extern const Family name;
#include "models/families/list.inc"
#undef LATHE_FAMILY

namespace {

constexpr const Family* kFamilies[] = {
#define LATHE_FAMILY(name) &(name),
#include "models/families/list.inc"
#undef LATHE_FAMILY
};

// "a, b and c". Lathe's own types are left out, as no user writes their configs.
std::string family_names() {
  std::vector<std::string_view> names;
  for (const Family* family : kFamilies) {
    if (!family->model_type.starts_with("lathe_")) names.push_back(family->model_type);
  }
  return fmt::format("{} and {}", fmt::join(names.begin(), names.end() - 1, ", "), names.back());
}

Architecture read_text_model(const Config& config) {
  read_quantization_config(config);  // for its refusals
  // With "vision", only the tokens of an image see ahead.
  if (config.json().value("use_bidirectional_attention", Json()) != "vision")
    config.refuse_if_set({"use_bidirectional_attention"});
  config.refuse_if_set({"add_cross_attention", "pruned_heads"});
  if (!config.flag("is_causal", true)) config.refuse("is_causal", "Lathe runs causal models only.");
  const std::string type = config.text("model_type");
  if (!type.starts_with("gemma4")) config.refuse_if_set({"per_layer_config"});
  for (const Family* family : kFamilies) {
    if (family->model_type != type) continue;
    Architecture architecture = family->build(config);
    architecture.family = family;
    return architecture;
  }
  config.refuse("model_type", fmt::format("Lathe supports {}.", family_names()));
}

}  // namespace

Architecture read_architecture(const Config& config) {
  Architecture architecture = read_text_model(text_config(config));
  if (is_wrapper(config)) {
    read_quantization_config(config);  // for its refusals
    wrap(architecture, config);
  }
  return architecture;
}

}  // namespace lathe
