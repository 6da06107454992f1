#include "text/tokenizer/merge_files.h"

#include <algorithm>
#include <sstream>

#include "core/error.h"
#include "core/json.h"
#include "core/limits.h"

namespace lathe {
namespace {

std::string merge_list(const Path& file) {
  std::istringstream lines{std::string(without_bom(read_small_file(file)))};
  std::string list, line;
  for (int64_t number = 1; std::getline(lines, line); ++number) {
    if (line.ends_with('\r')) line.pop_back();
    if (line.empty() || (number == 1 && line.starts_with("#version"))) continue;
    if (std::count(line.begin(), line.end(), ' ') != 1)
      fail_input("{}:{}: expected two tokens and a space between. Name GPT-2's merges.txt.", file.string(),
                 number);
    list += (list.empty() ? "" : ",") + to_line(line);
  }
  return list;
}

}  // namespace

std::string tokenizer_json_of(const Path& vocabulary, const Path& merges) {
  const std::string tokens(without_bom(read_small_file(vocabulary)));
  const Json ids = parse_json_or_null(tokens);
  const auto end = ids.find("<|endoftext|>");
  if (end == ids.end() || !end->is_number_unsigned()) {
    fail_input(
        "{}: expected a JSON object of tokens and their ids, <|endoftext|> among them. Name GPT-2's "
        "vocab.json.",
        vocabulary.string());
  }
  return fmt::format(
      R"({{"version": "1.0", "normalizer": null, "post_processor": null, "pre_tokenizer": {0}, "decoder": {0},
"added_tokens": [{{"id": {1}, "content": "<|endoftext|>", "single_word": false, "lstrip": false,
                  "rstrip": false, "normalized": false, "special": true}}],
"model": {{"type": "BPE", "vocab": {2}, "merges": [{3}]}}}}
)",
      R"({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": true})",
      end->get<uint64_t>(), tokens, merge_list(merges));
}

}  // namespace lathe
