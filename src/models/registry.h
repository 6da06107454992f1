#pragma once

#include <span>
#include <string_view>

#include "models/architecture.h"
#include "models/config.h"
#include "models/description.h"

namespace lathe {

// A module of a Hugging Face checkpoint, by how its name ends, and GGUF's name for it.
struct GgufName {
  std::string_view module_ending, gguf;
};

// How llama.cpp runs a family.
struct GgufFamily {
  std::string_view architecture;  // empty if Lathe cannot export the family
  std::span<const GgufName> names;
  // Refuses settings that llama.cpp would run differently. May be null.
  void (*check)(const Config& config, const DecoderSpec& spec) = nullptr;
  bool interleaves_rope = false;  // it rotates neighbouring channels together, and not a head's two halves
  bool reads_rope_freqs = false;  // it takes any RoPE scaling, as a tensor of divisors
};

struct Family {
  std::string_view model_type;  // in config.json
  // Refuses, by name, any setting that would change the result and is not supported.
  Architecture (*build)(const Config& config);
  GgufFamily gguf;
};

// Builds the model with the family that its "model_type" names.
Architecture read_architecture(const Config& config);

// Refuses a config because of what llama.cpp does, such as "always scales attention".
[[noreturn]] void refuse_for_gguf(const Config& config, const std::string& key, std::string_view behaviour);
// Lists the families that have a GgufFamily.
[[noreturn]] void refuse_family_for_gguf(const Config& config);

}  // namespace lathe
