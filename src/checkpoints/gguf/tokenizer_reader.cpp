#include <algorithm>
#include <cmath>

#include "checkpoints/gguf/end_tokens.h"
#include "checkpoints/gguf/gguf_import.h"
#include "checkpoints/gguf/settings.h"
#include "core/ascii.h"
#include "core/error.h"
#include "core/json.h"
#include "text/tokenizer/gguf_pre_tokenizers.h"
#include "text/tokenizer/gguf_vocabulary.h"
#include "text/utf8.h"

namespace lathe {
namespace {

std::vector<std::string_view> required_texts(GgufSettings& s, const char* name) {
  auto texts = s.has(name) ? s.find(name)->texts() : std::nullopt;
  if (!texts) s.refuse(name, "expected a list of texts.");
  for (const std::string_view text : *texts) {
    if (find_invalid_utf8(text)) s.refuse(name, "one of them is not UTF-8. Convert the model again.");
  }
  return *std::move(texts);
}

std::vector<double> for_each_token(GgufSettings& s, const char* name, size_t tokens, double fallback) {
  auto numbers = s.has(name) ? s.find(name)->numbers() : std::vector<double>(tokens, fallback);
  if (!numbers || numbers->size() < tokens ||
      std::ranges::any_of(*numbers, [](double number) { return std::isnan(number); }))
    s.refuse(name, fmt::format("expected a number for each of the {} tokens.", tokens));
  return *std::move(numbers);
}

void import_tokens(GgufSettings& s, GgufVocabulary& vocabulary) {
  const std::vector<std::string_view> spellings = required_texts(s, "tokens");
  const std::vector<double> kinds = for_each_token(s, "token_type", spellings.size(), 1),
                            scores = for_each_token(s, "scores", spellings.size(), 0);
  auto& tokens = vocabulary.tokens;
  tokens.reserve(spellings.size());
  for (size_t id = 0; id < spellings.size(); ++id) {
    if (kinds[id] < 0 || kinds[id] > 6) s.refuse("token_type", "expected numbers from 0 to 6.");
    // llama.cpp gives an empty token the same name.
    tokens.push_back({spellings[id].empty() ? fmt::format("[EMPTY_{}]", id) : std::string(spellings[id]),
                      static_cast<TokenKind>(std::max(static_cast<int>(kinds[id]), 1)),
                      static_cast<float>(std::clamp(scores[id], -1e38, 1e38))});
  }
  // Converters fill the embedding's spare rows with these.
  while (!tokens.empty() && tokens.back().kind == TokenKind::unused &&
         tokens.back().spelling.starts_with("[PAD"))
    tokens.pop_back();
  if (tokens.empty()) s.refuse("tokens", "expected at least one.");
}

// llama.cpp takes an id outside the vocabulary for none, and files use that.
std::optional<TokenId> special_id(GgufSettings& s, const GgufVocabulary& vocabulary, const std::string& role,
                                  std::optional<TokenId> fallback = {}) {
  const GgufValue* value = s.find(role + "_token_id");
  const Json id = value ? value->to_json() : Json(fallback.value_or(-1));
  if (!id.is_number_integer()) s.refuse(role + "_token_id", "expected a token id.");
  const auto number = id.get<int64_t>();
  if (number < 0 || number >= std::ssize(vocabulary.tokens)) return {};
  return static_cast<TokenId>(number);
}

void import_sentencepiece(GgufSettings& s, GgufVocabulary& vocabulary) {
  const std::string scheme =
      s.text("metaspace.prepend_scheme", s.flag("add_space_prefix", true) ? "always" : "never");
  if (!is_one_of(scheme, {"never", "first", "always"}))
    s.refuse("metaspace.prepend_scheme", "expected never, first or always.");
  vocabulary.adds_space = scheme != "never";
  vocabulary.adds_space_after_special = scheme == "always";
  vocabulary.adds_bos = true;
  s.ignore({"pre", "merges"});
  s.expect("normalizer.nfc", false);
}

void import_merges(GgufSettings& s, GgufVocabulary& vocabulary, bool is_gemma4) {
  vocabulary.pre_tokenizer = is_gemma4 ? std::string(kGemma4PreTokenizer) : s.text("pre");
  const GgufPreTokenizer* rule = find_gguf_pre_tokenizer(vocabulary.pre_tokenizer);
  if (!rule && vocabulary.pre_tokenizer != kGemma4PreTokenizer) {
    s.refuse("pre", fmt::format("Lathe knows the pre-tokenizers {}. Use the original model.",
                                gguf_pre_tokenizer_names()));
  }
  vocabulary.adds_bos = !rule || rule->adds_bos;
  vocabulary.composes = s.flag("normalizer.nfc", false);
  s.ignore({"pre", "add_space_prefix"});  // llama.cpp's BPE adds none
  s.expect("metaspace.prepend_scheme", "never");
  const std::vector<std::string_view> merges = required_texts(s, "merges");
  vocabulary.merges.assign(merges.begin(), merges.end());
}

void import_templates(const GgufContents& contents, GgufVocabulary& vocabulary) {
  GgufSettings s(contents, "tokenizer.");
  for (const auto& [name, key] :
       {std::pair{"default", "chat_template"}, {"tool_use", "chat_template.tool_use"}}) {
    if (!s.has(key)) continue;
    const std::string& source = vocabulary.chat_templates[name] = s.text(key);
    if (find_invalid_utf8(source)) s.refuse(key, "it is not UTF-8. Convert the model again.");
  }
}

std::vector<TokenId> import_stop_tokens(GgufSettings& s, const GgufVocabulary& vocabulary,
                                        const Tokenizer& tokenizer) {
  std::vector<TokenId> ids;
  const auto add = [&](std::optional<TokenId> id) {
    if (id && *id < std::ssize(vocabulary.tokens) && std::ranges::count(ids, *id) == 0) ids.push_back(*id);
  };
  add(vocabulary.eos);
  for (const TokenId id : s.ids("eos_token_ids")) add(id);
  for (const char* role : {"eot", "eom"}) add(special_id(s, vocabulary, role));
  if (s.has("eos_token_ids")) return ids;  // it lists them all
  for (const std::string_view spelling : kGgufEndSpellings) {
    // In gpt-oss this ends a message, and the answer may go on.
    if (spelling == "<|end|>" && tokenizer.find("<|return|>")) continue;
    const std::optional<TokenId> id = tokenizer.find(spelling);
    const TokenKind kind = id ? vocabulary.tokens.at(*id).kind : TokenKind::normal;
    if (kind == TokenKind::control || (kind == TokenKind::user_defined && spelling != "</s>")) add(id);
  }
  return ids;
}

}  // namespace

GgufText import_text(const GgufContents& contents) {
  GgufSettings s(contents, "tokenizer.ggml.");
  const std::string model = s.text("model", "none");
  if (is_one_of(model, {"none", "no_vocab"})) return {};
  if (!is_one_of(model, {"llama", "gpt2", "gemma4"}))
    s.refuse("model", "Lathe reads the tokenizers llama, gpt2 and gemma4.");
  const bool is_sentencepiece = model == "llama";
  GgufVocabulary vocabulary;
  import_tokens(s, vocabulary);
  is_sentencepiece ? import_sentencepiece(s, vocabulary) : import_merges(s, vocabulary, model == "gemma4");
  const auto usual = [&](TokenId id) { return is_sentencepiece ? std::optional(id) : std::nullopt; };
  vocabulary.unknown = special_id(s, vocabulary, "unknown", usual(0));
  vocabulary.bos = special_id(s, vocabulary, "bos", usual(1));
  vocabulary.eos = special_id(s, vocabulary, "eos", usual(2));
  vocabulary.padding = special_id(s, vocabulary, "padding");
  // Early files of Gemma 4 say false by mistake, and llama.cpp overrides that too.
  vocabulary.adds_bos = s.flag("add_bos_token", vocabulary.adds_bos) || model == "gemma4";
  vocabulary.adds_eos = s.flag("add_eos_token", false);
  // GGUF has no key for this, so llama.cpp also goes by the name.
  const std::string name = lower_case(GgufSettings(contents, "general.").text("name"));
  vocabulary.strips_after_special = name.find("phi-3") != name.npos || name.find("phi3") != name.npos;
  import_templates(contents, vocabulary);

  FileSet settings = gguf_tokenizer_settings(vocabulary, contents.path);
  GgufText text{.padding = vocabulary.padding};
  text.format.chat = ChatTemplate::load(settings);
  text.format.tokenizer = tokenizer_of(vocabulary, std::move(settings));
  text.format.end_of_text = text.format.tokenizer->eos();
  text.stop_tokens = import_stop_tokens(s, vocabulary, *text.format.tokenizer);

  for (const char* key : {"normalizer.lowercase", "normalizer.strip_accents"}) s.expect(key, false);
  // llama.cpp uses these only for other kinds of tokenizer, or not to encode.
  s.ignore({"clean_spaces", "remove_extra_whitespaces", "add_sep_token", "token_type_count",
            "suppress_tokens", "precompiled_charsmap", "add_padding_token", "add_unknown_token"});
  for (const auto& entry : contents.metadata) {
    constexpr std::string_view kPrefix = "tokenizer.ggml.";
    if (entry.first.starts_with(kPrefix) && entry.first.ends_with("_token_id"))
      s.find(entry.first.substr(kPrefix.size()));
  }
  s.refuse_unread();
  return text;
}

}  // namespace lathe
