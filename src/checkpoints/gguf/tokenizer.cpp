#include <algorithm>

#include "checkpoints/gguf/end_tokens.h"
#include "checkpoints/gguf/gguf_export.h"
#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "models/end_of_turn.h"
#include "models/wrappers.h"
#include "text/tokenizer/gguf_vocabulary.h"
#include "text/tokenizer/stages/stage.h"

namespace lathe {
namespace {

std::string key(const char* name) { return std::string("tokenizer.ggml.") + name; }

// llama.cpp wants a token for each row of the embedding, and all of them different.
void add_tokens(GgufFile& file, const Model& model, const GgufVocabulary& vocabulary) {
  std::vector<GgufVocabulary::Token> tokens = vocabulary.tokens;
  tokens.resize(model.architecture.vocabulary());
  std::vector<std::string> spellings;
  std::vector<int32_t> kinds;
  std::vector<float> scores;
  for (auto& [spelling, kind, score] : tokens) {
    if (spelling.empty()) {
      spelling = fmt::format("[PAD{}]", spellings.size());
      while (model.text.tokenizer->find(spelling)) spelling += '_';
    }
    spellings.push_back(std::move(spelling));
    kinds.push_back(static_cast<int32_t>(kind));
    scores.push_back(score);
  }
  file.add_list(key("tokens"), spellings);
  file.add_list(key("token_type"), kinds);
  vocabulary.pre_tokenizer.empty() ? file.add_list(key("scores"), scores)
                                   : file.add_list(key("merges"), vocabulary.merges);
}

// After EOS, which is the first of `ends`, llama.cpp has room for the end of a turn and for one more.
void add_other_ends(GgufFile& file, const Model& model, const GgufVocabulary& vocabulary,
                    const std::vector<TokenId>& ends) {
  if (ends.empty()) return;
  TokenId turn = end_of_turn(model.text).value_or(-1);
  if (std::ranges::count(ends, turn) == 0) turn = -1;
  std::vector<TokenId> rest;
  for (const TokenId id : ends) {
    const bool is_known = id < std::ssize(vocabulary.tokens) &&
                          std::ranges::count(kGgufEndSpellings, vocabulary.tokens[id].spelling) > 0;
    if (id != ends.front() && id != turn && !is_known) rest.push_back(id);
  }
  if (rest.size() > 1 && (turn < 0 || turn == ends.front())) {
    turn = rest.back();
    rest.pop_back();
  }
  if (turn >= 0) file.add_count(key("eot_token_id"), turn);
  if (!rest.empty()) file.add_count(key("eom_token_id"), rest.front());
  if (rest.size() > 1)
    warn(fmt::format("llama.cpp may run past {} of the end tokens: it has room for three.", rest.size() - 1));
}

void add_special_ids(GgufFile& file, const Model& model, const GgufVocabulary& vocabulary) {
  const auto fits = [&](TokenId id) { return id >= 0 && id < model.architecture.vocabulary(); };
  const auto add_id = [&](const char* name, std::optional<TokenId> id) {
    if (id && fits(*id)) file.add_count(key(name), *id);
  };
  const AddedIds around = ids_around_text(model);
  std::vector<TokenId> ends = model.stop_tokens;
  std::erase_if(ends, [&](TokenId id) { return !fits(id); });
  // The first is llama.cpp's EOS, which it puts after a text and into the chat template.
  const std::optional<TokenId> eos = around.after ? around.after : model.text.end_of_text;
  std::stable_partition(ends.begin(), ends.end(), [&](TokenId id) { return id == eos; });
  if (ends.empty()) warn("the model has no end token, so llama.cpp will take an ordinary token for one.");
  if (around.after && (ends.empty() || ends[0] != around.after))
    fail_input("{}: llama.cpp can add only an end token after a text. Use --format hf.", model.name);

  if (!ends.empty()) add_id("eos_token_id", ends.front());
  add_other_ends(file, model, vocabulary, ends);
  if (ends.size() > 1) file.add_list(key("eos_token_ids"), ends);  // Ollama's
  std::optional<TokenId> bos = around.before ? around.before : model.text.tokenizer->bos();
  // Qwen's tokenizer names none, but its config does.
  const std::vector<TokenId> stated = text_config(Config(*model.config, model.name)).ids("bos_token_id");
  if (!bos && !stated.empty() && fits(stated.front())) bos = stated.front();
  add_id("bos_token_id", bos ? bos : eos);
  add_id("unknown_token_id", vocabulary.unknown);
  add_id("padding_token_id", vocabulary.padding);
  file.add_flag(key("add_bos_token"), around.before.has_value());
  file.add_flag(key("add_eos_token"), around.after.has_value());
}

bool chats_start_with_special_token(const TextFormat& text) {
  if (!text.chat) return false;
  try {
    const std::string chat = text.chat->render({{{"role", "user"}, {"content", "a"}}}, nullptr, true);
    const std::vector<TokenId> ids = text.tokenizer->encode(chat, false).ids;
    return !ids.empty() && text.tokenizer->is_special(ids.front());
  } catch (const InputError&) {
    return false;
  }
}

// SentencePiece may put a space before a text, and in its legacy setting also after each special token.
// llama.cpp does both or neither.
void add_space_setting(GgufFile& file, const TextFormat& text, const GgufVocabulary& vocabulary) {
  const auto adds_space = [&](const std::string& before) {
    const std::vector<TokenId> ids = text.tokenizer->encode(before + "a", false).ids;
    return std::any_of(ids.begin(), ids.end(),
                       [&](TokenId id) { return vocabulary.tokens[id].spelling.starts_with(kSpaceMark); });
  };
  const auto special = std::find_if(vocabulary.tokens.begin(), vocabulary.tokens.end(),
                                    [](const auto& token) { return token.kind == TokenKind::control; });
  const bool first = adds_space(""),
             legacy = special == vocabulary.tokens.end() || adds_space(special->spelling);
  const bool suits_chats = first && !legacy && chats_start_with_special_token(text);
  file.add_flag(key("add_space_prefix"), first && !suits_chats);
  file.add_text(key("metaspace.prepend_scheme"), !first ? "never" : legacy ? "always" : "first");
  if (!first || legacy) return;
  warn(fmt::format("llama.cpp cannot follow this tokenizer's \"legacy\": false. {}",
                   suits_chats ? "Chats get the same ids, but a plain text lacks its first space."
                               : "A plain text gets the same ids, but a space follows each special token."));
}

}  // namespace

AddedIds ids_around_text(const Model& model) {
  const std::vector<TokenId> all = model.text.tokenizer->encode("a", true).ids;
  const std::vector<TokenId> bare = model.text.tokenizer->encode("a", false).ids;
  const auto before = std::search(all.begin(), all.end(), bare.begin(), bare.end()) - all.begin();
  const auto after = std::ssize(all) - std::ssize(bare) - before;
  if (before > 1 || after > 1)
    fail_input("{}: llama.cpp adds at most one token on each side of a text. Use --format hf.", model.name);
  AddedIds ids;
  if (before == 1) ids.before = all.front();
  if (after == 1) ids.after = all.back();
  return ids;
}

void add_tokenizer(GgufFile& file, const Model& model) {
  add_sampling(file, model);
  if (!model.text.tokenizer) {
    warn(fmt::format("{} has no tokenizer, so llama.cpp will take only token ids.", model.name));
    return file.add_text(key("model"), "no_vocab");
  }
  const GgufVocabulary vocabulary = gguf_vocabulary_of(*model.text.tokenizer, model.name);
  const bool sentencepiece = vocabulary.pre_tokenizer.empty();
  file.add_text(key("model"), sentencepiece ? "llama" : "gpt2");
  file.add_text(key("pre"), sentencepiece ? "default" : vocabulary.pre_tokenizer);
  add_tokens(file, model, vocabulary);
  add_special_ids(file, model, vocabulary);
  file.add_flag(key("clean_spaces"), false);
  if (vocabulary.composes) file.add_flag(key("normalizer.nfc"), true);
  if (sentencepiece) add_space_setting(file, model.text, vocabulary);
  std::vector<std::string> other_templates;
  for (const auto& [name, source] : vocabulary.chat_templates) {
    file.add_text(name == "default" ? "tokenizer.chat_template" : "tokenizer.chat_template." + name, source);
    if (name != "default") other_templates.push_back(name);
  }
  if (!other_templates.empty()) file.add_list("tokenizer.chat_templates", other_templates);
}

}  // namespace lathe
