#pragma once

#include <string>
#include <string_view>

#include "core/json_fwd.h"
#include "text/tokenizer/stages/bpe.h"
#include "text/tokenizer/vocabulary.h"

namespace lathe {

// Parses a tokenizer.json in one pass. model.vocab and model.merges, nearly all of the file, stream into
// `vocabulary` and `merges`; the result holds the rest. Throws InputError naming `file`.
Json parse_tokenizer_file(std::string_view text, const std::string& file, Vocabulary& vocabulary,
                          MergeList& merges);

}  // namespace lathe
