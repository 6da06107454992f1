#pragma once

#include <string>
#include <vector>

#include "core/json_fwd.h"
#include "data/examples/dataset.h"
#include "data/examples/rows.h"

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
// The same, with a list of the tools that it may call, and an object for the template to read. Either may be
// null.
std::vector<TokenId> encode_chat(const Json& messages, const Json& tools, const Json& template_kwargs,
                                 const TextFormat& format);

struct Question {
  std::vector<TokenId> prompt;  // what sampling shows before the row's last answer
  std::string answer;           // without its reasoning; empty if the row has none
};

Question question_of(RowContent content, const TextFormat& format);

struct PromptRow {
  std::vector<TokenId> ids;
  int64_t line = 0;
};

// Reads a file whose rows hold `ids`, `messages` or `prompt` (or the text at a named key).
// `format.tokenizer` may be null while every row holds ids. Ids are below `vocabulary`.
std::vector<PromptRow> read_prompts(const Path& path, const ReadOptions& options, const TextFormat& format,
                                    PromptUse use, int64_t vocabulary);

// Whether a file holds rows rather than plain text, by its name or else its start. A pipe counts as rows.
bool holds_rows(const Path& path, const std::string& encoding = {});

}  // namespace lathe
