#include <fmt/format.h>
#include <fmt/ranges.h>

#include "checkpoints/load.h"
#include "cli/command.h"
#include "core/error.h"
#include "models/model.h"
#include "text/utf8.h"

namespace lathe::cli {

int tokenize(Invocation& call) {
  std::string name;
  Path input;
  std::optional<std::string> given;
  bool add_special = true;
  call.flags.add("--tokenizer,--model", name, "A file, a folder, a hub name or 'bytes'");
  call.flags.required();
  call.flags.add("--input", input, "A UTF-8 file, taken byte for byte");
  call.flags.add("--text", given, "Or the text itself");
  call.flags.add_negated("--no-special", add_special, "Leave out what the tokenizer adds, such as BOS");
  if (!call.parse()) return kDone;
  if (given.has_value() == !input.empty()) fail_input("give either --input FILE or --text TEXT.");
  const std::string text = given ? *given : read_file(input);
  if (const std::optional<size_t> at = find_invalid_utf8(text)) {
    fail_input("{}:{}: not valid UTF-8. Convert it, with iconv for example.",
               given ? "--text" : input.string(),
               1 + std::count(text.begin(), text.begin() + static_cast<ptrdiff_t>(*at), '\n'));
  }
  print(
      fmt::format("[{}]\n", fmt::join(load_text_format(name).tokenizer->encode(text, add_special).ids, ",")));
  return kDone;
}

}  // namespace lathe::cli
