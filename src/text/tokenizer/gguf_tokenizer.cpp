// A GGUF vocabulary as the files of transformers, so that it runs and is saved like any other tokenizer.
#include <protozero/pbf_writer.hpp>

#include <algorithm>

#include "core/ascii.h"
#include "core/error.h"
#include "core/json.h"
#include "text/tokenizer/file_names.h"
#include "text/tokenizer/gguf_pre_tokenizers.h"
#include "text/tokenizer/gguf_vocabulary.h"
#include "text/tokenizer/tokenizer_parts.h"

namespace lathe {
namespace {

bool is_added(const GgufVocabulary::Token& token) {
  return token.kind == TokenKind::control || token.kind == TokenKind::user_defined ||
         token.kind == TokenKind::unknown;
}

Json added_entry(const GgufVocabulary& vocabulary, const GgufVocabulary::Token& token) {
  const bool strips =
      vocabulary.strips_after_special && !is_one_of(token.spelling, {"<unk>", "<s>", "<|endoftext|>"});
  return {{"content", token.spelling}, {"single_word", false},
          {"lstrip", false},           {"rstrip", strips},
          {"normalized", false},       {"special", token.kind != TokenKind::user_defined}};
}

// The field numbers are those of sentencepiece_model.proto.
std::string sentencepiece_model_of(const GgufVocabulary& vocabulary) {
  const auto& tokens = vocabulary.tokens;
  const auto has_kind = [](TokenKind kind) {
    return [kind](const auto& token) { return token.kind == kind; };
  };
  // The library wants exactly one unknown piece.
  const auto marked = std::ranges::find_if(tokens, has_kind(TokenKind::unknown));
  const auto unknown =
      marked == tokens.end() ? vocabulary.unknown.value_or(0) : static_cast<TokenId>(marked - tokens.begin());
  std::string bytes;
  protozero::pbf_writer model(bytes);
  for (TokenId id = 0; id < std::ssize(tokens); ++id) {
    const TokenKind kind = tokens[id].kind == TokenKind::unknown ? TokenKind::control : tokens[id].kind;
    protozero::pbf_writer piece(model, 1);
    piece.add_string(1, tokens[id].spelling);
    piece.add_float(2, tokens[id].score);
    piece.add_enum(3, static_cast<int32_t>(id == unknown ? TokenKind::unknown : kind));
  }
  {
    protozero::pbf_writer trainer(model, 2);
    trainer.add_enum(3, 2);  // BPE
    trainer.add_bool(35, std::ranges::any_of(tokens, has_kind(TokenKind::byte)));
    trainer.add_int32(40, unknown);
    trainer.add_string(45, tokens[unknown].spelling);
  }
  {
    protozero::pbf_writer normalizer(model, 3);
    normalizer.add_string(1, "identity");
    normalizer.add_bool(3, vocabulary.adds_space);
    normalizer.add_bool(4, false);  // remove_extra_whitespaces
  }
  return bytes;
}

Json post_processor_of(const GgufVocabulary& vocabulary) {
  Json single = Json::array(), specials = Json::object();
  const auto add = [&](bool adds, std::optional<TokenId> id) {
    if (!adds || !id) return;
    const std::string& name = vocabulary.tokens[*id].spelling;
    single.push_back({{"SpecialToken", {{"id", name}, {"type_id", 0}}}});
    specials[name] = {{"id", name}, {"ids", Json::array({*id})}, {"tokens", Json::array({name})}};
  };
  add(vocabulary.adds_bos, vocabulary.bos);
  single.push_back({{"Sequence", {{"id", "A"}, {"type_id", 0}}}});
  add(vocabulary.adds_eos, vocabulary.eos);
  Json pair = single;
  pair.push_back({{"Sequence", {{"id", "B"}, {"type_id", 1}}}});
  return {{"type", "TemplateProcessing"}, {"single", single}, {"pair", pair}, {"special_tokens", specials}};
}

// A tokenizer.json without its vocabulary and merges.
Json gguf_steps_of(const GgufVocabulary& vocabulary) {
  const GgufPreTokenizer* rule = find_gguf_pre_tokenizer(vocabulary.pre_tokenizer);
  Json file = parse_json(rule ? R"({
    "normalizer": null, "pre_tokenizer": {"type": "Sequence", "pretokenizers": []},
    "decoder": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false},
    "model": {"type": "BPE"}})"
                              : R"({
    "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}, "pre_tokenizer": null,
    "decoder": {"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "\u2581"}, "content": " "}, {"type": "ByteFallback"},
      {"type": "Fuse"}]},
    "model": {"type": "BPE", "byte_fallback": true}})",
                         "a GGUF tokenizer");
  if (rule) {
    if (vocabulary.composes) file["normalizer"] = {{"type", "NFC"}};
    Json steps = Json::array();
    for (const std::string& pattern : rule->patterns) {
      steps.push_back({{"type", "Split"},
                       {"pattern", {{"Regex", pattern}}},
                       {"behavior", "Isolated"},
                       {"invert", false}});
    }
    steps.push_back(file["decoder"]);
    file["pre_tokenizer"]["pretokenizers"] = std::move(steps);
    file["model"]["ignore_merges"] = rule->ignores_merges;
  }
  file["version"] = "1.0";
  file["post_processor"] = post_processor_of(vocabulary);
  Json& added = file["added_tokens"] = Json::array();
  for (size_t id = 0; id < vocabulary.tokens.size(); ++id) {
    if (!is_added(vocabulary.tokens[id])) continue;
    added.push_back({{"id", id}});
    added.back().update(added_entry(vocabulary, vocabulary.tokens[id]));
  }
  return file;
}

// An added token such as "café" would be decoded as byte-level if the model's vocabulary held it. Where only
// added tokens follow, they keep their ids without it.
size_t tokens_of_model(const GgufVocabulary& vocabulary) {
  size_t count = vocabulary.tokens.size();
  for (size_t id = count; id > 1 && is_added(vocabulary.tokens[id - 1]); --id) {
    const std::string& spelling = vocabulary.tokens[id - 1].spelling;
    if (byte_level_bytes(spelling).value_or(spelling) != spelling) count = id - 1;
  }
  return count;
}

std::string whole_json(Json file, const Vocabulary& vocabulary, const MergeList& merges) {
  Json ids = Json::object(), pairs = Json::array();
  for (TokenId id = 0; id < vocabulary.size(); ++id) ids[std::string(vocabulary.token(id))] = id;
  for (size_t rank = 0; rank < merges.size(); ++rank)
    pairs.push_back(Json::array({merges[rank].left, merges[rank].right}));
  file["model"]["vocab"] = std::move(ids);
  file["model"]["merges"] = std::move(pairs);
  return to_line(file);
}

std::shared_ptr<const Tokenizer> bpe_tokenizer_of(const GgufVocabulary& source, FileSet settings) {
  const auto vocabulary = std::make_shared<Vocabulary>();
  for (size_t id = 0, count = tokens_of_model(source); id < count; ++id) {
    const std::string& spelling = source.tokens[id].spelling;
    if (vocabulary->find(spelling)) fail_input("it holds the token '{}' twice", spelling);
    vocabulary->add(spelling, static_cast<int64_t>(id));
  }
  const auto merges = std::make_shared<MergeList>();
  for (const std::string& merge : source.merges) merges->add_line(merge);
  const auto steps = std::make_shared<const Json>(gguf_steps_of(source));
  TokenizerConfig config = TokenizerConfig::read(settings);
  TokenizerParts parts = tokenizer_parts_of(*steps, vocabulary, *merges, config);
  return tokenizer_with_later_json(std::move(parts), std::move(config), std::move(settings),
                                   [=] { return whole_json(*steps, *vocabulary, *merges); });
}

}  // namespace

FileSet gguf_tokenizer_settings(const GgufVocabulary& vocabulary, const Path& origin) {
  Json config{{"tokenizer_class", "PreTrainedTokenizerFast"}, {"clean_up_tokenization_spaces", false}};
  for (const auto& [role, id] : {std::pair{"bos_token", vocabulary.bos},
                                 {"eos_token", vocabulary.eos},
                                 {"unk_token", vocabulary.unknown},
                                 {"pad_token", vocabulary.padding}}) {
    // A role would make an ordinary token special, and so change how texts are split.
    const bool may_name = id && (is_added(vocabulary.tokens[*id]) || id == vocabulary.eos ||
                                 (id == vocabulary.bos && vocabulary.adds_bos));
    config[role] = may_name ? Json(vocabulary.tokens[*id].spelling) : Json();
  }
  if (vocabulary.pre_tokenizer.empty()) {
    config.update({{"add_bos_token", vocabulary.adds_bos},
                   {"add_eos_token", vocabulary.adds_eos},
                   {"add_prefix_space", vocabulary.adds_space},
                   {"legacy", vocabulary.adds_space_after_special}});
    Json& added = config["added_tokens_decoder"] = Json::object();
    for (size_t id = 0; id < vocabulary.tokens.size(); ++id) {
      if (is_added(vocabulary.tokens[id]))
        added[std::to_string(id)] = added_entry(vocabulary, vocabulary.tokens[id]);
    }
  }
  FileSet files{origin, {{tokenizer_files::kConfig, to_indented(config)}}};
  for (const auto& [name, source] : vocabulary.chat_templates)
    files.contents[name == "default" ? tokenizer_files::kChatTemplate : tokenizer_files::kToolTemplate] =
        source;
  return files;
}

std::shared_ptr<const Tokenizer> tokenizer_of(const GgufVocabulary& vocabulary, FileSet settings) {
  const std::string origin = settings.origin.string();
  try {
    if (!vocabulary.pre_tokenizer.empty()) return bpe_tokenizer_of(vocabulary, std::move(settings));
    settings.contents[tokenizer_files::kSentencePiece] = sentencepiece_model_of(vocabulary);
    return Tokenizer::load(std::move(settings));
  } catch (const InputError& error) {
    fail_input("{}: its tokenizer is damaged. Download or convert it again. ({})", origin, error.what());
  }
}

}  // namespace lathe
