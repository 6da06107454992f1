#include "text/tokenizer/gguf_vocabulary.h"

#include <algorithm>

#include "core/ascii.h"
#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "text/tokenizer/file_names.h"
#include "text/tokenizer/gguf_pre_tokenizers.h"
#include "text/tokenizer/sentencepiece/fields.h"
#include "text/tokenizer/stages/rewriters.h"
#include "text/tokenizer/tokenizer_file.h"
#include "text/tokenizer/tokenizer_parts.h"

namespace lathe {
namespace {

// A pre-tokenizer is identified by how it splits this text, however its file spells it. NFC is the only
// normalizer that leaves the text unchanged.
constexpr std::string_view kProbe =
    "It's camelCase, HTMLParser's; I'LL pay $1234567.50 (x2, 42%)!\n\n/usr/bin  -v\t\r\n   a_b 7 "
    "caf\u00e9 \ufb01\u00b2 \u65e5\u672c\u8a9e\u3002\u0939\u093f\u0902\u0926\u0940 \U0001f642?\n end  ";

using Words = std::vector<std::string>;

class WordRecorder : public Stage {
 public:
  explicit WordRecorder(Words& words) : words_(words) {}
  void encode(const TextPiece& piece, Stages, Encoding&) const override { words_.emplace_back(piece.text); }

 private:
  Words& words_;
};

Words probe_with(StageList stages) {
  Words words;
  stages.push_back(std::make_shared<WordRecorder>(words));
  Encoding unused;
  int64_t growth_left = growth_allowed(kProbe);
  run_stages(stages, {kProbe, 0, true, &growth_left}, unused);
  return words;
}

Words probe_of(const GgufPreTokenizer& rule) {
  StageList stages;
  for (const std::string& pattern : rule.patterns)
    stages.push_back(splitter(Pattern::regex(pattern), SplitBehavior::isolated));
  return probe_with(std::move(stages));
}

// Qwen does not mark its <|fim_prefix|> and the like as special. llama.cpp's converter goes by their form
// too.
bool looks_like_control(std::string_view token) {
  return (token.starts_with("<|") && token.ends_with("|>") && token != "<|\"|>") ||
         (token.starts_with("<\uff5c") && token.ends_with("\uff5c>")) ||
         (token.starts_with("<unused") && token.ends_with('>')) ||
         is_one_of(token, {"<pad>", "<mask>", "<2mass>", "[@BOS@]"});
}

class VocabularyReader {
 public:
  VocabularyReader(const Tokenizer& tokenizer, const std::string& model)
      : tokenizer_(tokenizer),
        files_(tokenizer.files()),
        model_(model),
        config_(TokenizerConfig::read(files_)) {
    result_.tokens.resize(tokenizer.size());
  }

  GgufVocabulary read() {
    const bool is_json = files_.find(tokenizer_files::kJson) != nullptr;
    const std::string& file =
        files_.contents.at(is_json ? tokenizer_files::kJson : tokenizer_files::kSentencePiece);
    parts_ = (is_json ? read_tokenizer_json : read_sentencepiece)(file, model_, config_);
    for (TokenId id = 0; id < parts_.vocabulary->size(); ++id) {
      const std::string spelling(parts_.vocabulary->token(id));
      if (!spelling.empty()) result_.tokens[id] = {spelling, TokenKind::normal};
    }
    is_json ? read_merges(file) : read_pieces(file);
    if (result_.pre_tokenizer.empty()) mark_bytes();
    mark_added_tokens();
    read_chat_templates();
    return std::move(result_);
  }

 private:
  [[noreturn]] void refuse(std::string_view what) const {
    fail_input("{}: llama.cpp would tokenize differently, because this tokenizer {}. Use --format hf.",
               model_, what);
  }

  void caution(std::string_view what) const {
    warn(fmt::format("llama.cpp will tokenize some texts differently, because this tokenizer {}.", what));
  }

  void read_merges(const std::string& file) {
    Vocabulary unused;
    MergeList merges;
    const Json settings = parse_tokenizer_file(file, model_, unused, merges);
    StageList stages = parts_.normalizers;
    stages.insert(stages.end(), parts_.pre_tokenizers.begin(), parts_.pre_tokenizers.end());
    const Words words = probe_with(std::move(stages));
    const bool ignores_merges =
        config_.kind == TokenizerClass::generic && settings["model"].value("ignore_merges", false);
    if (!parts_.decoder.byte_level) return score_by_merges(words, merges);
    for (size_t rank = 0; rank < merges.size(); ++rank)
      result_.merges.push_back(fmt::format("{} {}", merges[rank].left, merges[rank].right));
    result_.composes = rewritten(parts_.normalizers, "e\u0301") == "\u00e9";
    // With nothing to merge, it makes no difference where words end.
    const bool any_rule = merges.size() == 0 && !ignores_merges && words == Words{std::string(kProbe)};
    result_.pre_tokenizer = any_rule ? "gpt-2" : find_pre_tokenizer(words, ignores_merges);
  }

  std::string_view find_pre_tokenizer(const Words& words, bool ignores_merges) const {
    std::string_view nearest;
    for (const GgufPreTokenizer& rule : gguf_pre_tokenizers()) {
      if (probe_of(rule) != words) continue;
      if (rule.ignores_merges == ignores_merges) return rule.names.front();
      nearest = rule.names.front();
    }
    if (nearest.empty())
      refuse(
          "has a normalizer or pre_tokenizer unlike those of GPT-2, SmolLM, Qwen2, Qwen3.5, Llama 3, Tekken "
          "and o200k");
    caution(ignores_merges ? "sets ignore_merges" : "does not set ignore_merges");
    return nearest;
  }

  // SentencePiece merges any two neighbours that spell a token, so a token's first merge stands for them all.
  void score_by_merges(const Words& words, const MergeList& merges) {
    const std::string marked = replace_all(kProbe, " ", kSpaceMark);
    if (words != Words{marked} && words != Words{std::string(kSpaceMark) + marked})
      refuse("has a normalizer or pre_tokenizer that is neither byte-level nor SentencePiece's");
    for (GgufVocabulary::Token& token : result_.tokens) token.score = -static_cast<float>(merges.size());
    for (size_t rank = merges.size(); rank-- > 0;) {
      if (const auto id = parts_.vocabulary->find(merges[rank].joined))
        result_.tokens[*id].score = -static_cast<float>(rank);
    }
  }

  void read_pieces(const std::string& file) {
    const SentencePieceFields fields = read_sentencepiece_fields(file);
    if (!fields.is_bpe) refuse("is a SentencePiece model whose model_type is not BPE");
    if (fields.normalizes()) caution("normalizes characters or white space");
    for (size_t id = 0; id < std::min(fields.pieces.size(), result_.tokens.size()); ++id) {
      result_.tokens[id].kind = static_cast<TokenKind>(fields.pieces[id].type);
      result_.tokens[id].score = fields.pieces[id].score;
    }
  }

  void mark_bytes() {
    for (int byte = 0; byte < 256; ++byte) {
      const auto id = parts_.vocabulary->find(fallback_spelling(byte));
      if (!id) refuse("has no byte_fallback");
      result_.tokens[*id].kind = TokenKind::byte;
    }
  }

  void mark_added_tokens() {
    std::vector<AddedToken> added = parts_.added_tokens;
    for (const auto* more : {&config_.added_tokens, &config_.extra_tokens})
      added.insert(added.end(), more->begin(), more->end());
    for (const auto& entry : config_.named_tokens) added.push_back(entry.second);
    for (const AddedToken& token : added) {
      const auto id = tokenizer_.find(token.content);
      if (!id) continue;
      const bool special = tokenizer_.is_special(*id) || looks_like_control(token.content);
      // Gemma lists its runs of spaces. llama.cpp would print their marks, unless they stay ordinary tokens.
      const bool has_space_marks =
          result_.pre_tokenizer.empty() && token.content.find(kSpaceMark) != std::string::npos;
      if (!special && has_space_marks && parts_.vocabulary->find(token.content)) continue;
      // Keeps the score, as merges may lead to the token too.
      result_.tokens[*id].spelling = token.content;
      result_.tokens[*id].kind = special ? TokenKind::control : TokenKind::user_defined;
    }
    const auto picky = std::find_if(added.begin(), added.end(), [](const AddedToken& token) {
      return token.lstrip || token.rstrip || token.single_word;
    });
    if (picky != added.end()) caution("sets lstrip, rstrip or single_word for " + picky->content);
    if (config_.split_special_tokens) caution("sets split_special_tokens");

    const auto id_of = [&](const char* role) {
      const auto named = config_.named_tokens.find(role);
      return named == config_.named_tokens.end() ? std::nullopt : tokenizer_.find(named->second.content);
    };
    result_.unknown = id_of("unk_token");
    result_.padding = id_of("pad_token");
  }

  void read_chat_templates() {
    const std::string* usual = files_.find(tokenizer_files::kChatTemplate);
    if (usual == nullptr) {
      result_.chat_templates = config_.chat_templates;
      return;
    }
    result_.chat_templates["default"] = *usual;
    if (const std::string* with_tools = files_.find(tokenizer_files::kToolTemplate))
      result_.chat_templates["tool_use"] = *with_tools;
  }

  const Tokenizer& tokenizer_;
  const FileSet& files_;
  const std::string& model_;
  TokenizerConfig config_;
  TokenizerParts parts_;
  GgufVocabulary result_;
};

}  // namespace

GgufVocabulary gguf_vocabulary_of(const Tokenizer& tokenizer, const std::string& model) {
  return VocabularyReader(tokenizer, model).read();
}

}  // namespace lathe
