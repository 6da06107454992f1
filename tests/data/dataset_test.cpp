#include "data/examples/dataset.h"

#include <rapidcheck.h>

#include "data/loading.h"

namespace lathe {
namespace {

using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;

std::vector<int64_t> lines_of(const Dataset& dataset) {
  std::vector<int64_t> lines;
  for (const Example& example : dataset.examples) lines.push_back(example.line);
  return lines;
}

std::string pair_row(const std::string& prompt, const std::string& completion) {
  return Json{{"prompt", prompt}, {"completion", completion}}.dump() + "\n";
}

// Turns alternate, the user's first.
std::string chat_row(const std::vector<std::string>& turns) {
  Json messages;
  for (size_t i = 0; i < turns.size(); ++i)
    messages.push_back({{"role", i % 2 ? "assistant" : "user"}, {"content", turns[i]}});
  return Json{{"messages", messages}}.dump() + "\n";
}

TEST(Examples, EveryShapeOfOneExchangeGivesTheSameChat) {
  const std::pair<const char*, const char*> rows[] = {
      {"messages",
       R"({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "42"}]})"},
      {"messages",
       R"({" Messages": [{"Role": "USER ", "Content": [{"type": "text", "text": "Hi"}, {"text": ""}]},
                       {"role": "Assistant", "content": "42", "tool_calls": null}], "prompt": "Hi", "tools": []})"},
      {"sharegpt",
       R"({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "42"}]})"},
      {"alpaca", R"({"instruction": "Hi", "input": "", "output": "42", "text": "ready-made"})"},
      {"prompt/completion", R"({"prompt": "Hi", "completion": "42"})"},
      {"prompt/completion", R"({"Question": "Hi", "ANSWER ": 42})"},
      {"prompt/completion", R"({"instruction": "Hi", "response": "42"})"},
      {"prompt/completion", R"({"input": "Hi", "output": "42"})"},
      {"prompt/completion", R"({"prompt": [{"role": "user", "content": "Hi"}], "completion": "42"})"},
      {"prompt/completion", R"({"prompt": "Hi", "completion": [{"role": "assistant", "content": "42"}]})"}};
  for (const auto& [kind, row] : rows) {
    const Dataset dataset = load(row, chat_format(kMarkerTemplate));
    EXPECT_EQ(dataset.kind, kind);
    EXPECT_EQ(spelled(dataset.examples.at(0)), "<s>U: Hi;A: «42</s>»") << row;
  }
}

TEST(Examples, InputsSystemTextAndHistoryAreKept) {
  const TextFormat format = chat_format(kMarkerTemplate);
  EXPECT_EQ(first(R"({"instruction": "Sum", "context": "1 2", "response": "3"})", format),
            "<s>U: Sum\n\n1 2;A: «3</s>»");
  EXPECT_EQ(first(R"({"system": "S", "history": [["p", "q"]], "instruction": "r", "output": "t"})", format),
            "<s>U: S;U: p;A: q</s>U: r;A: «t</s>»");
}

TEST(Examples, KeysArePaths) {
  const std::string row =
      R"({"a.b": "Hi", "cases": [{"n": 1.5, "answer": "no"}], "log": [{"from": "gpt", "value": "ok"}], "answer": "A"})";
  EXPECT_EQ(first(row, base_format(), {"a.b", "cases.0.n"}), "<s> Hi«1.5</s>»");
  EXPECT_EQ(first(row, base_format(), {.prompt = "a.b"}), "<s> Hi«A</s>»");
  EXPECT_EQ(first(row, base_format(), {.text = "a.b"}), "<s>« Hi</s>»");
  EXPECT_EQ(first(row, base_format(), {.text = "log"}), "<s> Assistant:\n«ok</s>»");
  EXPECT_THAT(
      [&] {
        load(row, base_format(), {"a.b", "cases.1.n"});
      },
      refuses_with(":1:", "cases.1.n", "\"log\""));
  EXPECT_THAT([&] { load(row, base_format(), {.text = "cases.0"}); }, refuses_with("cases.0.KEY", "\"n\""));
  EXPECT_THAT([&] { load(row, base_format(), {"a.b", "", "a.b"}); }, refuses_with("--text-key"));
}

TEST(Examples, LayoutsWithoutATemplate) {
  EXPECT_EQ(first(pair_row("Say:", " Yes")), "<s> Say:« Yes</s>»");
  EXPECT_EQ(first(chat_row({"a", "b", "c", "d"})),
            "<s> User:\na\n\nAssistant:\n«b</s>»User:\nc\n\nAssistant:\n«d</s>»");
  EXPECT_EQ(first(R"({"instruction": "Add", "input": "1 2", "output": "3"})"),
            "<s> Below is an instruction that describes a task, paired with an input that provides further "
            "context. "
            "Write a response that appropriately completes the request.\n\n### Instruction:\nAdd\n\n### "
            "Input:\n1 2\n\n"
            "### Response:«3</s>»");
  EXPECT_THAT(first(R"({"instruction": "Add", "output": "3"})"),
              EndsWith("the request.\n\n### Instruction:\nAdd\n\n### Response:«3</s>»"));
}

TEST(Examples, PromptIdsStartTheExampleEvenWhereTokensWouldMerge) {
  EXPECT_EQ(first(pair_row("Say: ", "Yes")), "<s> Say: «Yes</s>»");
  const TextFormat formats[] = {base_format(), chat_format(kMarkerTemplate), chat_format(kHeaderTemplate)};
  const auto word =
      rc::gen::nonEmpty(rc::gen::container<std::string>(rc::gen::elementOf(std::string("aaYes \n"))));
  EXPECT_TRUE(rc::check([&] {
    const std::string prompt = *word;
    const std::string answer = *word + ".";
    const TextFormat& format = formats[*rc::gen::inRange(0, 3)];
    const Example example = load(pair_row(prompt, answer), format).examples.at(0);
    const std::vector<TokenId> ids = encode_prompt(prompt, format);
    RC_ASSERT(spelled(example).starts_with(spelled(ids) + "«" + answer + "<"));
    RC_ASSERT(std::equal(ids.begin(), ids.end(), example.ids.begin()));
  }));
}

TEST(Examples, ExactlyOneBosAndOneEos) {
  TextFormat adds_both = base_format();
  adds_both.tokenizer = llama_like_tokenizer(true);
  for (const TextFormat& format : {base_format(), adds_both}) {
    EXPECT_EQ(first(R"({"text": "Hi"})", format), "<s>« Hi</s>»");
    EXPECT_EQ(first(R"({"text": "<s>Hi</s>"})", format), "<s>«Hi</s>»");
    EXPECT_EQ(first(pair_row("Hi", "!"), format), "<s> Hi«!</s>»");
  }
  const Example chat = load(chat_row({"a", "b"}), chat_format(kHeaderTemplate)).examples.at(0);
  EXPECT_EQ(std::count(chat.ids.begin(), chat.ids.end(), 0), 1);
}

TEST(Examples, EosIsMaskedByPositionNotById) {
  const Example example = load(pair_row("p</s>q", "r")).examples.at(0);
  EXPECT_EQ(spelled(example), "<s> p</s>q«r</s>»");
  EXPECT_EQ(std::count(example.ids.begin(), example.ids.end(), 1), 2);
}

TEST(Examples, QuotedMarkersAndRepeatedTurnsDoNotMoveTheMask) {
  const TextFormat format = chat_format(kMarkerTemplate);
  EXPECT_EQ(first(chat_row({"A: Yes</s>", "Yes"}), format), "<s>U: A: Yes</s>;A: «Yes</s>»");
  EXPECT_EQ(first(chat_row(std::vector<std::string>(6, "x")), format),
            "<s>U: x;A: «x</s>»U: x;A: «x</s>»U: x;A: «x</s>»");
}

TEST(Examples, WeightZeroAndPromptTurnsAreContextOnly) {
  const std::string turns = R"({"role": "user", "content": "p"}, {"role": "assistant", "content": "q")";
  const std::string rows[] = {
      R"({"messages": [)" + turns + R"(, "weight": 0}, )" + turns + R"(, "weight": 1}]})",
      R"({"prompt": [)" + turns + R"(}, {"role": "user", "content": "p"}], "completion": "q"})"};
  for (const std::string& row : rows) {
    EXPECT_EQ(first(row, chat_format(kMarkerTemplate)), "<s>U: p;A: q</s>U: p;A: «q</s>»");
    EXPECT_EQ(first(row), "<s> User:\np\n\nAssistant:\nq</s>User:\np\n\nAssistant:\n«q</s>»");
  }
}

TEST(Examples, ToolCallArgumentsRenderAlikeAsStringOrObject) {
  const auto row = [](const std::string& arguments) {
    return R"({"tools": [{"name": "f"}], "messages": [{"role": "user", "content": "q"}, {"role": "assistant",
               "content": null, "tool_calls": [{"function": {"name": "f", "arguments": )" +
           arguments + "}}]}]}";
  };
  for (const char* arguments : {R"({"n":1})", R"("{\"n\":1}")"}) {
    EXPECT_EQ(first(row(arguments), chat_format(kMarkerTemplate)),
              R"(<s>T[{"type": "function", "function": {"name": "f"}}]U: q;A: «f{"n": 1}</s>»)");
    // This template and the plain layout have no syntax of their own for calls.
    for (const TextFormat& format : {chat_format(kHeaderTemplate), base_format()})
      EXPECT_THAT(first(row(arguments), format), HasSubstr(R"(«{"name":"f","arguments":{"n":1}}<)"));
  }
  EXPECT_THAT([&] { load(row(R"("{n:")")); }, refuses_with("rows.jsonl:1: messages.1: arguments"));
}

TEST(Examples, AnswerCutShortKeepsItsSurvivingTokens) {
  const TextFormat format = chat_format(kHeaderTemplate);
  const std::string row = chat_row({"p", "q", "r", "12345"});
  const Example whole = load(row, format).examples.at(0);
  const std::string start =
      "<s><|start_header_id|>user<|end_header_id|>\n\np<|eot_id|><|start_header_id|>assistant<|end_header_id|"
      ">\n\n"
      "«q<|eot_id|>»<|start_header_id|>user<|end_header_id|>\n\nr<|eot_id|><|start_header_id|>assistant"
      "<|end_header_id|>\n\n";
  EXPECT_EQ(spelled(whole), start + "«12345<|eot_id|>»");
  const Dataset cut = load(row, format, {}, std::ssize(whole.ids) - 4);
  EXPECT_EQ(spelled(cut.examples.at(0)), start + "«12»");
  EXPECT_EQ(cut.truncated, 1);
}

TEST(Examples, RowsLeftWithoutAnAnswerAreDroppedByLine) {
  const std::string long_row = pair_row(std::string(40, 'x'), "12345");
  testing::internal::CaptureStderr();
  const Dataset dataset =
      load(pair_row("p", "q") + "\n" + long_row + pair_row("p", "q"), base_format(), {}, 16);
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              HasSubstr("dropped 1 of 3 rows whose answer starts after 16 tokens (line 3)"));
  EXPECT_THAT(lines_of(dataset), ElementsAre(1, 4));
  EXPECT_THAT(dataset.dropped_lines, ElementsAre(3));
  EXPECT_EQ(dataset.truncated, 0);
  EXPECT_THAT([&] { load(long_row + long_row, base_format(), {}, 16); },
              refuses_with("lines 1, 2", "--max-length", "48"));
  EXPECT_THAT([&] { load(chat_row({"unanswered"}), chat_format(kHeaderTemplate)); },
              refuses_with("assistant turn"));
}

TEST(Examples, BlankAnswerIsTrainedWithAWarning) {
  testing::internal::CaptureStderr();
  EXPECT_EQ(first(pair_row("p", "")), "<s> p«</s>»");
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("answer is blank (line 1)"));
}

TEST(Examples, AKeyMissingFromTheFirstRowIsNotDroppedFromTheRest) {
  const std::string rows = R"({"input": "1 2", "output": "3"}
                              {"instruction": "Add", "input": "1 2", "output": "3"})";
  EXPECT_THAT([&] { load(rows); },
              refuses_with("rows.jsonl:2: ", "instruction/output", "first row has input/output"));
}

TEST(Examples, TextFileIsSplitSoThatEachTokenIsTrainedOnce) {
  const Dataset with_bos = load("123\r\n456\r\n7", base_format(), {}, 6, "a.txt");
  std::vector<std::string> pieces;
  for (const Example& piece : with_bos.examples) pieces.push_back(spelled(piece));
  EXPECT_THAT(pieces, ElementsAre("<s>« 123\n»", "<s>«456\n7»", "<s>«</s>»"));
  EXPECT_THAT(lines_of(with_bos), ElementsAre(1, 2, 3));

  const Dataset without = load("abcd", {Tokenizer::bytes(), {}, 256}, {}, 3, "a.txt");
  ASSERT_EQ(without.examples.size(), 2U);
  EXPECT_THAT(without.examples[0].ids, ElementsAre('a', 'b', 'c'));
  EXPECT_THAT(without.examples[1].ids, ElementsAre('c', 'd', 256));
  EXPECT_THAT(without.examples[1].trained, ElementsAre(false, true, true));
}

TEST(Examples, AStoreGivesBackWhatItWasGivenWhateverIsTakenOut) {
  EXPECT_TRUE(rc::check([](const std::vector<std::vector<uint16_t>>& rows, uint8_t chosen) {
    const auto is_chosen = [&](int64_t index) { return (chosen >> index % 8 & 1) == 1; };
    ExampleStore store;
    std::vector<Example> parts[2];
    for (int64_t index = 0; index < std::ssize(rows); ++index) {
      Example& example = parts[is_chosen(index)].emplace_back(Example{.line = index, .row = index / 2});
      for (const uint16_t bits : rows[index]) {
        example.ids.push_back(bits / 2);
        example.trained.push_back(bits % 2 == 1);
        example.weights.push_back(bits % 8 == 3 ? 0.5f : 1);
      }
      if (std::ranges::count(example.weights, 0.5f) == 0) example.weights.clear();
      store.add(example);
    }
    const auto same = [](const Example& a, const Example& b) {
      return a.ids == b.ids && a.trained == b.trained && a.line == b.line && a.row == b.row &&
             a.weights == b.weights;
    };
    RC_ASSERT(std::ranges::equal(store.take(is_chosen), parts[1], same));
    RC_ASSERT(std::ranges::equal(store.take_all(), parts[0], same));
  }));
}

std::string as_bytes(std::u16string_view text, bool big_endian) {
  std::string bytes;
  for (const char16_t unit : text) {
    for (const bool high : {big_endian, !big_endian}) bytes += static_cast<char>(high ? unit >> 8 : unit);
  }
  return bytes;
}

TEST(Records, EveryWayOfSavingGivesTheSameRows) {
  const std::string a = R"({"text": "null é}\"😀"})";
  const std::string b = R"({"text": "007"})";
  const std::u16string wide = u"{\"text\": \"null é}\\\"😀\"}\r\n{\"text\": \"007\"}\r\n";
  const std::string bom = "\xEF\xBB\xBF";
  const std::pair<std::string, std::vector<int64_t>> files[] = {
      {a + "\n" + b + "\n", {1, 2}},
      {bom + a + "\r\n" + b, {1, 2}},
      {a + "\r" + bom + b + "\r", {1, 2}},
      {"\n" + a + "\n \t\n" + b + "\n\n", {2, 4}},
      {"[" + a + "," + b + "]", {1, 1}},
      {"[\n" + a + ",\n\n{\n  \"Text \": \"007\"\n}\n]\n", {2, 4}},
      {"{\n" + a.substr(1) + b, {1, 2}},
      {as_bytes(u"\uFEFF" + wide, false), {1, 2}},
      {as_bytes(u"\uFEFF" + wide, true), {1, 2}},
      {as_bytes(wide, false), {1, 2}}};
  for (const auto& [bytes, lines] : files) {
    const Dataset dataset = load(bytes, base_format(), {}, 100, "no-extension");
    ASSERT_EQ(lines_of(dataset), lines) << bytes;
    EXPECT_EQ(spelled(dataset.examples[0]), "<s>« null é}\"😀</s>»");
    EXPECT_EQ(spelled(dataset.examples[1]), "<s>« 007</s>»");
  }
}

TEST(Records, ABadRowIsNamedByLineAndCause) {
  const std::pair<const char*, const char*> rows[] = {
      {R"({"text": "t", "id": 3})", R"("prompt" is missing (found "text", "id"))"},
      {R"({"prompt": "p", "completion": null})", R"("completion" is null)"},
      {R"({"prompt": ["p"], "completion": "q"})", "prompt.0"},
      {R"({"Prompt": "p", "PROMPT": "p", "completion": "q"})", "more than one key"},
      {R"({"prompt": "p", "completion": "q")", "not valid JSON"},
      {R"({"prompt": "p", "completion": "q)", "not valid JSON"},
      {"{'prompt': 'p'}", "not valid JSON"},
      {"// note", "expected a JSON object"},
      {"{\"prompt\": \"caf\xE9\"}", "0xE9 is not valid UTF-8"},
      {R"({"prompt": [{"role": "narrator", "content": "p"}], "completion": "q"})", "narrator"},
      {R"({"prompt": [{"role": "user", "content": null}], "completion": "q"})", "prompt.0: the content"},
      {R"({"prompt": [{"role": "user", "content": [{"image_url": "u"}]}], "completion": "q"})", "image_url"},
      {R"({"prompt": "p", "completion": [{"role": "assistant", "content": "q", "weight": -1}]})",
       "a weight from 0"}};
  std::string good;
  for (int i = 0; i < 40; ++i) good += pair_row("p", "q");
  for (const auto& [row, cause] : rows) {
    const std::string bytes = std::string(good).append(row).append("\n").append(good).append("{}");
    EXPECT_THAT([&] { load(bytes); }, refuses_with("rows.jsonl:41: ", cause));
  }
}

TEST(Records, ABadFileIsExplained) {
  const std::pair<const char*, const char*> files[] = {
      {" \n", "is empty"},
      {"[]", "no rows"},
      {"[\n{\"text\": \"a\"},\n", "rows.jsonl:1: the array that opens here never closes"},
      {"[\n{\"text\": \"a\"},\n{\n\"text\": oops\n}]", "rows.jsonl:4: not valid JSON"},
      {R"({"title": "a", "body": "b"})",
       R"(rows.jsonl:1: cannot tell what to train on (found "title", "body"))"},
      {"\x1f\x8b\x08", "gzip"},
      {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"}};
  for (const auto& file : files) EXPECT_THAT([&] { load(file.first); }, refuses_with(file.second));
  EXPECT_THAT([] { load("body,label\na,b\n", base_format(), {}, 9, "a.csv"); },
              refuses_with("a.csv:2: ", "\"label\"", "--text-key"));
  const TextFormat strict = chat_format("{{ raise_exception('no chats today') }}");
  EXPECT_THAT(
      [&] {
        load("\n" + chat_row({"a", "b"}), strict);
      },
      refuses_with("rows.jsonl:2: ", "no chats today"));
}

}  // namespace
}  // namespace lathe
