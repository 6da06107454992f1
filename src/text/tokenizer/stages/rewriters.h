#pragma once

#include <string>

#include "text/pattern.h"
#include "text/tokenizer/stages/stage.h"

// Stages that change the text. The spans of the tokens still refer to the text as it was.
namespace lathe {

enum class NormalForm { nfc, nfd, nfkc, nfkd };

// Which segments of text between added tokens get a prefix.
enum class PrefixScheme { never, first, always };

std::shared_ptr<const Stage> unicode_normalizer(NormalForm form);
std::shared_ptr<const Stage> lowercaser();
std::shared_ptr<const Stage> replacer(Pattern pattern, std::string replacement);
std::shared_ptr<const Stage> prefixer(std::string prefix, PrefixScheme scheme, bool unless_present);

// What a chain made only of these stages turns `text` into.
std::string rewritten(const StageList& rewriters, std::string_view text);

}  // namespace lathe
