#include <fmt/format.h>
#include <fmt/ranges.h>

#include "checkpoints/load.h"
#include "cli/command.h"
#include "core/error.h"
#include "data/readers/read_options.h"
#include "models/model.h"
#include "text/encoding.h"
#include "text/utf8.h"

namespace lathe::cli {
namespace {

int64_t line_at_end(std::string_view text) { return 1 + std::count(text.begin(), text.end(), '\n'); }

// Unlike a file of data, it keeps its line ends and its byte-order mark.
std::string read_exact_text(const Path& file, const std::string& encoding) {
  std::string bytes = read_file(file);
  if (encoding.empty()) {
    if (const std::optional<size_t> at = find_invalid_utf8(bytes))
      refuse_as_utf8(file.string(), line_at_end(std::string_view(bytes).substr(0, *at)), bytes[*at]);
    return bytes;
  }
  std::string text;
  std::string_view rest = bytes;
  if (!Utf8Converter(encoding).convert(rest, text, true))
    refuse_as(encoding, file.string(), line_at_end(text));
  return text;
}

}  // namespace

int tokenize(Invocation& call) {
  std::string name, encoding;
  Path input;
  std::optional<std::string> given;
  bool add_special = true;
  call.flags.add("--tokenizer,--model", name, "A file, a folder, a hub name or 'bytes'");
  call.flags.required();
  call.flags.add("--input", input, "A text file, taken character for character");
  add_encoding_field(call.flags, encoding);
  call.flags.add("--text", given, "Or the text itself");
  call.flags.add_negated("--no-special", add_special, "Leave out what the tokenizer adds, such as BOS");
  if (!call.parse()) return kDone;
  if (given.has_value() == !input.empty()) fail_input("give either --input FILE or --text TEXT.");
  if (given && !encoding.empty()) fail_input("--encoding has no effect with --text. Use --input FILE.");
  const std::string text = given ? *given : read_exact_text(input, encoding);
  if (const std::optional<size_t> at = find_invalid_utf8(text)) {
    fail_input("--text:{}: not valid UTF-8. Convert it, with iconv for example.",
               line_at_end(std::string_view(text).substr(0, *at)));
  }
  print(
      fmt::format("[{}]\n", fmt::join(load_text_format(name).tokenizer->encode(text, add_special).ids, ",")));
  return kDone;
}

}  // namespace lathe::cli
