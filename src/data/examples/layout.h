#pragma once

#include <string>
#include <vector>

#include "chat/text_format.h"
#include "data/examples/example.h"
#include "data/examples/rows.h"

// How a row's content becomes ids. Training and sampling both come through here, so that they agree.
namespace lathe {

struct LaidOutRow {
  // Each trained answer follows the ids that lay_out_prompt() gives for the chat before it. Examples that
  // train nothing are left out.
  std::vector<Example> examples;
  bool has_answer = false;          // before it was cut
  int64_t length = 0;               // of its longest example, before it was cut
  bool is_estimate = false;         // the length is, because little past the cut was tokenized
  std::vector<std::string> losses;  // a sentence for each thing that the model does not see as it was written
};

// Examples are cut at `max_length`.
LaidOutRow lay_out_row(RowContent content, const TextFormat& format, int64_t max_length = INT32_MAX);

// Up to where the model's answer begins. A pair's completion is not read.
std::vector<TokenId> lay_out_prompt(const RowContent& content, const TextFormat& format);

// A chat with no loss mask.
std::vector<TokenId> lay_out_transcript(Conversation chat, const TextFormat& format,
                                        bool add_generation_prompt);

}  // namespace lathe
