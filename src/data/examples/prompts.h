#pragma once

#include <string>
#include <vector>

#include "core/json_fwd.h"
#include "data/examples/dataset.h"

namespace lathe {

enum class PromptUse {
  generate,  // ends where the model's answer begins
  score,     // the text as it stands; a row with an answer as training lays it out
};

// A prompt as sampling sees it: one user turn if the format has a chat template, plain text otherwise.
// These ids are the start of what load_dataset() makes of the same prompt and an answer.
std::vector<TokenId> encode_prompt(const std::string& prompt, const TextFormat& format);

// A conversation that the assistant is to continue.
std::vector<TokenId> encode_chat(const Json& messages, const TextFormat& format);
// The same, with the tools that it may call: a list, or null.
std::vector<TokenId> encode_chat(const Json& messages, const Json& tools, const TextFormat& format);

struct PromptRow {
  std::vector<TokenId> ids;
  int64_t line = 0;
};

// Reads a file whose rows hold `ids`, `messages` or `prompt` (or the text at `prompt_key`).
// `format.tokenizer` may be null while every row holds ids. Ids are below `vocabulary`.
std::vector<PromptRow> read_prompts(const Path& path, const std::string& prompt_key, const TextFormat& format,
                                    PromptUse use, int64_t vocabulary);

// Whether a file holds rows rather than plain text, by its name or else its start. A pipe counts as rows.
bool holds_rows(const Path& path);

// A whole text file: UTF-8, without its byte-order mark, with "\n" line ends.
std::string read_text(const Path& path);

// A pretraining file or folder as one stream: a text file is one document, and so is each row of any other.
// Each document is followed by `format.end_of_text`.
std::vector<TokenId> read_token_stream(const Path& path, const std::string& text_key,
                                       const TextFormat& format, ThreadPool& threads);

}  // namespace lathe
