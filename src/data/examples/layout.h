#pragma once

#include <vector>

#include "data/examples/dataset.h"
#include "data/examples/rows.h"

// How a row's content becomes ids. Training and sampling both come through here, so that they agree.
namespace lathe {

// What a chat template would have dropped silently.
struct TemplateGaps {
  bool tools = false;
  bool tool_calls = false;  // these are written into the content instead
};

// The whole example, uncut. `gaps` gains what this row shows.
Example lay_out_example(const RowContent& content, const TextFormat& format, TemplateGaps& gaps);

// Up to where the model's answer begins. A pair's completion is not read.
std::vector<TokenId> lay_out_prompt(const RowContent& content, const TextFormat& format);

// A chat with no loss mask.
std::vector<TokenId> lay_out_transcript(const Conversation& chat, const TextFormat& format,
                                        bool add_generation_prompt);

}  // namespace lathe
