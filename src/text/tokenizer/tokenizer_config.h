#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/json_fwd.h"
#include "core/os/file_set.h"
#include "text/tokenizer/stages/splitters.h"

namespace lathe {

// transformers' classes for particular families take the vocabulary, merges and post-processor from
// tokenizer.json and bring the other steps themselves. The generic class takes the file as it is.
enum class TokenizerClass { generic, gpt2, llama, qwen2, qwen3_5, gemma, gpt_neox };

// What the files beside a tokenizer say about it, read as transformers' AutoTokenizer reads them.
struct TokenizerConfig {
  // Reads tokenizer_config.json, special_tokens_map.json, added_tokens.json and config.json, where present.
  static TokenizerConfig read(const FileSet& files);

  // Also swaps the old class's default tokens for the new one's.
  void set_class(TokenizerClass chosen);

  // A tokenizer_config.json that loads as this tokenizer, no matter which config.json is beside it.
  std::string to_file() const;

  std::string original;  // the text of tokenizer_config.json; empty if there is none
  TokenizerClass kind = TokenizerClass::generic;
  std::map<std::string, AddedToken> named_tokens;  // by role, such as "eos_token"
  std::set<std::string> stated_roles;              // those that a file sets, if only to null
  std::vector<AddedToken> extra_tokens;            // special, with no role
  std::vector<AddedToken> added_tokens;
  bool lists_all_added_tokens = false;
  std::map<std::string, std::string> chat_templates;  // by name; the usual one is "default"
  std::optional<bool> legacy;
  std::optional<bool> add_prefix_space;
  std::optional<bool> add_bos;
  std::optional<bool> add_eos;
  bool split_special_tokens = false;
  bool fix_mistral_regex = false;
};

// The roles in the order in which transformers gives ids to tokens that the vocabulary lacks.
inline constexpr std::string_view kTokenRoles[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                                   "pad_token", "cls_token", "mask_token"};

// From a string, or from an object with "content" and flags.
AddedToken parse_added_token(const Json& entry);

}  // namespace lathe
