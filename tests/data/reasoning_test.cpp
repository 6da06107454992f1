#include "chat/options.h"
#include "data/loading.h"

namespace lathe {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// As DeepSeek-R1's: it cuts every thought, and its prompt opens one.
constexpr const char* kCutsThoughts =
    "{% for m in messages %}{% if m.role == 'user' %}<u>{{ m.content }}{% else %}"
    "<a>{{ m.content.split('</think>') | last }}</s>{% endif %}{% endfor %}"
    "{{ '<a><think>\\n' if add_generation_prompt }}";

// As Qwen3's: only the last answer shows its thought, which may come in a field.
constexpr const char* kCutsEarlierThoughts =
    "{% for m in messages %}{% if m.role == 'user' %}<u>{{ m.content }}{% else %}<a>"
    "{% if loop.last %}<think>{{ m.reasoning_content or '' }}</think>{% endif %}"
    "{{ m.content.split('</think>') | last | trim }}</s>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<a>{{ '<think></think>' if enable_thinking is false }}{% endif %}";

std::string answered(const std::string& answer, const std::string& more = "") {
  return R"({"messages": [{"role": "user", "content": "Legs?"}, {"role": "assistant", )" + answer + "}]" +
         more + "}";
}

const std::string kThoughtForms[] = {
    answered(R"("content": "<think>\nTwo cows.\n</think>\n\n8")"),
    answered(R"("content": "8", "reasoning_content": "Two cows.")"),
    answered(R"("content": "8", "Thinking": "Two cows.", "reasoning": "Two cows.")"),
    answered(R"("content": [{"type": "reasoning", "text": "Two cows."}, {"type": "text", "text": "8"}])"),
    answered(R"("content": [{"type": "thinking", "thinking": "Two cows."}, {"type": "text", "text": "8"}])"),
    R"({"messages": [{"role": "user", "content": "Legs?"}, {"type": "reasoning", "summary": [{"text": "Two cows."}]},
                     {"role": "assistant", "content": "8"}]})",
    R"({"prompt": "Legs?", "completion": "<think>\nTwo cows.\n</think>\n\n8"})"};

TEST(Reasoning, IsTrainedInEveryFormAfterThePromptThatSamplingShows) {
  for (const std::string& row : kThoughtForms) {
    const Loaded opened = load_with_log(row, chat_format(kCutsThoughts));
    EXPECT_THAT(opened.examples, ElementsAre(" <u>Legs?<a><think>\n«Two cows.\n</think>\n\n8</s>»")) << row;
    const Loaded native = load_with_log(row, chat_format(kCutsEarlierThoughts));
    EXPECT_THAT(native.examples, ElementsAre(" <u>Legs?<a>«<think>Two cows.</think>8</s>»")) << row;
    EXPECT_THAT(opened.log + native.log, IsEmpty());
  }
  EXPECT_EQ(first(R"({"prompt": "Legs?", "why": "Two cows.", "completion": "8"})",
                  chat_format(kCutsEarlierThoughts), {.reasoning = "why"}),
            " <u>Legs?<a>«<think>Two cows.</think>8</s>»");
}

TEST(Reasoning, WithNoPlaceInTheTemplateIsTrainedWithAWarning) {
  const Loaded loaded = load_with_log(kThoughtForms[1], chat_format(kMarkerTemplate));
  EXPECT_THAT(loaded.examples, ElementsAre("<s>U: Legs?;A: «<think>\nTwo cows.\n</think>\n\n8</s>»"));
  EXPECT_THAT(loaded.log, HasSubstr("no place for reasoning"));
  EXPECT_THAT(first(kThoughtForms[1]), HasSubstr("«<think>\nTwo cows.\n</think>\n\n8</s>»"));
}

TEST(Reasoning, ThatThePromptOpensIsClosedByAnAnswerWithNone) {
  EXPECT_EQ(first(answered(R"("content": "8")"), chat_format(kCutsThoughts)),
            " <u>Legs?<a><think>\n«\n</think>\n\n8</s>»");
}

TEST(Reasoning, IsClosedExactlyOnceWhateverFinishedTurnsShow) {
  const auto trained = [](const std::string& finished, const std::string& prompt) {
    const std::string source = "{% for m in messages %}{{ '<u>' if m.role == 'user' else '<a>" + finished +
                               "' }}{{ m.content }}</s>{% endfor %}{{ '<a>" + prompt +
                               "' if add_generation_prompt }}";
    return first(answered(R"("content": "8")"), chat_format(source.c_str()));
  };
  EXPECT_EQ(trained("<think>", "<think>"), " <u>Legs?</s><a><think>«</think>\n\n8</s>»");
  EXPECT_EQ(trained("</think>", "<think></think>"), " <u>Legs?</s><a><think></think>«8</s>»");
}

TEST(Reasoning, ThatOnlyAToolsResultOpensIsClosedInTheTemplatesOwnWay) {
  const char* source =
      "{% for m in messages %}{% if m.reasoning %}<open>{{ m.reasoning }}<close>{% endif %}{{ m.content "
      "}}</s>"
      "{% endfor %}{{ '<open>' if add_generation_prompt and messages[-1].role == 'tool' }}";
  EXPECT_EQ(
      first(R"({"messages": [{"role": "tool", "content": "2"}, {"role": "assistant", "content": "8"}]})",
            chat_format(source)),
      " 2</s><open>«<close>8</s>»");
}

TEST(Reasoning, OfEachTurnIsTrainedAsItLooksWhenItIsLast) {
  const std::string row =
      R"({"messages": [{"role": "user", "content": "p"}, {"role": "assistant", "content": "<think>x</think>1"},
                                           {"role": "user", "content": "q"}, {"role": "assistant", "content": "<think>y</think>2"}]})";
  EXPECT_THAT(load_with_log(row, chat_format(kCutsEarlierThoughts)).examples,
              ElementsAre(" <u>p<a>«<think>x</think>1</s>»", " <u>p<a>1</s><u>q<a>«<think>y</think>2</s>»"));
  EXPECT_THAT(load_with_log(row, chat_format(kMarkerTemplate)).examples,
              ElementsAre("<s>U: p;A: «<think>x</think>1</s>»U: q;A: «<think>y</think>2</s>»"));
}

TEST(Reasoning, IsTurnedOffByAFlagOrARowOrARequest) {
  const TextFormat on = chat_format(kCutsEarlierThoughts);
  TextFormat off = on;
  apply_chat_options(off, {.template_kwargs = R"({"enable_thinking": false})"});
  const std::string expected = " <u>Legs?<a><think></think>«8</s>»";
  EXPECT_EQ(first(answered(R"("content": "8")"), off), expected);
  EXPECT_EQ(
      first(answered(R"("content": "8")", R"(, "chat_template_kwargs": {"enable_thinking": false})"), on),
      expected);
  EXPECT_EQ(
      first(R"({"prompt": "Legs?", "completion": "8", "chat_template_kwargs": "{'enable_thinking': False}"})",
            on),
      expected);
  EXPECT_EQ(
      first(answered(R"("content": "8")", R"(, "chat_template_kwargs": {"enable_thinking": true})"), off),
      " <u>Legs?<a>«<think></think>8</s>»");
  const Json question = Json::array({{{"role", "user"}, {"content", "Legs?"}}});
  EXPECT_EQ(encode_chat(question, Json(), {{"enable_thinking", false}}, on), encode_chat(question, off));

  const Loaded at_odds = load_with_log(kThoughtForms[1], off);
  EXPECT_THAT(at_odds.examples.at(0), HasSubstr("Two cows."));
  EXPECT_THAT(at_odds.log, HasSubstr(R"(--chat-template-kwargs '{"enable_thinking": true}')"));
  EXPECT_THAT([&] { apply_chat_options(off, {.template_kwargs = R"({"messages": []})"}); },
              refuses_with("may not set"));
}

TEST(Reasoning, BeforeAShareGptCallIsReasoning) {
  const std::string row = R"({"conversations": [{"from": "human", "value": "q"},
      {"from": "function_call", "value": "<think>\nAsk.\n</think>\n\n{\"name\": \"f\", \"arguments\": {}}"}]})";
  EXPECT_EQ(first(row, chat_format(kMarkerTemplate)), "<s>U: q;A: «<think>\nAsk.\n</think>\n\nf{}</s>»");
}

TEST(Reasoning, ALongChatIsLaidOutOnlyAsFarAsTheCut) {
  Json messages;
  for (int turn = 0; turn < 20000; ++turn)
    messages.push_back({{"role", turn % 2 ? "assistant" : "user"}, {"content", "x"}});
  const Loaded loaded =
      load_with_log(to_line({{"messages", messages}}), chat_format(kCutsEarlierThoughts), {}, 100);
  EXPECT_EQ(loaded.examples.size(), 11U);
  EXPECT_THAT(loaded.log, HasSubstr("the longest row has about"));

  // An agent's chat has no further question.
  for (size_t turn = 2; turn < messages.size(); turn += 2) messages[turn]["role"] = "tool";
  EXPECT_THAT(
      load_with_log(to_line({{"messages", messages}}), chat_format(kCutsEarlierThoughts), {}, 100).log,
      HasSubstr("the longest row has about"));
}

}  // namespace
}  // namespace lathe
