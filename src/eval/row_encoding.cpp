#include "eval/row_encoding.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/ascii.h"
#include "core/error.h"
#include "core/json.h"
#include "data/examples/layout.h"
#include "data/examples/packing.h"
#include "data/examples/prompts.h"
#include "eval/matchers.h"
#include "formats/fields.h"
#include "text/tokenizer/plain_text.h"

namespace lathe {

std::vector<TokenId> label_ids(const std::string& label, const TextFormat& format) {
  const Pair pair{.prompt = "Hello\n", .completion = label};
  const std::vector<TokenId> prompt = lay_out_prompt(pair, format);
  const Example example = lay_out_row(pair, format).examples.at(0);
  return {example.ids.begin() + std::ssize(prompt), example.ids.begin() + rows_needed(example) + 1};
}

std::optional<ParsedRow> parse_choice_row(const Json& json, const ChoiceShape& shape, bool letters,
                                          const TextFormat& format) {
  // The answer is no mark, even if it is false and its key is "label".
  Json question = json;
  if (question.is_object()) question.erase(shape.answer_key);
  if (!read_training_row(question, shape.prompt).mark.empty()) return {};
  ChoiceRow read = read_choice_row(json, shape, letters);
  std::string gap;
  if (auto* pair = std::get_if<Pair>(&read.prompt); pair && !format.chat && !pair->alpaca) {
    std::string& last = pair->input.empty() ? pair->prompt : pair->input;
    last.erase(last.find_last_not_of(' ') + 1);
    if (!last.ends_with('\n')) gap = " ";
  }
  std::vector<Choice> choices;
  for (const std::string& text : read.choices) {
    choices.push_back({text, encode_continuation(*format.tokenizer, gap + text).ids});
    if (choices.back().ids.empty()) fail_input("the choice \"{}\" has no tokens. Change it.", text);
  }
  return ParsedRow{{.prompt = lay_out_prompt(read.prompt, format),
                    .choices = std::make_shared<const std::vector<Choice>>(std::move(choices))},
                   read.answer};
}

std::optional<ParsedRow> parse_question(const Json& json, const RowShape& shape, const MetricOptions& options,
                                        const TextFormat& format) {
  if (shape.kind == "text") {
    fail_input(
        "the metric {} needs a prompt and an answer (found {}). Name them with --prompt-key and "
        "--completion-key.",
        name_of(options.kind), list_keys(json));
  }
  check_same_shape(json, shape);
  TrainingRow read = read_training_row(json, shape);
  if (!read.mark.empty()) return {};
  const Question question = question_of(std::move(read.content), format);
  const std::string answer(trimmed(question.answer));
  if (answer.empty()) fail_input("the answer is blank. Fill it in or remove the row.");
  if (options.kind == Metric::number && !final_number(answer))
    fail_input(
        "the answer has no final number. End it with one, as in \"#### 1,234.5\", or use the metric exact.");
  const std::vector<std::string>& labels = options.labels;
  if (!labels.empty() && std::find(labels.begin(), labels.end(), answer) == labels.end())
    fail_input("the answer \"{}\" is not one of the choices, {}. Add it to them.", answer,
               fmt::join(labels, ", "));
  return ParsedRow{.row = {.prompt = question.prompt, .answer = answer},
                   .spelling = question.answer,
                   .answer_tokens = std::ssize(encode_continuation(*format.tokenizer, answer).ids)};
}

}  // namespace lathe
