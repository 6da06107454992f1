// Mistral is LLaMA with sliding-window attention and no biases.
#include <utility>

#include "models/families/llama.h"

namespace lathe {
namespace {

Architecture build_mistral(const Config& config) {
  DecoderSpec spec = read_llama_spec(config, {.key_value = 8});
  read_sliding_windows(config, 0, spec);
  return build_llama_like(std::move(spec));
}

}  // namespace

extern const Family kMistral{"mistral", build_mistral};

}  // namespace lathe
