#pragma once

#include "text/tokenizer/tokenizer.h"

// GPT-2's tokenizer as it was first published: a vocab.json and a merges.txt.
namespace lathe {

// The tokenizer.json that means the same.
std::string tokenizer_json_of(const Path& vocabulary, const Path& merges);

std::shared_ptr<const Tokenizer> load_merge_files(const Path& vocabulary, const Path& merges);

}  // namespace lathe
