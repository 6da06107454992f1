#pragma once

#include <string>

#include "chat/output/format.h"
#include "generate/constraint/options.h"

namespace lathe::grammar {

// Ends the grammar of a regular expression, and is never sampled. XGrammar counts a repeat such as .{1,200}
// only if a literal follows it. Otherwise it writes the repeat out, which takes ten seconds.
constexpr char kTerminator = '\0';

enum class Thought : uint8_t { none, optional, open };

// What comes before the answer itself.
struct AnswerStart {
  Thought thought = Thought::none;
  bool is_turn = false;    // it is a chat's answer, and continues no text
  bool has_space = false;  // the one that the tokenizer drops from the start of a text

  bool operator==(const AnswerStart&) const = default;
};

// The grammar of all that the model may write, in XGrammar's EBNF. Throws InputError for what cannot be
// enforced.
std::string write_answer_grammar(const ConstraintOptions& options, const OutputFormat& format,
                                 AnswerStart start);

}  // namespace lathe::grammar
