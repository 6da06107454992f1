#include "core/json.h"
#include "core/progress.h"
#include "data/readers/records.h"
#include "fuzz/target.h"

namespace lathe::fuzz {
namespace {

using namespace std::string_literals;

std::string rows_in(const Path& path, const char* encoding, size_t block_bytes) {
  std::string rows;
  for (RecordFile file(path, true, ReadOptions{.encoding = encoding}, block_bytes);; file.next_block()) {
    for (int64_t i = 0; i < file.size(); ++i)
      file.visit(i, [&](const Json& row) { rows += std::to_string(file.line(i)) + to_line(row); });
    if (file.is_last_block()) return rows;
  }
}

// A file of rows. The length of the second part chooses its name, and that of the third its encoding.
void run_rows(const Parts& parts) {
  constexpr const char* kNames[] = {"a.csv", "a.jsonl", "a.tsv", "a"};
  constexpr const char* kEncodings[] = {"", "windows-1252", "shift_jis", "iso-2022-jp"};
  set_quiet(true);
  const char* encoding = kEncodings[parts[2].size() % std::size(kEncodings)];
  const Path path = scratch_file(kNames[parts[1].size() % std::size(kNames)], parts[0]);
  require(rows_in(path, encoding, 1 << 15) == rows_in(path, encoding, 7),
          "the size of blocks makes no difference");
}

std::vector<Parts> row_seeds() {
  return {
      {"\ufeffTitle\r\n\r\n Prompt ;completion\r\n\"a;\"\"b\"\"\nc\";007\r\n;\r\nnull;é\r\n"},
      {"sep=,\nmessages,tools\n\"[{'role': 'user', 'content': 'a\\'\\x41\\U0001f600'}\n {'role': None}]\","
       "\"array([{'a': (True, -1.5e3)}], dtype=object)\"\n"},
      {"{\"text\": \"a\\\"}\"}\n\n{\"messages\": [{\"role\": \"user\"}]}\r\n", "1"},
      {"{\"n\": [NaN, -Infinity, 1.10, 1e999, -0, 15511210043330985984000000, 0.5], \"n\": \"1.0\"}", "1"},
      {"text,label\na,b\nText, LABEL\nprompt,output\nlabel,text\n"},
      {"text\ncaf\xe9 \x93\x80\x94\n", "", "1"},
      {"text\n\x93\xfa\x96\x7b\x95\x5c\n", "", "12"},
      {"text\n\x1b$BF|K\\\x1b(B\n", "", "123"},
      {" [{\"text\": \"]\"},\n {\"text\": \"b\"}]", "1"},
      {"prompt\tcompletion\n\"a\tb\nprompt\tcompletion\nc\td", "12"},
      {"\xff\xfet\0e\0x\0t\0\n\0=\xd8\0\xde\n\0"s, "123"}};
}

}  // namespace

const Target kRows{"rows", run_rows, row_seeds};

}  // namespace lathe::fuzz
