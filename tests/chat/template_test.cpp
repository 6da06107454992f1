#include "chat/template.h"

#include "core/json.h"
#include "support/files.h"
#include "text/utf8.h"

// What templates render is compared with transformers in test_chat_templates.py.
namespace lathe {
namespace {

using testing::ElementsAre;

constexpr const char* kTurns =
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content | trim }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "<|end|>\n{% endfor %}{{ '<|assistant|>\n' if add_generation_prompt }}";

ChatTemplate make(const std::string& source) { return {source, Json{{"eos_token", "</s>"}}, "chat.jinja"}; }

// User and assistant in turn.
Json chat(const std::vector<Json>& contents) {
  Json messages = Json::array();
  for (const Json& content : contents)
    messages.push_back({{"role", messages.size() % 2 == 0 ? "user" : "assistant"}, {"content", content}});
  return messages;
}

Json chat_with_call(const Json& arguments) {
  Json messages = chat({"q", nullptr});
  messages[1]["tool_calls"][0]["function"] = {{"name", "weigh"}, {"arguments", arguments}};
  return messages;
}

std::string render(const std::string& source) { return make(source).render(chat({"q"}), nullptr, false); }

std::vector<RenderedChat> texts_of(const ChatTemplate& turns, const Json& messages) {
  std::vector<size_t> trained;
  for (size_t i = 0; i < messages.size(); ++i) {
    if (messages[i]["role"] == "assistant") trained.push_back(i);
  }
  std::vector<RenderedChat> texts;
  turns.render_for_training(messages, nullptr, trained, [&](const RenderedChat& rendered) {
    texts.push_back(rendered);
    return true;
  });
  return texts;
}

std::vector<std::string> answers(const std::string& source, const Json& messages) {
  std::vector<std::string> texts;
  for (const RenderedChat& rendered : texts_of(make(source), messages)) {
    for (const TextSpan& span : rendered.answers)
      texts.push_back(rendered.text.substr(span.begin, span.end - span.begin));
  }
  return texts;
}

std::string repeat(std::string_view text, size_t times) {
  return replace_all(std::string(times, 'x'), "x", text);
}

TEST(Jinja, RendersLoopsMacrosAndPythonValues) {
  EXPECT_EQ(render(R"({% macro show(v, end=';') %}{{ v }}{{ end }}{% endmacro %}
                      {%- set ns = namespace(sum=0) %}
                      {%- for i in range(9)[::-1] if i is odd %}
                        {%- if loop.last %}{% break %}{% endif %}
                        {%- set ns.sum = ns.sum + i %}
                      {%- endfor %}
                      {{- show(ns.sum) }}{{ show([1.0, none, "it's", {'é': true}], end='') }}
                      {{- messages | selectattr('role', 'eq', 'user') | first | tojson }})"),
            R"(15;[1.0, None, "it's", {'é': True}]{"role": "user", "content": "q"})");
}

TEST(Jinja, ErrorsGiveFileLineAndCause) {
  const std::pair<const char*, const char*> cases[] = {
      {"{{ raise_exception('no ' ~ 1) }}", "no 1"},
      {"{{ user.name }}\n", "'user' is undefined"},
      {"{{ 'a' + 1 }}", "found integer"},
      {"{{ 1 | wordwrap }}", "'wordwrap' is not supported"},
      {"{{ 1 | tojson(width=1) }}", "no parameter 'width'"},
      {"{% include 'x' %}", "'include' is misplaced or not supported"},
      {"{% if true %}\n\n", "never closed with 'endif'"},
      {"{{ 'a }}\n\n", "string is never closed"},
      {"{{ 1 +", "never closed with }}"},
      {"{{ (1 }}", "expected ')'"},
      {"{% break %}", "outside a loop"}};
  for (const auto& entry : cases)
    EXPECT_THAT([&] { render(std::string("\n{# a\n#}") + entry.first); },
                refuses_with("chat.jinja:3: ", entry.second));
}

TEST(Jinja, RunawayTemplatesAreStopped) {
  const auto grow = [](const std::string& start, const std::string& step) {
    return "{% set n = namespace(v=" + start + ") %}{% for i in range(9999) %}{% set n.v = " + step +
           " %}{% endfor %}";
  };
  const std::pair<std::string, const char*> cases[] = {
      {"{{ " + repeat("(", 9999) + " }}", "nested more than"},
      {repeat("{% if 1 %}", 9999), "nested more than"},
      {"{{ 1" + repeat(" + 1", 9999) + " }}", "chains more than"},
      {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "too deeply"},
      {"{% set r = range(99999) %}{% for i in r %}{% for j in r %}{% break %}{% endfor %}{% endfor %}",
       "steps"},
      {"{{ 'a' * 10 ** 12 }}", "too large"},
      {"{{ 10 ** 30 }}", "64 bits"},
      {grow("'a'", "n.v ~ n.v"), "MiB"},
      {grow("[]", "[n.v]"), "nested more than"},
      {grow("[]", "[n.v, n.v]"), "too large"}};
  for (const auto& entry : cases)
    EXPECT_THAT([&] { render(entry.first); }, refuses_with("chat.jinja:1: ", entry.second));
  EXPECT_EQ(render(grow("1", "namespace(v=n.v, self=n)") + "done"), "done");
}

TEST(Answers, HoldContentAndEndTokenOnly) {
  EXPECT_THAT(answers(kTurns, chat({"<|assistant|>\nx<|end|>", " é\n", "x", "", "x", nullptr, "x"})),
              ElementsAre("é<|end|>", "<|end|>", "<|end|>"));
}

TEST(Answers, StartWhereThePromptEndsInIdenticalTurns) {
  const ChatTemplate turns = make(kTurns);
  const Json messages = chat(std::vector<Json>(6, "x"));
  const RenderedChat rendered = texts_of(turns, messages).at(0);
  ASSERT_EQ(rendered.answers.size(), 3U);
  for (size_t i = 0; i < 3; ++i) {
    EXPECT_EQ(rendered.text.substr(0, rendered.answers[i].begin),
              turns.render(chat(std::vector<Json>(2 * i + 1, "x")), nullptr, true));
  }
}

TEST(Answers, MayOpenTheChatOrFollowEachOther) {
  Json messages = chat({"a", "b"});
  messages[0]["role"] = "assistant";
  EXPECT_THAT(answers(kTurns, messages), ElementsAre("a<|end|>", "b<|end|>"));
}

TEST(Answers, LookAsTheyDoWhenTheyAreLast) {
  const Json messages = chat({"q", "<b>", "q", "c"});
  const auto each = [](const std::string& user, const std::string& assistant) {
    return "{% for m in messages %}{% if m.role == 'user' %}" + user + "{% else %}" + assistant +
           "{% endif %}{% endfor %}";
  };
  EXPECT_THAT(
      answers(each("[Q]{{ 'rules ' if loop.last }}{{ m.content }}[/Q]", " {{ m.content }}</s>"), messages),
      ElementsAre(" <b></s>", " c</s>"));
  const std::string user = "<u>{{ m.content }}";
  EXPECT_THAT(
      answers(each(user + "<a>", "{{ '<think></think>' if loop.last }}{{ m.content }}<e>\n"), messages),
      ElementsAre("<think></think><b><e>", "<think></think>c<e>"));
  EXPECT_THAT(answers(each(user, "<a>{{ m.content }}</s>") + "{{ '<a><think>\n' if add_generation_prompt }}",
                      messages),
              ElementsAre("\n</think>\n\n<b></s>", "\n</think>\n\nc</s>"));
  EXPECT_THAT(
      answers(each(user + "<a>", "{{ m.content }}{{ '<|stop|>' if loop.last else '<|sep|>' }}"), messages),
      ElementsAre("<b><|stop|>", "c<|stop|>"));
  EXPECT_THAT(answers(each(user + "<a>", "{{ m.content }}{{ '</s>' if not loop.last }}"), messages),
              ElementsAre("<b></s>", "c</s>"));
  EXPECT_THAT(answers(each(user + "<a>", "{{ m.content }}<e>") + "{{ '</s>' if not add_generation_prompt }}",
                      messages),
              ElementsAre("<b><e>", "c<e>"));
}

TEST(Answers, OfALongChatTakeLinearWork) {
  const auto messages_rendered = [](size_t turns) {
    size_t count = 0, texts = 0;
    const RenderChat render = [&](const jinja::List& messages, bool add_generation_prompt) {
      count += messages.size();
      std::string text;
      for (const jinja::Value& m : messages)
        text += "<" + m.get("role").string() + ">" + m.get("content").string() + "<e>";
      return add_generation_prompt ? text + "<assistant>" : text;
    };
    std::vector<size_t> trained;
    for (size_t i = 1; i < turns; i += 2) trained.push_back(i);
    write_training_texts(prepare_messages(chat(std::vector<Json>(turns, "x"))), trained, render,
                         AnswerFrame::probe(render, ""), "chat.jinja", [&](const RenderedChat& rendered) {
                           EXPECT_EQ(rendered.answers.size(), trained.size());
                           return ++texts > 0;
                         });
    EXPECT_EQ(texts, 1U);
    return count;
  };
  EXPECT_LE(messages_rendered(4000), 4 * messages_rendered(1000));
}

TEST(Answers, OfALongChatAreExactWhereTurnsDependOnTheirPlace) {
  const ChatTemplate numbered = make(
      "{% for m in messages %}<{{ loop.index }}>{{ m.content }}<e>{% endfor %}"
      "{% if add_generation_prompt %}<{{ messages | length + 1 }}>{% endif %}");
  const Json messages = chat(std::vector<Json>(60, "x"));
  const std::vector<RenderedChat> texts = texts_of(numbered, messages);
  ASSERT_EQ(texts.size(), 1U);
  EXPECT_EQ(texts[0].text, numbered.render(messages, nullptr, false));
  EXPECT_EQ(texts[0].answers.size(), 30U);
}

TEST(Answers, AreRefusedRatherThanGuessed) {
  const Json messages = chat({"q", "a", "q", "a"});
  for (const char* source :
       {"{{ messages[-1].content }}", "{% for m in messages[::2] %}{{ m.content }}{% endfor %}",
        "{% for m in messages[::-1] %}<{{ m.role }}>{{ m.content }}<e>{% endfor %}"})
    EXPECT_THAT([&] { answers(source, messages); }, refuses_with("chat.jinja", "cannot tell")) << source;
  EXPECT_THAT([] { answers("{% for m in messages %}{{ m.content }}<e>{% endfor %}", chat_with_call("{}")); },
              refuses_with("leaves out the call to 'weigh'"));
}

TEST(ToolCalls, RenderAlikeAsStringAndObject) {
  const std::string as_text =
      "{% for m in messages %}{% if m.content is none %}"
      "{{ 'weigh' + m.tool_calls[0].function.arguments }}{% else %}{{ '' + m.content }}{% endif %}<|end|>{% "
      "endfor %}";
  for (const std::string& source : {std::string(kTurns), as_text}) {
    for (const Json& arguments : {Json(R"({"kg":1})"), Json{{"kg", 1}}})
      EXPECT_THAT(answers(source, chat_with_call(arguments)), ElementsAre(R"(weigh{"kg": 1}<|end|>)"));
  }
  EXPECT_THAT([] { answers(kTurns, chat_with_call("{kg")); },
              refuses_with("arguments of message 2", "not valid JSON"));
}

TEST(ChatTemplate, NullContentIsEmptyWhereATemplateNeedsAString) {
  EXPECT_EQ(make("{% for m in messages %}{{ m.content + ';' }}{% endfor %}")
                .render(chat({"q", nullptr}), nullptr, false),
            "q;;");
}

TEST(ChatTemplate, RefusesMalformedChats) {
  const ChatTemplate turns = make(kTurns);
  EXPECT_THAT([&] { turns.render(Json::array(), nullptr, true); }, refuses_with("at least one message"));
  EXPECT_THAT([&] { turns.render(Json::array({"hi"}), nullptr, true); }, refuses_with("message 1", "role"));
  EXPECT_THAT([&] { turns.render(chat({"q"}), "weigh", true); }, refuses_with("tools", "array"));
}

TEST(ChatTemplate, LoadsFromTheConfigUnlessItHasAFile) {
  const TempFolder folder;
  EXPECT_FALSE(ChatTemplate::load(folder.path()));
  folder.write("tokenizer_config.json", R"({"bos_token": {"content": "<s>"}, "chat_template": [
      {"name": "default", "template": "{{ bos_token }}"},
      {"name": "tool_use", "template": "{{ tools }}"}]})");
  EXPECT_EQ(ChatTemplate::load(folder.path())->render(chat({"q"}), nullptr, false), "<s>");
  EXPECT_EQ(ChatTemplate::load(folder.path())->render(chat({"q"}), Json::array({1}), false), "[1]");
  folder.write("chat_template.jinja", "{{ bos_token }}!\n");
  EXPECT_EQ(ChatTemplate::load(folder.path())->render(chat({"q"}), nullptr, false), "<s>!");
}

}  // namespace
}  // namespace lathe
