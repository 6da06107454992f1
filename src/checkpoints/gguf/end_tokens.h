#pragma once

#include <string_view>

namespace lathe {

// llama.cpp ends a sample at a token with one of these spellings, whatever ids the file gives, so its
// converter often gives none. These are the ones of the families that Lathe runs.
inline constexpr std::string_view kGgufEndSpellings[] = {
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>",
    "<|end|>",    "<|return|>", "<|call|>",        "</s>",       "<end_of_turn>",
    "<eos>",      "<turn|>",    "<|tool_response>"};

}  // namespace lathe
