#include "core/random.h"
#include "data/formats_under_test.h"
#include "data/readers/records.h"
#include "text/tokenizer/plain_text.h"

namespace lathe {
namespace {

// Each row with its line, or the text, and then any error.
std::string contents_of(const Path& path, size_t block_bytes) {
  std::string contents;
  try {
    RecordFile file(path, false, {}, block_bytes);
    for (;; file.next_block()) {
      if (!file.holds_rows()) contents += file.text();
      if (block_bytes % 2 == 0) file.read_ahead();
      for (int64_t i = 0; i < file.size(); ++i)
        file.visit(i, [&](const Json& row) { contents += std::to_string(file.line(i)) + to_line(row); });
      if (file.is_last_block()) return contents;
    }
  } catch (const InputError& error) {
    return std::string("error: ") + error.what();
  }
}

std::string repeated(const std::string& text, int times) {
  std::string all;
  while (times-- > 0) all += text;
  return all;
}

TEST(Blocks, TheirSizeMakesNoDifference) {
  using namespace std::string_literals;
  const std::string row = "{\"text\": \"é😀 \\\" } \\\\\", \"more\": [{\"a\": {}}]}";
  const std::string rows = repeated(row + "\r\n\r\n", 5);
  const std::pair<std::string, std::string> files[] = {
      {"\xEF\xBB\xBF" + repeated("é😀\r\n\r", 40), repeated("é😀\n\n", 40)},
      {"\xFF\xFE" + repeated("a\0\r\0\n\0\x3D\xD8\x00\xDE"s, 40), repeated("a\n😀", 40)},
      {repeated("line\r\n", 50) + "\xF0\x9F", ":51: byte 0xF0"},
      {std::string(100, ' ') + rows + "\xEF\xBB\xBF" + row + std::string(100, '\n'), "11{\"text\""},
      {"[\n" + repeated(row + ",\n", 5) + "{\n\"text\":\n\"" + std::string(300, 'x') + "\"\n}]",
       "7{\"text\":\"xx"},
      {"[\n" + repeated(row + ",\n", 5), ":1: the array that opens here never closes"},
      {rows + "{\"text\": \"a\"\n" + rows, ":11: not valid JSON"},
      {rows + "{\"text\": \"a", ":11: not valid JSON"}};
  const TempFolder folder;
  for (const auto& [bytes, expected] : files) {
    const Path path = folder.write("data", bytes);
    const std::string whole = contents_of(path, 1 << 20);
    EXPECT_THAT(whole, testing::HasSubstr(expected));
    for (size_t block = 32; block < 100; ++block) ASSERT_EQ(contents_of(path, block), whole) << block;
  }
}

TEST(Blocks, TheyMayEndAnywhereInAnEncodedCharacter) {
  const std::array<const char*, 3> texts[] = {{"windows-1252", "caf\xe9 \x80\r\n", "café €\n"},
                                              {"shift_jis", "\x93\xfa\x96\x7b.", "日本."},
                                              {"iso-2022-jp", "\x1b$BF|K\\\x1b(B.", "日本."},
                                              {"gb18030", "\x94\x39\xfc\x36.", "😀."},
                                              {"windows-1258", "a\xec.e", "á.e"}};
  const TempFolder folder;
  for (const auto& [encoding, bytes, expected] : texts) {
    const Path path = folder.write("data.txt", repeated(bytes, 60));
    for (size_t block = 32; block < 48; ++block) {
      std::string text;
      for (TextStream stream(path, encoding); !stream.has_ended();) text += stream.read(block);
      ASSERT_EQ(text, repeated(expected, 60)) << encoding << " in blocks of " << block;
    }
  }
}

TEST(Blocks, TheyMayEndAnywhereInATable) {
  // Long enough to go on past what is read at once to find the header.
  const std::string top = "text,n\n" + std::string(256 << 10, 'x') + ",0\n";
  const std::string rows = repeated("\"é,\"\"\r\n\r\nb\",1\r\n\r\n5\" disk,2\n", 9);
  const std::pair<std::string, std::string> files[] = {
      {rows + "\"last\",3", R"(43{"text":"é,\"\n\nb","n":"1"}47{"text":"5\" disk","n":"2"}48{"text":"last")"},
      {rows + "\"open,3\nb,4\n", ":48: a quote"}};
  const TempFolder folder;
  for (const auto& [bytes, expected] : files) {
    const Path path = folder.write("data.csv", top + bytes);
    const std::string whole = contents_of(path, 1 << 20);
    EXPECT_NE(whole.find(expected), whole.npos);
    for (size_t block = 32; block < 64; ++block) ASSERT_TRUE(contents_of(path, block) == whole) << block;
  }
}

TEST(Blocks, ARowThatNeverClosesIsFoundWithoutReadingOn) {
  const TempFolder folder;
  const std::string rest = repeated("{\"text\": \"b\"}\n", 50'000);
  for (const char* broken : {"{\"text\": \"a\"\n", "{\"text\": \"a\n", "{\"text\": \"a\",\n"}) {
    const RecordFile file(folder.write("rows.jsonl", broken + rest), false, {}, 64);
    EXPECT_LT(file.text().size(), 1000);
    EXPECT_THAT([&] { file.visit(0, [](const Json&) {}); }, refuses_with("rows.jsonl:1: not valid JSON"));
  }
}

TEST(Blocks, ALongTextGivesTheIdsOfOnePassAsItArrives) {
  const char* words[] = {"aaa", " Yes", "a", "\n", " ", "</s>", "es"};
  std::string text;
  // A long word over the first seam, and another over the third and fourth.
  for (const auto& [word_at, length] : {std::pair{258'001, 9'000}, {700'003, 400'000}, {2'000'000, 1}}) {
    while (std::ssize(text) < word_at) text += words[random_bits(1, text.size()) % std::size(words)];
    text += std::string(length, 'a');
  }
  const Tokenizer& tokenizer = *base_format().tokenizer;
  const std::vector<TokenId> expected = tokenizer.encode(text, true).ids;
  ThreadPool threads(2);
  LongTextEncoder encoder(tokenizer, threads);
  std::vector<TokenId> ids;
  const auto add = [&](std::string_view block, bool is_last) {
    const std::vector<TokenId> more = encoder.add(block, is_last);
    ids.insert(ids.end(), more.begin(), more.end());
  };
  constexpr size_t kBlock = 333'333;
  for (size_t at = 0; at < text.size(); at += kBlock) add(std::string_view(text).substr(at, kBlock), false);
  EXPECT_GT(ids.size(), expected.size() / 2);
  add("", true);
  EXPECT_TRUE(ids == expected);
}

}  // namespace
}  // namespace lathe
