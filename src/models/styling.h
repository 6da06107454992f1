#pragma once

#include <string>

#include "chat/prompt_style.h"
#include "models/model.h"

namespace lathe {

// Puts a prompt style in the place of the model's chat template. An empty `style` changes nothing.
inline void apply_prompt_style(Model& model, const std::string& style) {
  if (style.empty()) return;
  TextFormat styled = with_prompt_style(model.required_text(), style);
  model.set_text(std::move(styled.tokenizer), std::move(styled.chat));
}

}  // namespace lathe
