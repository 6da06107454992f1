// A model's defaults for sampling, in both directions.
#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "checkpoints/gguf/gguf_export.h"
#include "checkpoints/gguf/gguf_import.h"
#include "checkpoints/gguf/settings.h"
#include "core/json.h"
#include "core/progress.h"

namespace lathe {
namespace {

constexpr const char* kSamplingPrefix = "general.sampling.";
// In generation_config.json, and in GGUF. top_k is a count, and has the same name in both.
constexpr std::pair<const char*, const char*> kSamplingNumbers[] = {{"temperature", "temp"},
                                                                    {"top_p", "top_p"},
                                                                    {"min_p", "min_p"},
                                                                    {"repetition_penalty", "penalty_repeat"}};

}  // namespace

void add_sampling(GgufFile& file, const Model& model) {
  const Config generation(*model.generation_config, model.name + "/generation_config.json");
  const std::string prefix = kSamplingPrefix;
  // Without do_sample the others are not in force, and GGUF could not say so.
  const bool samples = generation.flag("do_sample", false);
  if (samples && generation.has("top_k")) file.add_count(prefix + "top_k", generation.index("top_k", 0));
  for (const auto& [key, name] : kSamplingNumbers) {
    if (generation.has(key) && (samples || key == std::string_view("repetition_penalty")))
      file.add_real(prefix + name, generation.number(key));
  }
  if (samples && !generation.has("temperature")) file.add_real(prefix + "temp", 1);
  if (generation.is_set("suppress_tokens"))
    file.add_list("tokenizer.ggml.suppress_tokens", generation.ids("suppress_tokens"));
}

Json import_sampling(const GgufContents& contents) {
  GgufSettings s(contents, kSamplingPrefix), tokenizer(contents, "tokenizer.ggml.");
  Json generation = Json::object();
  // llama.cpp takes any number below 1 for "off".
  if (s.has("top_k")) generation["top_k"] = s.find("top_k")->to_json() < 0 ? 0 : s.index("top_k", 0);
  for (const auto& [key, name] : kSamplingNumbers) {
    if (s.has(name)) generation[key] = s.number(name);
  }
  // GGUF has no such switch. A model that says how to sample means to be sampled.
  if (std::ranges::any_of(std::array{"temp", "top_k", "top_p", "min_p"},
                          [&](const char* name) { return s.has(name); }))
    generation["do_sample"] = s.number("temp", 1) > 0;
  for (const char* name : {"mirostat", "xtc_probability"}) {
    if (s.number(name, 0) != 0)
      warn(fmt::format("{} sets {}{}, which Lathe does not apply, so samples may differ from llama.cpp's",
                       contents.path.string(), kSamplingPrefix, name));
  }
  if (tokenizer.has("suppress_tokens")) generation["suppress_tokens"] = tokenizer.ids("suppress_tokens");
  return generation;
}

}  // namespace lathe
