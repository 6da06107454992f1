#include "data/examples/key_fields.h"

namespace lathe {

void add_prompt_key_fields(Fields& f, RowKeys& keys) {
  f.add("--prompt-key", keys.prompt, "The key of a row's prompt, such as question or turns.0");
  f.add("--input-key", keys.input, "The key of a text that follows the prompt, after a blank line");
  f.add("--system-key", keys.system, "The key of a row's system message");
  f.add("--history-key", keys.history, "The key of the turns before the prompt");
}

void add_row_key_fields(Fields& f, RowKeys& keys) {
  add_prompt_key_fields(f, keys);
  f.add("--completion-key", keys.completion, "The key of a row's completion");
  f.add("--reasoning-key", keys.reasoning, "The key of the reasoning that leads to it");
  f.add("--text-key", keys.text, "Or the key of a text or a chat that is trained whole");
}

}  // namespace lathe
