#include "data/preferences/preference_rows.h"

#include <fmt/ranges.h>
#include <rapidcheck.h>

#include "data/loading.h"

namespace lathe {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// USER(x) and ANSWER(x) stand for messages.
std::string with_messages(std::string rows) {
  for (const auto& [word, role] : {std::pair{"USER(", "user"}, {"ANSWER(", "assistant"}}) {
    for (size_t at = rows.find(word); at != std::string::npos; at = rows.find(word)) {
      rows.replace(rows.find(')', at), 1, "\"}");
      rows.replace(at, std::string_view(word).size(), fmt::format(R"({{"role": "{}", "content": ")", role));
    }
  }
  return rows;
}

// Each example has a sign before it.
Loaded load_preferences(const std::string& rows, RowUse use = RowUse::pairs, const RowKeys& keys = {},
                        int64_t max_length = 1000) {
  const TempFolder folder;
  ThreadPool threads(1);
  Loaded loaded;
  testing::internal::CaptureStderr();
  try {
    const Dataset dataset =
        load_dataset({folder.write("rows.jsonl", with_messages(rows))}, {.keys = keys, .use = use},
                     chat_format(kMarkerTemplate), max_length, threads);
    for (const Example& example : dataset.examples)
      loaded.examples.push_back((is_preferred(example) ? "+" : "-") + spelled(example));
  } catch (...) {
    testing::internal::GetCapturedStderr();
    throw;
  }
  loaded.log = testing::internal::GetCapturedStderr();
  return loaded;
}

TEST(PreferenceRows, EveryShapeOfAPairGivesTheSameExamples) {
  for (
      const char* row : {
          R"({"prompt": "Sum\n\n1 2", "chosen": "3", "rejected": "4"})",
          R"({"prompt": "Sum\n\n1 2", "chosen": "Sum\n\n1 23", "rejected": "Sum\n\n1 24"})",
          R"({"instruction": "Sum", "input": "1 2", "chosen": "3", "rejected": "4"})",
          R"({"Question": "Sum\n\n1 2", "chosen_response": "3", "rejected_response": "4"})",
          R"({"prompt": [USER(Sum\n\n1 2)], "chosen": [ANSWER(3)], "rejected": [ANSWER(4)]})",
          R"({"prompt": [USER(Sum\n\n1 2)], "chosen": "3", "rejected": "4"})",
          R"({"prompt": [USER(Sum\n\n1 2)], "chosen": [USER(Sum\n\n1 2), ANSWER(3)], "rejected": [USER(Sum\n\n1 2), ANSWER(4)]})",
          R"({"prompt": "Sum\n\n1 2", "chosen": [USER(Sum\n\n1 2), ANSWER(3)], "rejected": [USER(Sum\n\n1 2), ANSWER(4)]})",
          R"({"chosen": [USER(Sum\n\n1 2), ANSWER(3)], "rejected": [USER(Sum\n\n1 2), ANSWER(4)]})",
          R"({"conversations": [{"from": "human", "value": "Sum\n\n1 2"}], "chosen": {"from": "gpt", "value": "3"}, "rejected": {"from": "gpt", "value": "4"}})",
          R"({"input": {"messages": [USER(Sum\n\n1 2)]}, "preferred_output": [ANSWER(3)], "non_preferred_output": [ANSWER(4)]})",
      }) {
    for (const RowUse use : {RowUse::pairs, RowUse::verdicts}) {
      const Loaded loaded = load_preferences(row, use);
      EXPECT_THAT(loaded.examples,
                  ElementsAre("+<s>U: Sum\n\n1 2;A: «3</s>»", "-<s>U: Sum\n\n1 2;A: «4</s>»"))
          << row;
      EXPECT_THAT(loaded.log, IsEmpty()) << row;
    }
  }
  EXPECT_THAT(load_preferences(R"({"q": "p", "a": {"win": "3", "lose": "4"}})", RowUse::pairs,
                               {.prompt = "q", .chosen = "a.win", .rejected = "a.lose"})
                  .examples,
              ElementsAre("+<s>U: p;A: «3</s>»", "-<s>U: p;A: «4</s>»"));
}

TEST(PreferenceRows, OnlyWhatFollowsThePromptIsTrained) {
  const std::string turns = "USER(a), ANSWER(b), USER(c)";
  for (
      const std::string& row :
      {fmt::format(R"({{"prompt": "a", "chosen": [{0}, ANSWER(3)], "rejected": [{0}, ANSWER(4)]}})", turns),
       fmt::format(
           R"({{"messages": [{0}, ANSWER(3)], "chosen": [{0}, ANSWER(3)], "rejected": [{0}, ANSWER(4)]}})",
           turns),
       fmt::format(R"({{"prompt": [{0}], "chosen": [ANSWER(3)], "rejected": [ANSWER(4)]}})", turns),
       fmt::format(
           R"({{"messages": [{0}, ANSWER(3)], "label": true}} {{"messages": [{0}, ANSWER(4)], "label": false}})",
           turns),
       std::string(R"({"history": [["a", "b"]], "prompt": "c", "chosen": "3", "rejected": "4"})")}) {
    EXPECT_THAT(load_preferences(row, RowUse::verdicts).examples,
                ElementsAre("+<s>U: a;A: b</s>U: c;A: «3</s>»", "-<s>U: a;A: b</s>U: c;A: «4</s>»"))
        << row;
  }
  // Whole texts get no template, and part where their tokens do.
  EXPECT_THAT(load_preferences(R"({"chosen": "Is it? Yes", "rejected": "Is it? No"})").examples,
              ElementsAre("+<s> Is it?« Yes</s>»", "-<s> Is it?« No</s>»"));
  // One answer may happen to start with its prompt.
  EXPECT_THAT(load_preferences(R"({"prompt": "2", "chosen": "2 is even", "rejected": "odd"})").examples,
              ElementsAre("+<s>U: 2;A: «2 is even</s>»", "-<s>U: 2;A: «odd</s>»"));
}

TEST(PreferenceRows, LabelsComeInSeveralSpellings) {
  for (
      const char* rows : {
          R"({"prompt": "p", "completion": "3", "label": true} {"prompt": "p", "completion": "4", "label": false})",
          R"({"prompt": "p", "completion": "3", "label": 1} {"prompt": "p", "completion": "4", "label": "False"})",
          R"({"instruction": "p", "output": "3", "kto_tag": true} {"instruction": "p", "output": "4", "kto_tag": false})",
      }) {
    const Loaded loaded = load_preferences(rows, RowUse::verdicts);
    EXPECT_THAT(loaded.examples, ElementsAre("+<s>U: p;A: «3</s>»", "-<s>U: p;A: «4</s>»")) << rows;
    EXPECT_THAT(loaded.log, IsEmpty());
  }
}

TEST(PreferenceRows, APairIsKeptOrDroppedWhole) {
  const Loaded loaded = load_preferences(R"({"prompt": "a long prompt", "chosen": "3", "rejected": "4"}
{"prompt": "p", "chosen": [{"role": "assistant", "content": "3", "weight": 0}], "rejected": "4"}
{"prompt": "p", "chosen": "123456789", "rejected": "12345678"})",
                                         RowUse::pairs, {}, 12);
  EXPECT_THAT(loaded.examples, ElementsAre("+<s>U: p;A: «123»", "-<s>U: p;A: «123»"));
  EXPECT_THAT(loaded.log, HasSubstr("whose answer starts after 12 tokens (line 1)"));
  EXPECT_THAT(loaded.log, HasSubstr("nothing to train on (line 2)"));
  EXPECT_THAT(loaded.log, HasSubstr("the same tokens"));
}

// Whatever a row holds, it is refused or dropped, or else gives answers that train something.
TEST(PreferenceRows, AnyRowIsRefusedOrWellFormed) {
  const std::vector<std::string> values{R"("")",
                                        R"("é")",
                                        R"("è a")",
                                        R"("é aa")",
                                        R"("é aaaa aaaa aaaa")",
                                        "3",
                                        "true",
                                        "null",
                                        "[]",
                                        "{}",
                                        "[3]",
                                        "USER(a)",
                                        "[ANSWER(b)]",
                                        "[USER(a)]",
                                        "[USER(a), ANSWER(b)]",
                                        "[USER(a), ANSWER(c)]",
                                        "[USER(a), ANSWER(b), USER(c)]",
                                        "[USER(a), ANSWER(b), USER(c), ANSWER(d)]"};
  const TextFormat format = chat_format(kMarkerTemplate);
  int kept = 0;
  for (int round = 0; round < 5; ++round) {
    EXPECT_TRUE(rc::check([&](bool is_pair) {
      std::vector<std::string> members{R"("label": false)"};
      const auto add = [&](const char* key) {
        members.push_back(fmt::format("\"{}\": {}", key, *rc::gen::elementOf(values)));
      };
      if (*rc::gen::arbitrary<bool>())
        add(*rc::gen::element<const char*>("prompt", "messages", "instruction"));
      add(is_pair ? "chosen" : "completion");
      if (is_pair) add("rejected");
      try {
        const Json row = Json::parse(with_messages(fmt::format("{{{}}}", fmt::join(members, ", "))));
        const std::vector<Example> examples =
            encode_preference_row(row, find_preference_shape(row, {}, RowUse::verdicts), format,
                                  *rc::gen::element(4, 14, 100))
                .laid_out.examples;
        RC_ASSERT(examples.empty() || examples.size() == (is_pair ? 2U : 1U));
        for (size_t i = 0; i < examples.size(); ++i) {
          RC_ASSERT(prompt_length(examples[i]) > 0U);
          RC_ASSERT(prompt_length(examples[i]) < examples[i].ids.size());
          RC_ASSERT(is_preferred(examples[i]) == (is_pair && i == 0));
        }
        kept += !examples.empty();
      } catch (const InputError&) {
        RC_SUCCEED("refused");
      }
    }));
  }
  EXPECT_GT(kept, 20);
}

TEST(PreferenceRows, FaultsNameTheLineAndTheRemedy) {
  const auto reading = [](const char* rows, RowUse use = RowUse::pairs) {
    return [=] { load_preferences(rows, use); };
  };
  EXPECT_THAT(reading(R"({"prompt": "p", "completion": "3"})"), refuses_with("rows.jsonl:1", "--chosen-key"));
  EXPECT_THAT(reading(R"({"prompt": "p", "completion": "3"})", RowUse::verdicts),
              refuses_with("--label-key"));
  EXPECT_THAT(reading(R"({"prompt": "p", "completion": "3", "label": 4})", RowUse::verdicts),
              refuses_with("\"label\" is 4", "true for a good answer"));
  EXPECT_THAT(reading(R"({"task": "p", "chosen": "3", "rejected": "4"})"), refuses_with("--prompt-key"));
  EXPECT_THAT(reading(R"({"chosen": [USER(a), ANSWER(3)], "rejected": [USER(b), ANSWER(4)]})"),
              refuses_with("do not answer the same prompt"));
  EXPECT_THAT(reading(R"({"prompt": "p", "chosen": "3", "rejected": "4"}
{"prompt": "p", "chosen": "3"})"),
              refuses_with("rows.jsonl:2", "rejected"));
}

}  // namespace
}  // namespace lathe
