#pragma once

#include <string>

#include "chat/answer_frame.h"

namespace lathe {

// What a template has no place for. An answer holds it all the same.
struct AnswerGaps {
  bool reasoning = false;
  bool closed_reasoning = false;  // it has a place, but the generation prompt has closed it
  bool text_beside_calls = false;

  void operator|=(const AnswerGaps& other) {
    reasoning |= other.reasoning;
    closed_reasoning |= other.closed_reasoning;
    text_beside_calls |= other.text_beside_calls;
  }
};

struct Answer {
  std::string prompt;   // what sampling gives the model for the chat so far
  std::string text;     // what the model should then write: the whole message, and its end-of-turn token
  std::string trailer;  // what the template writes after that, if the chat ends there
  AnswerGaps gaps;
};

// Finds the assistant's part by comparing renderings, so the template needs no annotations, and a message's
// text cannot be mistaken for a marker. Throws InputError with the cause alone.
Answer write_answer(const jinja::List& before, const jinja::Value& message, const RenderChat& render,
                    const AnswerFrame& frame);

}  // namespace lathe
