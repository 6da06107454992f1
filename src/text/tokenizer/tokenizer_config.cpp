#include "text/tokenizer/tokenizer_config.h"

#include <algorithm>
#include <charconv>

#include "core/error.h"
#include "core/json.h"
#include "text/tokenizer/file_names.h"

namespace lathe {
namespace {

// By TokenizerClass. Version 4 of transformers knows the generic class under this name too.
constexpr std::string_view kClassNames[] = {"PreTrainedTokenizerFast", "GPT2Tokenizer",    "LlamaTokenizer",
                                            "Qwen2Tokenizer",          "Qwen3_5Tokenizer", "GemmaTokenizer",
                                            "GPTNeoXTokenizer"};

// The class that AutoTokenizer has for a model type. Other types have the generic one.
struct ClassOfModel {
  std::string_view model_type;
  TokenizerClass kind;
  bool overrides = false;  // it distrusts the class that the files declare
};

constexpr ClassOfModel kClassesOfModels[] = {
    {"gpt2", TokenizerClass::gpt2},
    {"gpt_neox", TokenizerClass::gpt_neox},
    {"gemma3", TokenizerClass::gemma},
    {"gemma3_text", TokenizerClass::gemma},
    {"qwen2", TokenizerClass::qwen2, true},
    {"qwen3", TokenizerClass::qwen2},
    {"qwen3_moe", TokenizerClass::qwen2},
    {"qwen3_5", TokenizerClass::qwen3_5, true},
    {"qwen3_5_text", TokenizerClass::qwen3_5},
    {"qwen3_5_moe", TokenizerClass::qwen3_5, true},
    {"qwen3_5_moe_text", TokenizerClass::qwen3_5, true},
    {"granite", TokenizerClass::generic, true},
    {"granitemoehybrid", TokenizerClass::generic, true},
    {"mistral", TokenizerClass::generic, true},
    {"mistral3", TokenizerClass::generic, true},
    {"ministral", TokenizerClass::generic, true},
    {"ministral3", TokenizerClass::generic, true},
    {"olmo3", TokenizerClass::generic, true},
    {"phi3", TokenizerClass::generic, true},
};

// Calls use(object) if the file exists, and blames the file for a value of the wrong type.
template <class Use>
void with_file(const FileSet& files, const char* name, const Use& use) {
  const std::string* text = files.find(name);
  if (text == nullptr) return;
  try {
    use(parse_json_object(*text, files.path_of(name)));
  } catch (const Json::exception& error) {
    fail_input("{}: a setting is missing or of the wrong type: {}", files.path_of(name), error.what());
  }
}

template <class T>
std::optional<T> setting(const Json& object, const char* key) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? std::nullopt : std::optional(found->get<T>());
}

TokenizerClass class_named(std::string_view name) {
  if (name.ends_with("Fast")) name.remove_suffix(4);
  const auto* found = std::find(std::begin(kClassNames), std::end(kClassNames), name);
  return found == std::end(kClassNames) ? TokenizerClass::generic
                                        : static_cast<TokenizerClass>(found - std::begin(kClassNames));
}

TokenizerClass choose_class(const std::optional<std::string>& declared, const std::string& model_type) {
  for (const ClassOfModel& entry : kClassesOfModels) {
    if (entry.model_type == model_type && (entry.overrides || !declared)) return entry.kind;
  }
  return class_named(declared.value_or(""));
}

std::map<std::string, AddedToken> default_tokens(TokenizerClass kind) {
  const AddedToken end{"<|endoftext|>"};
  switch (kind) {
    case TokenizerClass::gpt2: return {{"bos_token", end}, {"eos_token", end}, {"unk_token", end}};
    case TokenizerClass::llama:
      return {{"bos_token", {"<s>"}}, {"eos_token", {"</s>"}}, {"unk_token", {"<unk>"}}};
    case TokenizerClass::qwen2:
    case TokenizerClass::qwen3_5: return {{"eos_token", end}, {"unk_token", end}, {"pad_token", end}};
    case TokenizerClass::gemma:
      return {{"bos_token", {"<bos>"}},
              {"eos_token", {"<eos>"}},
              {"unk_token", {"<unk>"}},
              {"pad_token", {"<pad>"}},
              {"mask_token", {"<mask>"}}};
    case TokenizerClass::gpt_neox:
      return {{"bos_token", end}, {"eos_token", end}, {"unk_token", end}, {"pad_token", {"<|padding|>"}}};
    default: return {};
  }
}

AddedToken parse_special_token(const Json& entry) {
  AddedToken token = parse_added_token(entry);
  token.special = true;
  return token;
}

void state_role(const std::string& role, const Json& entry, TokenizerConfig& config) {
  config.stated_roles.insert(role);
  config.named_tokens.erase(role);
  if (entry.is_string() || entry.is_object()) config.named_tokens[role] = parse_special_token(entry);
}

void read_special_tokens(const Json& file, TokenizerConfig& config) {
  for (const auto& [key, value] : file.items()) {
    if (key == "additional_special_tokens" || key == "extra_special_tokens") {
      for (const auto& [role, entry] : value.items()) {
        if (value.is_object()) {
          state_role(role, entry, config);
        } else {
          config.extra_tokens.push_back(parse_special_token(entry));
        }
      }
    } else if (key.ends_with("_token") && !value.is_boolean()) {
      state_role(key, value, config);
    }
  }
}

void read_settings(const Json& file, TokenizerConfig& config) {
  read_special_tokens(file, config);
  config.legacy = setting<bool>(file, "legacy");
  config.add_prefix_space = setting<bool>(file, "add_prefix_space");
  config.add_bos = setting<bool>(file, "add_bos_token");
  config.add_eos = setting<bool>(file, "add_eos_token");
  config.split_special_tokens = setting<bool>(file, "split_special_tokens").value_or(false);
  config.fix_mistral_regex = setting<bool>(file, "fix_mistral_regex").value_or(false);
  if (const auto listed = file.find("added_tokens_decoder"); listed != file.end()) {
    config.lists_all_added_tokens = true;
    for (const auto& [id, entry] : listed->items()) {
      AddedToken& token = config.added_tokens.emplace_back(parse_added_token(entry));
      std::from_chars(id.data(), id.data() + id.size(), token.id);
    }
  }
  const Json templates = file.value("chat_template", Json());
  if (templates.is_string()) {
    config.chat_templates["default"] = templates;
  } else {
    for (const Json& entry : templates) config.chat_templates[entry.at("name")] = entry.at("template");
  }
}

// Older folders list added tokens as {content: id}.
void read_token_ids(const Json& file, TokenizerConfig& config) {
  for (const auto& [content, id] : file.items()) {
    bool special = false;
    for (const auto& [role, token] : config.named_tokens) special |= token.content == content;
    for (const AddedToken& token : config.extra_tokens) special |= token.content == content;
    config.added_tokens.push_back({content, id.get<TokenId>(), special, !special});
  }
}

}  // namespace

AddedToken parse_added_token(const Json& entry) {
  if (entry.is_string()) return {entry.get<std::string>()};
  const bool special = entry.value("special", false);
  return {.content = entry.at("content"),
          .id = entry.value("id", -1),
          .special = special,
          .normalized = entry.value("normalized", !special),
          .lstrip = entry.value("lstrip", false),
          .rstrip = entry.value("rstrip", false),
          .single_word = entry.value("single_word", false)};
}

TokenizerConfig TokenizerConfig::read(const FileSet& files) {
  TokenizerConfig config;
  std::optional<std::string> declared;
  std::string model_type;
  with_file(files, tokenizer_files::kModelConfig, [&](const Json& file) {
    declared = setting<std::string>(file, "tokenizer_class");
    model_type = setting<std::string>(file, "model_type").value_or("");
  });
  config.set_class(choose_class(declared, model_type));
  with_file(files, tokenizer_files::kConfig, [&](const Json& file) {
    config.original = *files.find(tokenizer_files::kConfig);
    if (const auto own = setting<std::string>(file, "tokenizer_class")) declared = own;
    config.set_class(choose_class(declared, model_type));
    read_settings(file, config);
  });
  if (!config.lists_all_added_tokens) {
    with_file(files, tokenizer_files::kSpecialTokens,
              [&](const Json& file) { read_special_tokens(file, config); });
    with_file(files, tokenizer_files::kAddedTokens, [&](const Json& file) { read_token_ids(file, config); });
  }
  return config;
}

void TokenizerConfig::set_class(TokenizerClass chosen) {
  kind = chosen;
  std::erase_if(named_tokens, [&](const auto& entry) { return !stated_roles.contains(entry.first); });
  for (const auto& [role, token] : default_tokens(kind)) {
    if (!stated_roles.contains(role)) named_tokens[role] = token;
  }
}

std::string TokenizerConfig::to_file() const {
  const Json before = original.empty() ? Json::object() : parse_json(original, tokenizer_files::kConfig);
  Json file = before;
  const auto declared = setting<std::string>(file, "tokenizer_class");
  if (!declared || class_named(*declared) != kind)
    file["tokenizer_class"] = kClassNames[static_cast<int>(kind)];
  if (original.empty() || file != before) {
    for (const auto& [role, token] : named_tokens) file.emplace(role, token.content);
    if (add_bos) file.emplace("add_bos_token", *add_bos);
  }
  return file == before ? original : to_indented(file);
}

}  // namespace lathe
