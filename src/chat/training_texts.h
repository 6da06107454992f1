#pragma once

#include <functional>
#include <string>
#include <vector>

#include "chat/answer.h"
#include "text/tokenizer/tokenizer.h"

namespace lathe {

// A text in which each answer follows exactly the prompt that sampling shows for it.
struct RenderedChat {
  std::string text;
  std::vector<TextSpan> answers;
  std::vector<size_t> messages;  // the index of each answer
  AnswerGaps gaps;
};

// Returns false if the text is too long to use. Texts that could only be longer are then not written.
using RenderedChatSink = std::function<bool(const RenderedChat&)>;

// Answers share a text for as long as each prompt extends the answer before it. So a template that only
// appends gives one text, in linear time. `trained` holds the rising indices of assistant messages. Errors
// name `file`.
void write_training_texts(const jinja::List& messages, const std::vector<size_t>& trained,
                          const RenderChat& render, const AnswerFrame& frame, const std::string& file,
                          const RenderedChatSink& sink);

}  // namespace lathe
