#include <sstream>

#include "data/examples/key_fields.h"
#include "data/loading.h"

// Nothing in a row is lost in silence.
namespace lathe {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

std::string marked(const std::string& row, const RowKeys& keys = {}) {
  return first(row, chat_format(kMarkerTemplate), keys);
}

std::vector<float> trained_weights(const Example& example) {
  std::vector<float> weights;
  for (size_t i = 0; i < example.ids.size(); ++i) {
    if (example.trained[i]) weights.push_back(example.weights.empty() ? 1 : example.weights[i]);
  }
  return weights;
}

// The key flags that a message names.
RowKeys advised_by(const std::string& message) {
  RowKeys keys;
  Fields fields;
  add_row_key_fields(fields, keys);
  fields.add("--weight-key", keys.weight, "");
  std::istringstream words(message);
  for (std::string flag, value; words >> flag;) {
    Field* field = flag.starts_with("--") ? fields.find(flag) : nullptr;
    if (field && words >> value)
      field->set({value.ends_with('.') ? value.substr(0, value.size() - 1) : value});
  }
  return keys;
}

std::string two_answers(const std::string& mark) {
  return R"({"messages": [{"role": "user", "content": "p"}, {"role": "assistant", "content": "5", )" + mark +
         R"(}, {"role": "user", "content": "q"}, {"role": "assistant", "content": "4"}]})";
}

TEST(Marks, OnATurnAreHonouredInEachSpelling) {
  for (const char* mark : {R"("weight": 0.0)", R"("loss_mask": 0)", R"("loss": false)", R"("train": false)",
                           R"("Training": "False")", R"("masked": true)", R"("label": false)",
                           R"("loss_scale": 0)", R"("step_loss_mask": 0)"}) {
    const Loaded loaded = load_with_log(two_answers(mark), chat_format(kMarkerTemplate));
    EXPECT_THAT(loaded.examples, ElementsAre("<s>U: p;A: 5</s>U: q;A: «4</s>»")) << mark;
    EXPECT_THAT(loaded.log, IsEmpty());
  }
  for (const char* mark :
       {R"("masked": false)", R"("train": true)", R"("loss_mask": 1)", R"("weight": null)"})
    EXPECT_EQ(marked(two_answers(mark)), "<s>U: p;A: «5</s>»U: q;A: «4</s>»") << mark;
  EXPECT_THAT([] { marked(two_answers(R"("train_detail": [{"begin_offset": 0, "train": false}])")); },
              refuses_with("whole turns"));
}

TEST(Marks, OnARowLeaveItOut) {
  for (const char* mark : {R"("label": false)", R"("kto_tag": false)", R"("train": 0)"}) {
    const Loaded loaded = load_with_log(
        fmt::format(R"({{"prompt": "p", "completion": "5", {}}} {{"prompt": "p", "completion": "4"}})", mark),
        base_format());
    EXPECT_THAT(loaded.examples, ElementsAre("<s> p«4</s>»"));
    EXPECT_THAT(loaded.log, HasSubstr("dropped 1 of 2 rows whose"));
  }
  EXPECT_EQ(marked(R"({"text": "p", "label": false})", {"text", "label"}), "<s>U: p;A: «false</s>»");
}

TEST(Weights, OfRowsAreUsedOnlyIfNamedAndMultiplyThoseOfTurns) {
  const std::string rows =
      R"({"prompt": "p", "completion": "1", "weight": 0} {"prompt": "p", "completion": "2", "weight": "2.50"})";
  const Loaded unnamed = load_with_log(rows, base_format());
  EXPECT_EQ(unnamed.examples.size(), 2U);
  const Dataset named = load(rows, base_format(), advised_by(unnamed.log));
  ASSERT_EQ(named.examples.size(), 1U);
  EXPECT_THAT(trained_weights(named.examples[0]), ElementsAre(2.5f, 2.5f));

  const std::string chat = R"({"w": 3, )" + two_answers(R"("weight": 0.5)").substr(1);
  for (const TextFormat& format : {base_format(), chat_format(kHeaderTemplate)})
    EXPECT_THAT(trained_weights(load(chat, format, {.weight = "w"}).examples.at(0)),
                ElementsAre(1.5f, 1.5f, 3, 3));
  EXPECT_THAT([] { marked(R"({"text": "p", "w": "heavy"})", {.weight = "w"}); },
              refuses_with(":1:", "\"w\" is \"heavy\""));
}

TEST(UnusedKeys, AreNamedOnceWithAdviceThatIsRight) {
  const std::tuple<const char*, RowKeys, const char*> cases[] = {
      {R"({"id": 7, "text": "Fine", "label": "pos"})", {}, "<s>U: Fine;A: «pos</s>»"},
      {R"({"q": "Sum", "input": "1 2", "a": "3"})", {"q", "a"}, "<s>U: Sum\n\n1 2;A: «3</s>»"},
      {R"({"q": "Sum", "system": "S", "a": "3"})", {"q", "a"}, "<s>U: S;U: Sum;A: «3</s>»"},
      {R"({"q": "Sum", "history": [["p", "r"]], "a": "3"})", {"q", "a"}, "<s>U: p;A: r</s>U: Sum;A: «3</s>»"},
      {R"({"question": "Sum", "table": {"n": 1}, "answer": "3"})", {}, "<s>U: Sum\n\n{\"n\": 1};A: «3</s>»"},
      {R"({"question": "Sum", "rationale": "r", "answer": "3"})",
       {},
       "<s>U: Sum;A: «<think>\nr\n</think>\n\n3</s>»"},
      {R"({"system": "S", "messages": [{"role": "system", "content": "T"}, {"role": "user", "content": "p"},
                                       {"role": "assistant", "content": "3"}]})",
       {},
       "<s>U: S\n\nT;U: p;A: «3</s>»"}};
  for (const auto& [row, given, expected] : cases) {
    const std::string log = load_with_log(std::string(row) + row, chat_format(kMarkerTemplate), given).log;
    EXPECT_EQ(std::ranges::count(log, '\n'), 1) << log;
    RowKeys keys = advised_by(log);
    if (!given.prompt.empty())
      std::tie(keys.prompt, keys.completion) = std::tie(given.prompt, given.completion);
    EXPECT_EQ(marked(row, keys), expected) << log;
  }
  EXPECT_THAT(load_with_log("text,label\nFine,pos\n", base_format(), {}, 99, "a.csv").log,
              HasSubstr("\"label\" is not used. To train on it as the answer, pass --prompt-key text "
                        "--completion-key label."));
  EXPECT_THAT(load_with_log(R"({"text": "p", "note": "", "tags": [], "score": null})", base_format()).log,
              IsEmpty());
  EXPECT_THAT([] { marked(R"({"prompt": "p", "completion": "q"})", {.system = "sytsem"}); },
              refuses_with("no row has \"sytsem\"", "--system-key"));
}

TEST(Preferences, AdviceTrainsTheChosenAnswerAfterItsWholePromptOnce) {
  const std::string user = R"({"role": "user", "content": "Sum\n\n1 2"})",
                    answer = R"({"role": "assistant", "content": "3"})";
  const std::string rows[] = {
      R"({"instruction": "Sum", "input": "1 2", "chosen": "3", "rejected": "4"})",
      R"({"question": "Sum\n\n1 2", "chosen": "3", "rejected": "4"})",
      R"({"id": "0123456789", "task": "Sum\n\n1 2", "chosen": "3", "rejected": "4"})",
      R"({"prompt": "Sum\n\n1 2", "chosen": "Sum\n\n1 23", "rejected": "Sum\n\n1 24"})",
      fmt::format(R"({{"prompt": "Sum\n\n1 2", "chosen": [{}, {}], "rejected": []}})", user, answer),
      fmt::format(R"({{"prompt": "Sum\n\n1 2", "chosen": [{}], "rejected": []}})", answer),
      fmt::format(R"({{"prompt": [{0}], "chosen": [{0}, {1}], "rejected": []}})", user, answer),
      fmt::format(R"({{"chosen": [{}, {}], "rejected": []}})", user, answer),
      fmt::format(R"({{"conversations": [{}], "chosen": {{"from": "gpt", "value": "3"}}, "rejected": {{}}}})",
                  user),
      fmt::format(R"({{"input": {{"messages": [{}]}}, "preferred_output": [{}]}})", user, answer)};
  for (const std::string& row : rows) {
    try {
      ADD_FAILURE() << "not refused: " << marked(row);
    } catch (const InputError& error) {
      EXPECT_EQ(marked(row, advised_by(error.what())), "<s>U: Sum\n\n1 2;A: «3</s>»") << error.what();
    }
  }
  EXPECT_EQ(marked(rows[4], {"prompt", "chosen"}), "<s>U: Sum\n\n1 2;A: «3</s>»");
}

TEST(Marks, AreNotGuessedFromOtherColumns) {
  for (const char* column :
       {R"("label": false)", R"("loss": 0.0)", R"("training": "no")", R"("history": "Has gout")",
        R"("history": "[redacted]")", R"("tools": "saw, nails")", R"("functions": ["sum"])"}) {
    const Loaded loaded =
        load_with_log(fmt::format(R"({{"question": "p", "answer": "No", {}}})", column), base_format());
    EXPECT_THAT(loaded.examples, ElementsAre("<s> p«No</s>»")) << column;
    EXPECT_THAT(loaded.log, HasSubstr("is not used"));
  }
  const std::string rows =
      R"({"prompt": "p", "completion": "5", "label": 0} {"prompt": "p", "completion": "4", "label": 1})";
  EXPECT_EQ(first(rows, base_format(), advised_by(load_with_log(rows, base_format()).log)), "<s> p«4</s>»");
  EXPECT_THAT([] { marked(R"({"prompt": "p", "completion": "5", "loss_mask": [0, 1]})"); },
              refuses_with("is a list"));
}

TEST(Marks, OnACallAreHonouredOrRefused) {
  const auto with = [](const std::string& item) {
    return R"({"messages": [{"role": "user", "content": "p"}, )" + item +
           R"(, {"role": "user", "content": "q"}, {"role": "assistant", "content": "4"}]})";
  };
  EXPECT_EQ(marked(with(R"({"type": "function_call", "name": "f", "weight": 0})")),
            "<s>U: p;A: f{}</s>U: q;A: «4</s>»");
  EXPECT_THAT([&] { marked(with(R"({"role": "assistant", "tool_calls": [{"name": "f", "weight": 0}]})")); },
              refuses_with("whole turns"));
}

TEST(Messages, LoseNoKeyInSilence) {
  const std::tuple<const char*, const char*, const char*> cases[] = {
      {R"("content": [{"type": "City", "text": "Ely", "at": 9}])",
       R"([{"type": "City", "text": "Ely", "at": 9}])", ""},
      {R"("content": ["red", "tan"])", R"(["red", "tan"])", ""},
      {R"("content": "", "refusal": "No")", "No", ""},
      {R"("content": "", "tool_calls": [], "function_call": {"name": "f", "kwargs": {"a": 1}})",
       R"(f{"a": 1})", ""},
      {R"("content": "<think>t</think>a", "reasoning": "t")", "<think>\nt\n</think>\n\na", "no place"},
      {R"("content": "<think>u</think>a", "reasoning": "t")", "<think>\nt\nu\n</think>\n\na", "no place"},
      {R"("content": [{"type": "thinking", "text": "", "thinking": "t"}, "a"])", "<think>\nt\n</think>\n\na",
       "no place"},
      {R"("content": [{"type": "text", "text": "a", "citations": [1]}])", "a",
       "\"citations\" of a content part"},
      {R"("tool_calls": [{"name": "f", "arguments": {"due": null}}])", "f{}", "null arguments"},
      {R"("tool_calls": [{"name": "f", "why": "w"}])", "f{}", "\"why\" of a tool call"},
      {R"("content": "")", "", "answer is blank"}};
  for (const auto& [fields, answer, warning] : cases) {
    const Loaded loaded = load_with_log(
        fmt::format(R"({{"prompt": "p", "completion": [{{"role": "assistant", {}}}]}})", fields),
        chat_format(kMarkerTemplate));
    EXPECT_THAT(loaded.examples, ElementsAre(fmt::format("<s>U: p;A: «{}</s>»", answer))) << fields;
    EXPECT_THAT(loaded.log, HasSubstr(warning));
    EXPECT_EQ(loaded.log.empty(), *warning == 0) << loaded.log;
  }
  EXPECT_THAT(
      [] {
        marked(
            R"({"prompt": [{"role": "user", "content": [{"type": "image", "text": ""}]}], "completion": "a"})");
      },
      refuses_with("Only text"));
  EXPECT_EQ(marked(R"({"prompt": "p", "completion": [{"name": "Bo", "role": "chef"}]})"),
            R"(<s>U: p;A: «[{"name": "Bo", "role": "chef"}]</s>»)");
  EXPECT_EQ(marked(R"({"prompt": "p", "input": "i", "context": "c", "more": "m", "completion": "a"})",
                   {.input = "more"}),
            "<s>U: p\n\ni\n\nc\n\nm;A: «a</s>»");
}

TEST(Values, HistoryMayBeText) {
  for (const char* history : {R"("[[\"p\", \"q\"]]")", R"("[['p', 'q']]")"})
    EXPECT_EQ(marked(fmt::format(R"({{"instruction": "r", "output": "t", "history": {}}})", history)),
              "<s>U: p;A: q</s>U: r;A: «t</s>»");
}

TEST(Values, KeepTheirDigitsAndStayJson) {
  EXPECT_EQ(marked(R"({"prompt": "p", "completion": 265252859812191058636308480000000})"),
            "<s>U: p;A: «265252859812191058636308480000000</s>»");
  EXPECT_EQ(
      marked(R"({"prompt": "p", "completion": {"é":"Bo","kg":[1.10,18446744073709551615],"pet":null}})"),
      R"(<s>U: p;A: «{"é": "Bo", "kg": [1.10, 18446744073709551615], "pet": null}</s>»)");
  EXPECT_EQ(
      marked(
          R"({"prompt": "p", "completion": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{\"n\": 1e5}"}]}]})"),
      R"(<s>U: p;A: «f{"n": 1e5}</s>»)");
}

TEST(Values, AToolResultIsJsonOnceWhateverTheTemplateDoes) {
  for (const char* shown : {"m.content", "m.content | tojson", "'' + m.content"}) {
    const std::string source = fmt::format(
        "{{% for m in messages %}}{{{{ {} if m.role == 'tool' else m.content }}}}</s>{{% endfor %}}", shown);
    for (const char* result : {R"({"n": 2, "ok": true})", R"([{"n": 2}, "x"])"}) {
      const std::string row = fmt::format(
          R"({{"messages": [{{"role": "tool", "content": {}}}, {{"role": "assistant", "content": "2"}}]}})",
          result);
      EXPECT_EQ(first(row, chat_format(source.c_str())), fmt::format(" {}</s>«2</s>»", result)) << shown;
    }
  }
}

TEST(Values, LoseArrowsPaddingButNotTheirOwnNulls) {
  const std::string row =
      R"({"tools": [{"name": "f", "parameters": {"properties": {"a": {"type": "string", "default": null},
      "b": null, "c": {"nullable": true, "default": null}}}}], "messages": [{"role": "user", "content": "q", "tool_calls": null},
      {"role": "assistant", "content": null, "tool_calls": [{"name": "f", "arguments": {"a": "x", "b": null, "c": null}}]}]})";
  EXPECT_EQ(
      marked(row),
      R"(<s>T[{"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"type": "string"}, )"
      R"("c": {"nullable": true, "default": null}}}}}]U: q;A: «f{"a": "x", "c": null}</s>»)");
}

TEST(Values, TextPartsStandOnLinesOfTheirOwn) {
  EXPECT_EQ(
      marked(
          R"({"prompt": [{"role": "user", "content": [{"type": "text", "text": "p"}, {"text": "q"}]}], "completion": "r"})"),
      "<s>U: p\nq;A: «r</s>»");
}

TEST(Values, AnEndTokenInAnAnswerIsNotDoubled) {
  for (const char* end : {"<|eot_id|>", "</s>\\n"}) {
    EXPECT_THAT(
        first(fmt::format(R"({{"prompt": "p", "completion": "q{}"}})", end), chat_format(kHeaderTemplate)),
        testing::EndsWith("«q<|eot_id|>»"));
  }
}

TEST(LongRows, AreCutAsIfTheyHadBeenTokenizedWhole) {
  std::string text;
  for (int i = 0; text.size() < 600'000; ++i) text += fmt::format("Yes {} ", i);
  for (const TextFormat& format : {base_format(), chat_format(kHeaderTemplate)}) {
    const auto cut = [&](size_t bytes) {
      return load_with_log(to_line({{"prompt", "p"}, {"completion", text.substr(0, bytes)}}), format, {},
                           300);
    };
    const Loaded huge = cut(text.size()), small = cut(2000);
    EXPECT_EQ(huge.examples, small.examples);
    EXPECT_THAT(huge.log, HasSubstr("the longest row has about 4"));
    EXPECT_THAT(small.log, Not(HasSubstr("about")));
  }
}

}  // namespace
}  // namespace lathe
