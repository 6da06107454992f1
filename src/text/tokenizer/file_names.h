#pragma once

// The files of a tokenizer and its chat template, as transformers names them.
namespace lathe::tokenizer_files {

inline constexpr const char* kJson = "tokenizer.json";
inline constexpr const char* kSentencePiece = "tokenizer.model";
inline constexpr const char* kConfig = "tokenizer_config.json";
inline constexpr const char* kSpecialTokens = "special_tokens_map.json";
inline constexpr const char* kAddedTokens = "added_tokens.json";
inline constexpr const char* kChatTemplate = "chat_template.jinja";
inline constexpr const char* kToolTemplate = "additional_chat_templates/tool_use.jinja";
// The model's own file, which may decide the tokenizer's class. It is read but never saved with a tokenizer.
inline constexpr const char* kModelConfig = "config.json";

}  // namespace lathe::tokenizer_files
