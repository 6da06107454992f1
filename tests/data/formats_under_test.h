#pragma once

#include <string>

#include "core/json.h"
#include "data/examples/prompts.h"
#include "support/files.h"

namespace lathe {

// A tokenizer in Llama 2's manner: it adds a BOS and a leading space, and merges a space into the next word.
inline std::shared_ptr<const Tokenizer> llama_like_tokenizer(bool adds_eos = false) {
  Json json = Json::parse(R"({
    "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
    "post_processor": {"type": "TemplateProcessing",
      "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
      "special_tokens": {"<s>": {"id": "<s>", "ids": [0]}, "</s>": {"id": "</s>", "ids": [1]}}},
    "decoder": {"type": "Sequence", "decoders": [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
      {"type": "ByteFallback"}, {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
    "model": {"type": "BPE", "byte_fallback": true,
      "merges": [["▁", "Y"], ["e", "s"], ["▁Y", "es"], ["a", "a"], ["aa", "aa"], ["▁", "a"]]}})");
  if (adds_eos)
    json["post_processor"]["single"].push_back({{"SpecialToken", {{"id", "</s>"}, {"type_id", 0}}}});
  Json vocab = Json::object();
  const auto add = [&](const std::string& token) { vocab.emplace(token, vocab.size()); };
  for (const char* token : {"<s>", "</s>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"}) {
    json["added_tokens"].push_back(
        {{"id", vocab.size()}, {"content", token}, {"special", true}, {"normalized", false}});
    add(token);
  }
  for (const char high : std::string_view("0123456789ABCDEF")) {
    for (const char low : std::string_view("0123456789ABCDEF")) add(std::string("<0x") + high + low + ">");
  }
  for (char c = '!'; c <= '~'; ++c) add({c});
  for (const char* token : {"▁", "▁Y", "es", "▁Yes", "aa", "aaaa", "▁a"}) add(token);
  json["model"]["vocab"] = vocab;
  const TempFolder folder;
  folder.write("tokenizer.json", json.dump());
  folder.write("tokenizer_config.json", R"({"bos_token": "<s>", "eos_token": "</s>"})");
  return Tokenizer::load(folder.path());
}

// Turns in Llama 3's manner, with no generation markers.
constexpr const char* kHeaderTemplate =
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>{{ '\\n\\n' + "
    "m.content }}"
    "<|eot_id|>{% endfor %}{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>{{ "
    "'\\n\\n' }}"
    "{% endif %}";

// Its answer marker ends in a space, which merges into the answer's first word.
constexpr const char* kMarkerTemplate =
    "{{ bos_token }}{% if tools %}T{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{% if m.role == 'assistant' %}A: {{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor "
    "%}</s>"
    "{% else %}U: {{ m.content }};{% endif %}{% endfor %}{% if add_generation_prompt %}A: {% endif %}";

inline TextFormat base_format() {
  static const auto tokenizer = llama_like_tokenizer();
  return {.tokenizer = tokenizer, .end_of_text = tokenizer->eos()};
}

inline TextFormat chat_format(const char* source) {
  TextFormat format = base_format();
  format.chat = ChatTemplate(source, {{"bos_token", "<s>"}, {"eos_token", "</s>"}}, "template");
  return format;
}

inline std::string spelled(const std::vector<TokenId>& ids, const std::vector<bool>& trained = {}) {
  std::string text;
  bool inside = false;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (!trained.empty() && trained.at(i) != inside) text += (inside = !inside) ? "«" : "»";
    text += base_format().tokenizer->token_bytes(ids[i], false);
  }
  return inside ? text + "»" : text;
}

// The text, with what is trained between « and ».
inline std::string spelled(const Example& example) { return spelled(example.ids, example.trained); }

}  // namespace lathe
