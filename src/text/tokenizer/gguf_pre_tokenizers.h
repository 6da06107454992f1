#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

// How llama.cpp's byte-level tokenizers cut a text into words, by the value of tokenizer.ggml.pre.
namespace lathe {

struct GgufPreTokenizer {
  std::vector<std::string_view> names;  // Lathe writes the first
  std::vector<std::string> patterns;    // applied in turn
  bool ignores_merges = false;          // a word that is in the vocabulary is one token
  bool adds_bos = false;                // unless the file says
};

// Gemma 4's BPE is not byte-level: it merges characters, with a mark for each space.
inline constexpr std::string_view kGemma4PreTokenizer = "gemma4";

std::span<const GgufPreTokenizer> gguf_pre_tokenizers();
// Null for an unknown name.
const GgufPreTokenizer* find_gguf_pre_tokenizer(std::string_view name);
std::string gguf_pre_tokenizer_names();

}  // namespace lathe
