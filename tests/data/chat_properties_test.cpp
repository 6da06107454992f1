#include <fmt/ranges.h>
#include <rapidcheck.h>

#include <map>

#include "chat/options.h"
#include "chat/reasoning.h"
#include "core/progress.h"
#include "data/loading.h"

// Random chats, in templates that keep, drop or move their tools, thoughts and system prompts.
namespace lathe {
namespace {

enum class Part : uint8_t { kept, dropped, moved };
enum class Thoughts : uint8_t { ignored, in_field, in_last_field, cut_earlier, cut_and_opened, closed };

struct TemplateChoice {
  Part system, tools;
  Thoughts thoughts;
  bool writes_calls, writes_text_beside_calls, shows_results, ends_in_space;

  bool only_appends() const {
    return system != Part::moved && tools != Part::moved && !ends_in_space &&
           (thoughts == Thoughts::ignored || thoughts == Thoughts::in_field);
  }
};

std::string source_of(const TemplateChoice& c) {
  const std::string header =
      c.ends_in_space ? "<|start_header_id|>A: " : "<|start_header_id|>A<|end_header_id|>";
  const auto place = [&](Part where) {
    return std::string(c.system == where
                           ? "{% if messages[0].role == 'system' %}S({{ messages[0].content }}){% endif %}"
                           : "") +
           (c.tools == where ? "{% if tools %}T{{ tools | tojson }}{% endif %}" : "");
  };
  const char* thought[] = {
      "",
      "{% if m.reasoning_content %}[R]{{ m.reasoning_content }}[/R]{% endif %}",
      "{% if m.reasoning_content and loop.last %}[R]{{ m.reasoning_content }}[/R]{% endif %}",
      "{% set text = text if loop.last else text.split('</think>')[-1].lstrip() %}",
      "{% set text = text.split('</think>')[-1] %}",
      "{% if loop.last %}<think>{{ m.reasoning_content or '' }}</think>{% endif %}"};
  const char* opening = c.thoughts == Thoughts::cut_and_opened ? "{{ '<think>\\n' }}"
                        : c.thoughts == Thoughts::closed       ? "<think></think>"
                                                               : "";
  return "{{ bos_token }}" + place(Part::kept) + "{% for m in messages %}{% if m.role == 'user' %}" +
         "<|start_header_id|>U{% if loop.last %}" + place(Part::moved) +
         "{% endif %}{{ m.content }}<|eot_id|>" + "{% elif m.role == 'tool' %}" +
         (c.shows_results ? "<|start_header_id|>R{{ m.content }}<|eot_id|>" : "") +
         "{% elif m.role == 'assistant' %}" + header + "{% set text = m.content %}" +
         thought[static_cast<int>(c.thoughts)] +
         (c.writes_text_beside_calls ? "{{ text }}" : "{{ text if not m.tool_calls }}") +
         (c.writes_calls ? "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}" : "") +
         "<|eot_id|>{% endif %}{% endfor %}{% if add_generation_prompt %}" + header + opening + "{% endif %}";
}

int pick(int count) { return *rc::gen::resize(100, rc::gen::inRange(0, count)); }

TemplateChoice random_template() {
  return {static_cast<Part>(pick(3)),
          static_cast<Part>(pick(3)),
          static_cast<Thoughts>(pick(6)),
          pick(4) > 0,
          pick(4) > 0,
          pick(4) > 0,
          pick(4) == 0};
}

struct RandomChat {
  Json row = {{"messages", Json::array()}};
  std::vector<std::vector<std::string>> texts;  // by message; each is unique
  std::vector<bool> trained;
  bool has_thought = false, has_text_beside_call = false;
  int words = 0;

  RandomChat() {
    if (pick(2) == 0) add("system");
    // Some are long enough to be rendered in parts.
    for (int turns = pick(12) == 0 ? 20 : 1 + pick(3); turns > 0; --turns) {
      add("user");
      for (int calls = std::max(pick(5) - 2, 0); calls > 0; --calls) {
        add_answer(true, pick(5) > 0);
        add("tool");
      }
      add_answer(false, turns == 1 || pick(5) > 0);
    }
  }

  // Its start may merge with a space before it.
  std::string word() {
    return texts.back().emplace_back(fmt::format("{}w{}w", pick(2) ? "Yes" : "", ++words));
  }

  Json& add(const char* role, bool has_content = true) {
    texts.emplace_back();
    trained.push_back(false);
    return row["messages"]
        .emplace_back(Json{{"role", role}})
        .emplace("content", has_content ? word() : "")
        .first.value();
  }

  void add_answer(bool calls, bool is_trained) {
    const bool has_content = !calls || pick(3) == 0;
    Json& content = add("assistant", has_content);
    const int form = pick(6);
    has_thought |= form < 3;
    if (form == 0) content = with_reasoning(word(), content.get<std::string>());
    if (form == 1)
      content = {{{"type", "thinking"}, {"thinking", word()}}, {{"type", "text"}, {"text", content}}};
    Json& message = row["messages"].back();
    if (form == 2) message["reasoning_content"] = word();
    if (!is_trained) message["weight"] = 0;
    trained.back() = is_trained;
    if (!calls) return;
    has_text_beside_call |= has_content;
    message["tool_calls"][0]["function"] = {{"name", word()}, {"arguments", {{"key", word()}}}};
    row["tools"] = Json::array({{{"name", "weigh"}}});
  }
};

bool has_text(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }

TEST(RandomChats, EachAnswerIsWholeAndFollowsTheIdsThatSamplingShows) {
  EXPECT_TRUE(rc::check([] {
    for (int round = 0; round < 2; ++round) {
      const TemplateChoice choice = random_template();
      TextFormat format = chat_format(source_of(choice).c_str());
      if (pick(3) == 0) apply_chat_options(format, {.system = "Be kind."});
      const RandomChat chat;
      RC_LOG() << source_of(choice) << "\n" << to_line(chat.row) << "\n";
      set_quiet(true);
      const Dataset dataset = load(to_line(chat.row), format, {}, 100000);
      set_quiet(false);

      std::multimap<std::vector<TokenId>, std::string> answers;  // by their prompts
      for (const Example& example : dataset.examples) {
        for (auto at = example.trained.begin();
             (at = std::find(at, example.trained.end(), true)) != example.trained.end();) {
          const auto begin = example.ids.begin() + (at - example.trained.begin());
          at = std::find(at, example.trained.end(), false);
          answers.emplace(std::vector(example.ids.begin(), begin),
                          spelled(std::vector(begin, example.ids.begin() + (at - example.trained.begin()))));
        }
      }
      RC_ASSERT(std::ssize(answers) == std::ranges::count(chat.trained, true));
      Json so_far = Json::array();
      for (size_t i = 0; i < chat.trained.size(); so_far.push_back(chat.row["messages"][i++])) {
        if (!chat.trained[i]) continue;
        const auto found = answers.find(encode_chat(so_far, chat.row.value("tools", Json()), Json(), format));
        RC_ASSERT(found != answers.end());
        const std::string& answer = found->second;
        for (const std::string& text : chat.texts[i])
          RC_ASSERT(has_text(answer, text) && answer.find(text) == answer.rfind(text));
        RC_ASSERT(answer.ends_with("<|eot_id|>") && !has_text(answer, "header_id") &&
                  !has_text(answer, kProbe));
        if (choice.thoughts == Thoughts::cut_and_opened)
          RC_ASSERT(has_text(answer, "</think>") && !has_text(answer, "<think>"));
      }
      if (choice.only_appends() && !chat.has_thought && !chat.has_text_beside_call)
        RC_ASSERT(dataset.examples.size() == 1U);
    }
  }));
}

TEST(RandomChats, EachTextReachesTheModelOrAWarning) {
  EXPECT_TRUE(rc::check([] {
    for (int round = 0; round < 2; ++round) {
      const TemplateChoice choice = random_template();
      RandomChat chat;
      const bool has_row_key = pick(3) == 0, has_message_key = pick(3) == 0;
      if (has_row_key) chat.row["remark"] = "aside";
      if (has_message_key) chat.row["messages"][pick(static_cast<int>(chat.texts.size()))]["speaker"] = "Ada";
      RC_LOG() << source_of(choice) << "\n" << to_line(chat.row) << "\n";
      const auto [examples, log] = load_with_log(to_line(chat.row), chat_format(source_of(choice).c_str()));
      RC_LOG() << log;
      const std::string seen = fmt::format("{}", fmt::join(examples, ""));
      for (size_t i = 0; i < chat.texts.size(); ++i) {
        const auto role = chat.row["messages"][i]["role"].get<std::string>();
        for (const std::string& text : chat.texts[i]) {
          RC_ASSERT(has_text(seen, text) ||
                    (!chat.trained[i] &&
                     has_text(log, role == "assistant" ? "untrained answers" : "leaves out " + role)));
        }
      }
      RC_ASSERT(!chat.row.contains("tools") || has_text(seen, "weigh") || has_text(log, "\"tools\""));
      RC_ASSERT(has_text(log, "\"remark\"") == has_row_key &&
                has_text(log, "\"speaker\"") == has_message_key);
      RC_ASSERT(!has_text(log, "leaves out user"));
    }
  }));
}

}  // namespace
}  // namespace lathe
