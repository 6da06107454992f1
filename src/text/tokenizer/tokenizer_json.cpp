#include <algorithm>

#include "core/error.h"
#include "core/json.h"
#include "text/tokenizer/stages/bpe.h"
#include "text/tokenizer/stages/rewriters.h"
#include "text/tokenizer/stages/word_patterns.h"
#include "text/tokenizer/tokenizer_file.h"
#include "text/tokenizer/tokenizer_parts.h"

namespace lathe {
namespace {

// Each step of a chain takes a stack frame.
constexpr size_t kMaxSteps = 100;

[[noreturn]] void refuse(std::string_view what, std::string_view name) {
  fail_input(
      "{} {} is not supported. Use a BPE tokenizer of the GPT-2, Llama, Mistral or Qwen kind, or a "
      "SentencePiece model.",
      what, name);
}

template <class Enum>
Enum choose(std::string_view what, const std::string& name, std::initializer_list<std::string_view> names) {
  const auto* found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) refuse(what, name);
  return static_cast<Enum>(found - names.begin());
}

bool has(const Json& object, const char* key) { return object.contains(key) && !object[key].is_null(); }

void flatten(const Json& step, const char* list_key, std::vector<Json>& steps) {
  if (step.is_null()) return;
  if (step.at("type") == "Sequence") {
    for (const Json& inner : step.at(list_key)) flatten(inner, list_key, steps);
  } else {
    steps.push_back(step);
  }
  if (steps.size() > kMaxSteps) fail_input("there are more than {} {}", kMaxSteps, list_key);
}

std::vector<Json> steps_of(const Json& file, const char* key, const char* list_key) {
  std::vector<Json> steps;
  flatten(file.value(key, Json()), list_key, steps);
  return steps;
}

Pattern pattern_of(const Json& step) {
  const Json& pattern = step.at("pattern");
  return pattern.contains("String") ? Pattern::literal(pattern["String"])
                                    : Pattern::regex(pattern.at("Regex").get<std::string>());
}

SplitBehavior behavior_of(const Json& step) {
  return choose<SplitBehavior>("the split behaviour", step.value("behavior", "Isolated"),
                               {"Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"});
}

PrefixScheme prefix_scheme_of(const Json& step) {
  if (!step.value("add_prefix_space", true)) return PrefixScheme::never;
  return choose<PrefixScheme>("the prepend scheme", step.value("prepend_scheme", "always"),
                              {"never", "first", "always"});
}

std::shared_ptr<const Stage> isolate(std::string_view expression) {
  return splitter(Pattern::regex(expression), SplitBehavior::isolated);
}

void add_normalizer(const Json& step, StageList& stages) {
  const std::string type = step.at("type");
  if (type == "Lowercase") {
    stages.push_back(lowercaser());
  } else if (type == "Prepend") {
    stages.push_back(prefixer(step.at("prepend"), PrefixScheme::always, false));
  } else if (type == "Replace") {
    stages.push_back(replacer(pattern_of(step), step.at("content")));
  } else if (type == "Strip") {
    if (step.value("strip_left", true)) stages.push_back(replacer(Pattern::regex(R"(\A\s+)"), ""));
    if (step.value("strip_right", true)) stages.push_back(replacer(Pattern::regex(R"((?<!\s)\s++\z)"), ""));
  } else {
    stages.push_back(
        unicode_normalizer(choose<NormalForm>("the normalizer", type, {"NFC", "NFD", "NFKC", "NFKD"})));
  }
}

void add_metaspace(const std::string& mark, PrefixScheme scheme, bool split, StageList& stages) {
  stages.push_back(replacer(Pattern::literal(" "), mark));
  stages.push_back(prefixer(mark, scheme, true));
  if (split) stages.push_back(splitter(Pattern::literal(mark), SplitBehavior::merged_with_next));
}

// The model spells the bytes itself, so all that remains of this step is its prefix and its split.
void add_byte_level(bool prefix_space, bool split, StageList& stages) {
  if (prefix_space) stages.push_back(prefixer(" ", PrefixScheme::always, true));
  if (split) stages.push_back(isolate(kGpt2Words));
}

void add_pre_tokenizer(const Json& step, StageList& stages) {
  const std::string type = step.at("type");
  if (type == "ByteLevel") {
    add_byte_level(step.value("add_prefix_space", true), step.value("use_regex", true), stages);
  } else if (type == "Metaspace") {
    add_metaspace(step.at("replacement"), prefix_scheme_of(step), step.value("split", true), stages);
  } else if (type == "Split") {
    stages.push_back(splitter(pattern_of(step), behavior_of(step), step.value("invert", false)));
  } else if (type == "Digits") {
    stages.push_back(isolate(step.value("individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)"));
  } else if (type == "Punctuation") {
    stages.push_back(splitter(Pattern::regex(R"([\p{P}$+<=>^`|~])"), behavior_of(step)));
  } else if (type == "Whitespace" || type == "WhitespaceSplit") {
    const Pattern words = Pattern::regex(type == "Whitespace" ? R"(\w+|[^\w\s]+)" : R"(\S+)");
    stages.push_back(splitter(words, SplitBehavior::removed, true));
  } else {
    refuse("the pre-tokenizer", type);
  }
}

Detokenizer read_decoder(const std::vector<Json>& steps) {
  if (steps.empty()) return {.adds_space = true, .drops_first_space = true};
  Detokenizer decoder;
  bool fused = false;
  for (const Json& step : steps) {
    const std::string type = step.at("type");
    if (type == "ByteLevel") {
      decoder.byte_level = true;
    } else if (type == "ByteFallback") {
      decoder.byte_fallback = true;
    } else if (type == "Fuse") {
      fused = true;
    } else if (type == "Metaspace") {
      decoder.replacements.emplace_back(step.at("replacement"), " ");
      decoder.drops_first_space = prefix_scheme_of(step) != PrefixScheme::never;
    } else if (type == "Replace" && step.at("pattern").contains("String")) {
      decoder.replacements.emplace_back(step["pattern"]["String"], step.at("content"));
    } else if (type == "Strip" && fused && step.at("content") == " " && step.at("start") <= 1 &&
               step.at("stop") == 0) {
      decoder.drops_first_space = step["start"] == 1;
    } else {
      refuse("the decoder", to_line(step));
    }
  }
  std::erase_if(decoder.replacements, [](const auto& replacement) { return replacement.first.empty(); });
  int64_t growth = 1;
  for (const auto& [from, to] : decoder.replacements) {
    growth *= 1 + (std::max<int64_t>(std::ssize(to), 1) - 1) / std::ssize(from);
    if (growth > kMaxGrowth) fail_input("the decoder makes a token more than {} times as long", kMaxGrowth);
  }
  return decoder;
}

void add_post_processor(const Json& step, TokenizerParts& parts) {
  const std::string type = step.at("type");
  if (type == "ByteLevel") return;  // it only trims offsets
  if (type != "TemplateProcessing") refuse("the post-processor", type);
  std::vector<TokenId> before;
  int texts = 0;
  for (const Json& item : step.at("single")) {
    if (item.contains("Sequence")) {
      ++texts;
      continue;
    }
    const std::string name = item.at("SpecialToken").at("id");
    for (const Json& id : step.at("special_tokens").at(name).at("ids"))
      (texts == 0 ? before : parts.after_text).push_back(id);
  }
  if (texts != 1) refuse("the post-processor template", to_line(step["single"]));
  parts.before_text.insert(parts.before_text.begin(), before.begin(), before.end());
}

void check_model(const Json& model) {
  const std::string type = model.value("type", model.contains("max_input_chars_per_word") ? "WordPiece"
                                               : model.contains("vocab")                  ? "Unigram"
                                                                                          : "BPE");
  if (type != "BPE") refuse("the model", type);
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix", "dropout"}) {
    if (has(model, key) && model[key] != "" && model[key] != 0) refuse("the BPE option", key);
  }
}

BpeOptions use_file_steps(const Json& file, std::vector<Json> pre_tokenizers, const TokenizerConfig& config,
                          TokenizerParts& parts) {
  const Json& model = file["model"];
  BpeOptions options{.byte_fallback = model.value("byte_fallback", false),
                     .fuse_unknown = model.value("fuse_unk", false),
                     .ignore_merges = model.value("ignore_merges", false)};
  if (has(model, "unk_token")) options.unknown_token = model["unk_token"];
  for (const Json& step : steps_of(file, "normalizer", "normalizers"))
    add_normalizer(step, parts.normalizers);
  if (config.fix_mistral_regex && !pre_tokenizers.empty() && pre_tokenizers[0]["type"] == "Split")
    pre_tokenizers[0]["pattern"] = {{"Regex", kTekkenWords}};
  for (const Json& step : pre_tokenizers) {
    if (options.byte_level) refuse("after ByteLevel, the pre-tokenizer", step["type"].get<std::string>());
    add_pre_tokenizer(step, parts.pre_tokenizers);
    options.byte_level = step["type"] == "ByteLevel";
  }
  parts.decoder = read_decoder(steps_of(file, "decoder", "decoders"));
  return options;
}

BpeOptions use_class_steps(const TokenizerConfig& config, TokenizerParts& parts) {
  const bool llama = config.kind == TokenizerClass::llama;
  const bool prefix = config.add_prefix_space.value_or(llama);
  if (llama) {
    const PrefixScheme scheme = config.legacy.value_or(false) ? PrefixScheme::always : PrefixScheme::first;
    add_metaspace(std::string(kSpaceMark), prefix ? scheme : PrefixScheme::never, false,
                  parts.pre_tokenizers);
    parts.decoder = space_mark_decoder(prefix);
    return {.byte_fallback = true};
  }
  if (config.kind == TokenizerClass::gemma) {
    parts.normalizers.push_back(replacer(Pattern::literal(" "), std::string(kSpaceMark)));
    parts.decoder = space_mark_decoder(false);
    BpeOptions options{.byte_fallback = true, .fuse_unknown = true};
    if (const auto unknown = config.named_tokens.find("unk_token"); unknown != config.named_tokens.end())
      options.unknown_token = unknown->second.content;
    return options;
  }
  const bool qwen = config.kind == TokenizerClass::qwen2 || config.kind == TokenizerClass::qwen3_5;
  if (config.kind != TokenizerClass::gpt2) parts.normalizers.push_back(unicode_normalizer(NormalForm::nfc));
  if (qwen)
    parts.pre_tokenizers.push_back(
        isolate(config.kind == TokenizerClass::qwen2 ? kQwen2Words : kQwen35Words));
  add_byte_level(prefix, !qwen, parts.pre_tokenizers);
  parts.decoder = {.byte_level = true};
  return {.byte_level = true};
}

}  // namespace

TokenizerParts tokenizer_parts_of(const Json& file, const std::shared_ptr<const Vocabulary>& vocabulary,
                                  const MergeList& merges, TokenizerConfig& config) {
  if (!file.contains("model")) fail_input("there is no \"model\", so this is not a tokenizer.json");
  check_model(file["model"]);
  if (vocabulary->size() == 0) fail_input("the vocabulary is empty");
  TokenizerParts parts{.vocabulary = vocabulary};
  std::vector<Json> pre_tokenizers = steps_of(file, "pre_tokenizer", "pretokenizers");
  // Some folders, such as DeepSeek's, name the Llama class for a byte-level file.
  for (const Json& step : pre_tokenizers) {
    if (step["type"] == "ByteLevel" && config.kind == TokenizerClass::llama)
      config.set_class(TokenizerClass::generic);
  }
  const bool generic = config.kind == TokenizerClass::generic;
  const BpeOptions options = generic ? use_file_steps(file, std::move(pre_tokenizers), config, parts)
                                     : use_class_steps(config, parts);
  parts.model = bpe_model(vocabulary, merges, options);
  parts.takes_any_bytes = options.byte_level && parts.normalizers.empty() && parts.pre_tokenizers.empty();
  if (config.kind != TokenizerClass::gpt_neox) {  // that class drops the post-processor
    for (const Json& step : steps_of(file, "post_processor", "processors")) add_post_processor(step, parts);
  }
  config.add_bos = config.add_eos = std::nullopt;  // beside a tokenizer.json, only its post-processor counts
  if (generic || !config.lists_all_added_tokens) {
    for (const Json& entry : file.value("added_tokens", Json()))
      parts.added_tokens.push_back(parse_added_token(entry));
  }
  return parts;
}

TokenizerParts read_tokenizer_json(std::string_view text, const std::string& file, TokenizerConfig& config) {
  const auto vocabulary = std::make_shared<Vocabulary>();
  MergeList merges;
  const Json settings = parse_tokenizer_file(text, file, *vocabulary, merges);
  try {
    return tokenizer_parts_of(settings, vocabulary, merges, config);
  } catch (const InputError& error) {
    fail_input("{}: {}", file, error.what());
  } catch (const Json::exception& error) {
    fail_input("{}: a field is missing or of the wrong type: {}", file, error.what());
  }
}

std::string byte_tokenizer_json() {
  Json file = parse_json(R"({
    "version": "1.0",
    "added_tokens": [{"id": 256, "content": "<|endoftext|>", "single_word": false, "lstrip": false,
                      "rstrip": false, "normalized": false, "special": true}],
    "normalizer": null,
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false,
                      "use_regex": false},
    "post_processor": null,
    "decoder": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false},
    "model": {"type": "BPE", "vocab": {}, "merges": []}})",
                         "the byte tokenizer");
  for (int byte = 0; byte < 256; ++byte)
    file["model"]["vocab"][std::string(byte_level_spelling(byte))] = byte;
  return to_indented(file);
}

}  // namespace lathe
