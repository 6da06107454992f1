#include "eval/multiple_choice.h"

#include <algorithm>
#include <utility>

#include "core/ascii.h"
#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "formats/fields.h"

namespace lathe {
namespace {

constexpr size_t kLetters = 26;

std::string letter_of(size_t choice) { return {static_cast<char>('A' + choice)}; }

std::string first_present(const Json& row, std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    if (find_field(row, key)) return key;
  }
  return {};
}

std::vector<std::string> usual_choice_keys(const Json& row) {
  if (const std::string key = first_present(row, {"choices", "options", "endings"}); !key.empty())
    return {key};
  std::vector<std::string> keys;
  while (keys.size() < kLetters && find_field(row, letter_of(keys.size())))
    keys.push_back(letter_of(keys.size()));
  return keys.size() > 1 ? keys : std::vector<std::string>();
}

struct ChoiceList {
  std::vector<std::string> texts, labels;  // there may be no labels
};

ChoiceList choices_under(const Json& row, const std::string& key) {
  const Json& field = require_field(row, key);
  const Json value =
      field.is_string() ? parse_json_or_null(field.get<std::string>()) : field;  // a table's cell
  ChoiceList list;
  const auto add = [&](std::vector<std::string>& to, const Json& item) { to.push_back(text_of(item, key)); };
  if (const Json* texts = find_any(value, {"text"}); texts && texts->is_array()) {  // ARC's
    for (const Json& item : *texts) add(list.texts, item);
    if (const Json* labels = find_any(value, {"label"})) {
      for (const Json& item : *labels) add(list.labels, item);
    }
  } else if (value.is_structured()) {
    for (const auto& [name, item] : value.items()) {
      add(list.texts, item.is_object() ? require_field(item, "text") : item);
      if (const Json* label = find_any(item, {"label"})) add(list.labels, *label);
      if (value.is_object()) list.labels.push_back(name);
    }
  } else {
    fail_input(
        "\"{}\" is not a list of choices. Make it a JSON list, or name a key for each with --choices-key.",
        key);
  }
  return list;
}

ChoiceList choices_of(const Json& row, const std::vector<std::string>& keys) {
  if (keys.size() == 1) return choices_under(row, keys[0]);
  ChoiceList list{.labels = keys};
  for (const std::string& key : keys) {
    const Json* value = find_field(row, key);
    list.texts.push_back(value && value->is_null() ? "" : text_of(require_field(row, key), key));
  }
  // A table has columns for the row with the most choices.
  while (!list.texts.empty() && trimmed(list.texts.back()).empty()) list.texts.pop_back();
  return list;
}

AnswerReadings read_answer(std::string_view answer, const ChoiceList& list) {
  const auto if_choice = [&](size_t index) {
    return index < list.texts.size() ? std::optional(index) : std::nullopt;
  };
  const auto place_in = [&](const std::vector<std::string>& words) {
    const auto is_answer = [&](const std::string& word) { return trimmed(word) == answer; };
    const auto found = std::find_if(words.begin(), words.end(), is_answer);
    return found == words.end() ? std::nullopt : if_choice(found - words.begin());
  };
  const std::string letter =
      lower_case(answer.size() == 3 && answer[0] == '(' ? answer.substr(1, 1) : answer);
  const std::optional<size_t> number = parse_number<size_t>(answer);
  return {place_in(list.labels), letter.size() == 1 ? if_choice(letter[0] - 'a') : std::nullopt,
          number ? if_choice(*number) : std::nullopt, place_in(list.texts),
          number ? if_choice(*number - 1) : std::nullopt};
}

void list_in_prompt(ChoiceRow& row) {
  if (row.choices.size() > kLetters) fail_input("{} choices are too many for --letters.", row.choices.size());
  std::string list;
  for (size_t i = 0; i < row.choices.size(); ++i)
    list += fmt::format("\n{}. {}", letter_of(i), std::exchange(row.choices[i], letter_of(i)));
  const auto with_list = [&](const std::string& question) {
    return fmt::format("{}{}\nAnswer:", trimmed(question), list);
  };
  if (auto* pair = std::get_if<Pair>(&row.prompt)) {
    pair->prompt = with_list(pair->request());
    pair->input.clear();
  } else {
    Json& content = std::get<Conversation>(row.prompt).messages.back()["content"];
    content = with_list(text_of(content, "content"));
  }
}

}  // namespace

std::optional<ChoiceShape> find_choice_shape(const Json& row, const RowKeys& keys,
                                             const std::vector<std::string>& choice_keys) {
  ChoiceShape shape{.choice_keys = choice_keys.empty() ? usual_choice_keys(row) : choice_keys,
                    .answer_key = keys.completion};
  if (shape.choice_keys.empty()) return {};
  std::optional<RowShape> prompt = find_prompt_shape(row, keys);
  if (!prompt || prompt->kind == "text") {
    RowKeys named = keys;
    named.prompt = first_present(row, {"ctx", "question_stem", "goal", "text"});
    if (named.prompt.empty())
      fail_input("cannot tell which key holds the question (found {}). Name it with --prompt-key.",
                 list_keys(row));
    prompt = find_prompt_shape(row, named);
  }
  shape.prompt = prompt.value();
  const std::string usual_answer = std::exchange(shape.prompt.second, {});
  if (shape.answer_key.empty())
    shape.answer_key = first_present(row, {"answer", "answerKey", "label", "gold", "target"});
  if (shape.answer_key.empty()) shape.answer_key = usual_answer;
  if (shape.answer_key.empty())
    fail_input("cannot tell which key holds the answer (found {}). Name it with --completion-key.",
               list_keys(row));
  return shape;
}

ChoiceRow read_choice_row(const Json& row, const ChoiceShape& shape, bool letters) {
  const ChoiceList list = choices_of(row, shape.choice_keys);
  if (list.texts.size() < 2) fail_input("the row has fewer than two choices. Add more, or remove the row.");
  for (size_t i = 0; i < list.texts.size() && !letters; ++i) {
    if (trimmed(list.texts[i]).empty()) fail_input("choice {} is blank. Fill it in or remove it.", i + 1);
  }
  const std::string answer = text_of(require_field(row, shape.answer_key), shape.answer_key);
  ChoiceRow result{read_row(row, shape.prompt), list.texts, read_answer(trimmed(answer), list)};
  if (result.answer == AnswerReadings()) {
    fail_input("the answer {} is none of the {} choices. Give a choice's index, letter or text.",
               to_line(answer), list.texts.size());
  }
  // A chat may end in the very answer that is asked for.
  auto* chat = std::get_if<Conversation>(&result.prompt);
  if (chat && chat->messages.size() > 1 && chat->messages.back()["role"] == "assistant")
    chat->truncate(chat->messages.size() - 1);
  if (letters) list_in_prompt(result);
  return result;
}

void AnswerForm::add(const AnswerReadings& answer, const std::string& place) {
  const size_t so_far = std::find(is_ruled_out_.begin(), is_ruled_out_.end(), false) - is_ruled_out_.begin();
  for (size_t form = 0; form < answer.size(); ++form) is_ruled_out_[form] |= !answer[form];
  if (std::find(is_ruled_out_.begin(), is_ruled_out_.end(), false) == is_ruled_out_.end()) {
    fail_input("{}: the answers before this row are {}, and this one is not. Give them all in one way.",
               place, kAnswerForms.at(so_far));
  }
  answers_.push_back(answer);
}

size_t AnswerForm::settle(const std::string& file) const {
  const size_t best = std::find(is_ruled_out_.begin(), is_ruled_out_.end(), false) - is_ruled_out_.begin();
  for (size_t other = best + 1; other < kAnswerForms.size(); ++other) {
    const auto differs = [&](const AnswerReadings& answer) { return answer[other] != answer[best]; };
    if (is_ruled_out_[other] || std::none_of(answers_.begin(), answers_.end(), differs)) continue;
    warn(fmt::format("{}: the answers are read as {}, but could also be {}.", file, kAnswerForms[best],
                     kAnswerForms[other]));
  }
  return best;
}

}  // namespace lathe
