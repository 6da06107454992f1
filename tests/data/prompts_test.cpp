#include "data/examples/prompts.h"

#include "core/random.h"
#include "data/corpus/documents.h"
#include "data/formats_under_test.h"
#include "text/text_file.h"

namespace lathe {
namespace {

using testing::ElementsAre;

constexpr int64_t kVocabulary = 1000;

std::vector<std::string> prompts_in(const std::string& bytes, const TextFormat& format, PromptUse use,
                                    const std::string& key = "") {
  const TempFolder folder;
  std::vector<std::string> prompts;
  for (const PromptRow& row :
       read_prompts(folder.write("in.jsonl", bytes), {{.prompt = key}}, format, use, kVocabulary))
    prompts.push_back(spelled(row.ids));
  return prompts;
}

std::vector<TokenId> stream_of(const char* name, const std::string& bytes, const std::string& key = "") {
  const TempFolder folder;
  ThreadPool threads(2);
  return read_token_stream(folder.write(name, bytes), ReadOptions{{.text = key}}, base_format(), threads);
}

TEST(Prompts, GeneratingOpensAnAnswerAndScoringDoesNot) {
  const std::string rows = R"({"prompt": "p"}
                              {"text": "t"}
                              {"messages": [{"role": "user", "content": "m"}]}
                              {"ids": [0, 1], "prompt": "ids win"})";
  const TextFormat chat = chat_format(kMarkerTemplate);
  EXPECT_THAT(prompts_in(rows, chat, PromptUse::generate),
              ElementsAre("<s>U: p;A: ", "<s> t", "<s>U: m;A: ", "<s></s>"));
  EXPECT_THAT(prompts_in(rows, chat, PromptUse::score), ElementsAre("<s> p", "<s> t", "<s>U: m;", "<s></s>"));
  EXPECT_THAT(prompts_in(rows, base_format(), PromptUse::generate),
              ElementsAre("<s> p", "<s> t", "<s> User:\nm\n\nAssistant:\n", "<s></s>"));
  EXPECT_THAT(prompts_in(R"({"turns": ["x", "y"]})", chat, PromptUse::generate, "turns.1"),
              ElementsAre("<s>U: y;A: "));
}

TEST(Prompts, ATrainingRowGivesTheStartOfItsExample) {
  const TempFolder folder;
  ThreadPool threads(1);
  for (const char* row :
       {R"({"instruction": "i", "input": "n", "output": "o"})", R"({"instruction": "i", "response": "o"})",
        R"({"system": "s", "question": "q", "answer": "o"})"}) {
    const Path path = folder.write("row.json", row);
    for (const TextFormat& format : {base_format(), chat_format(kMarkerTemplate)}) {
      std::vector<TokenId> ids = read_prompts(path, {}, format, PromptUse::generate, kVocabulary).at(0).ids;
      ids.insert(ids.end(), {format.tokenizer->find("o").value(), 1});
      EXPECT_EQ(ids, load_dataset({path}, {}, format, 1000, threads).examples.at(0).ids) << row;
    }
  }
}

TEST(Prompts, AChatGivesTheStartOfItsExample) {
  Json messages = Json::parse(R"([{"role": "system", "content": "s"}, {"role": "user", "content": "a"},
                                  {"role": "assistant", "content": "Yes"}, {"role": "user", "content": "b"}])");
  Json answered = messages;
  answered.push_back({{"role", "assistant"}, {"content", "o"}});
  const TempFolder folder;
  const Path path = folder.write("row.json", Json{{"messages", answered}}.dump());
  ThreadPool threads(1);
  for (const TextFormat& format : {base_format(), chat_format(kHeaderTemplate)}) {
    std::vector<TokenId> ids = load_dataset({path}, {}, format, 1000, threads).examples.at(0).ids;
    ids.resize(ids.size() - 2);  // the answer and its end
    EXPECT_EQ(encode_chat(messages, format), ids);
  }
}

TEST(Prompts, AHeldOutChatDoesNotShowItsAnswer) {
  const std::string rows =
      R"({"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]}
                              {"prompt": "q", "completion": "a"})";
  EXPECT_THAT(prompts_in(rows, chat_format(kMarkerTemplate), PromptUse::generate),
              ElementsAre("<s>U: q;A: ", "<s>U: q;A: "));
}

TEST(Prompts, IdsNeedNoTokenizerAndBadRowsAreNamed) {
  EXPECT_THAT(prompts_in(R"({"ids": [1]})", {}, PromptUse::score), ElementsAre("</s>"));
  const std::pair<const char*, const char*> rows[] = {
      {R"({"ids": [1000]})", "from 0 to 999"},     {R"({"ids": [-1]})", "-1 is not"},
      {R"({"ids": [1.5]})", "1.5 is not"},         {R"({"ids": []})", "empty"},
      {R"({"prompt": "p"})", "needs a tokenizer"}, {R"({"promt": "p"})", "\"promt\""}};
  for (const auto& [row, cause] : rows) {
    const std::string bytes = std::string("{\"ids\": [1]}\n") + row;
    EXPECT_THAT([&] { prompts_in(bytes, {}, PromptUse::generate); }, refuses_with("in.jsonl:2: ", cause));
  }
}

TEST(Text, LosesItsMarkAndReturnsAndNothingElse) {
  const TempFolder folder;
  const Path path = folder.write("notes", "\xEF\xBB\xBF[1] a\r\n\r\nb\rc </s> ");
  EXPECT_EQ(decode_text_file(path), "[1] a\n\nb\nc </s> ");
  EXPECT_FALSE(holds_rows(path));
  EXPECT_TRUE(holds_rows(folder.write("rows", R"({"ids": [1]})")));
  EXPECT_THAT([&] { decode_text_file(folder.write("bad.txt", "a\r\nb\xFF")); },
              refuses_with("bad.txt:2: ", "UTF-8"));
}

TEST(TokenStream, EndsEachDocumentAndReadsSpecialTokensInText) {
  EXPECT_EQ(spelled(stream_of("a.jsonl", R"({"text": "p"} {"text": ""} {"Text": "q"})")),
            "<s> p</s><s> q</s>");
  EXPECT_EQ(spelled(stream_of("a.json", R"([{"doc": {"body": "p"}}])", "doc.body")), "<s> p</s>");
  EXPECT_THAT(stream_of("a.txt", "<|eot_id|>"), ElementsAre(0, 4, 1));
  EXPECT_THAT([] { stream_of("a.jsonl", R"({"body": "p"})"); },
              refuses_with("a.jsonl:1: ", "\"body\"", "--text-key"));
}

TEST(TokenStream, LongTextSharedAmongThreadsEqualsOnePass) {
  constexpr size_t kBytes = 800'000;
  const char* words[] = {"aaa", " Yes", "a", "\n", " ", "é", "</s>", "es"};
  std::string mixed;
  for (int i = 0; mixed.size() < kBytes; ++i) mixed += words[random_bits(1, i) % std::size(words)];
  // One endless word merges differently from each starting point.
  for (const std::string& text : {mixed, "x" + std::string(kBytes, 'a')}) {
    std::vector<TokenId> expected = base_format().tokenizer->encode(text, true).ids;
    expected.push_back(1);
    EXPECT_TRUE(stream_of("long.txt", text) == expected);
  }
}

}  // namespace
}  // namespace lathe
