#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "chat/text_format.h"

// A prompt style is a chat template that the user chose in place of the model's own. It is saved with the
// tokenizer, so other tools apply it too. A Jinja comment marks it as a prompt style.
namespace lathe {

// Word for word what models tuned on Stanford Alpaca have seen.
std::string alpaca_prompt(std::string_view instruction, std::string_view input);

// `style` is "alpaca", or a file of Jinja or of text with placeholders. The new tokenizer saves the style
// too.
TextFormat with_prompt_style(const TextFormat& format, const std::string& style);

bool has_prompt_style(const TextFormat& format);

// For an adapter's folder, which holds no tokenizer. Saving removes an earlier style if `format` has none.
void save_prompt_style(const TextFormat& format, const Path& folder);
// What to give with_prompt_style() for the style that was saved there.
std::optional<std::string> saved_prompt_style(const Path& folder);

}  // namespace lathe
