#include "text/tokenizer/gguf_pre_tokenizers.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "text/tokenizer/stages/word_patterns.h"
#include "text/utf8.h"

namespace lathe {

std::span<const GgufPreTokenizer> gguf_pre_tokenizers() {
  static const std::string kLlama3 = replace_all(kQwen2Words, R"(|\p{N}|)", R"(|\p{N}{1,3}|)");
  static const GgufPreTokenizer kRules[] = {
      {{"gpt-2", "phi-2", "mpt", "olmo", "gigachat", "mellum", "trillion", "granite-docling"},
       {std::string(kGpt2Words)}},
      {{"smollm", "starcoder", "refact", "command-r", "exaone", "minerva-7b"},
       {R"(\p{N})", std::string(kGpt2Words)}},
      {{"qwen2", "deepseek-r1-qwen", "stablelm2", "megrez"}, {std::string(kQwen2Words)}},
      {{"llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"}, {kLlama3}, true, true},
      {{"smaug-bpe", "dbrx"}, {kLlama3}},
      {{"tekken", "pixtral"}, {std::string(kTekkenWords)}, true, true},
      {{"qwen35"}, {std::string(kQwen35Words)}},
      {{"gpt-4o", "llama4"}, {std::string(kO200kWords)}}};
  return kRules;
}

const GgufPreTokenizer* find_gguf_pre_tokenizer(std::string_view name) {
  for (const GgufPreTokenizer& rule : gguf_pre_tokenizers()) {
    if (std::ranges::count(rule.names, name) > 0) return &rule;
  }
  return nullptr;
}

std::string gguf_pre_tokenizer_names() {
  std::string names;
  for (const GgufPreTokenizer& rule : gguf_pre_tokenizers())
    names += fmt::format("{}, ", fmt::join(rule.names, ", "));
  return names.append(kGemma4PreTokenizer);
}

}  // namespace lathe
