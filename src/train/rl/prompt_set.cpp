#include "train/rl/prompt_set.h"

#include <algorithm>

#include "core/ascii.h"
#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "core/random.h"
#include "data/examples/prompts.h"
#include "data/readers/data_files.h"
#include "data/readers/records.h"
#include "formats/fields.h"
#include "train/rl/sample_log.h"

namespace lathe {
namespace {

std::string answer_text(const Json& value) {
  if (!is_message_list(value)) return value.is_structured() ? to_line(value) : text_of(value, "the answer");
  Conversation chat;
  chat.add_all(value, "the answer");
  return content_with_calls(chat.messages.back());
}

// Null if the row has none. Data for RL has more names for it than data for fine-tuning.
const Json* find_answer(const Json& row, const RowShape& shape, const RowKeys& keys) {
  if (keys.completion.empty()) {
    const Json* usual = find_any(row, {"answer", "ground_truth", "solution", "target", "reference"});
    return usual || shape.second.empty() ? usual : find_field(row, shape.second);
  }
  const Json* named = find_field(row, keys.completion);
  if (!named)
    fail_input("\"{}\" is missing (found {}). Check --completion-key.", keys.completion, list_keys(row));
  return named;
}

// As rewards get it: a chat ends before the answer that the row may hold.
Json prompt_as_given(const Json& value, const RowContent& content) {
  const auto* chat = std::get_if<Conversation>(&content);
  if (!chat || !is_message_list(value)) return value;
  Json messages = chat->messages;
  if (messages.size() > 1 && messages.back()["role"] == "assistant") messages.erase(messages.size() - 1);
  return messages;
}

Prompt read_prompt(const Json& row, const RowKeys& keys, const TextFormat& format) {
  std::optional<RowShape> shape = find_prompt_shape(row, keys);
  if (!shape) {
    fail_input("the row has no prompt or messages (found {}). Add one, or name the key with --prompt-key.",
               list_keys(row));
  }
  const Json* answer = find_answer(row, *shape, keys);
  shape->second.clear();
  RowContent content = read_row(row, *shape);
  Json shown = row;
  shown["prompt"] = prompt_as_given(require_field(row, shape->first), content);
  Question question = question_of(std::move(content), format);
  if (question.prompt.empty()) fail_input("the prompt is empty. Fill it in or remove the row.");
  if (answer && !answer->is_null()) question.answer = answer_text(*answer);
  Prompt prompt{std::move(question.prompt), to_line(shown)};
  if (!trimmed(question.answer).empty()) prompt.answer = std::move(question.answer);
  return prompt;
}

std::vector<Prompt> read_prompt_files(const std::vector<Path>& files, const ReadOptions& reading,
                                      const TextFormat& format, ThreadPool& threads) {
  std::vector<Prompt> prompts;
  for (const Path& path : files) {
    for (RecordFile file(path, true, reading);; file.next_block()) {
      const int64_t first = std::ssize(prompts);
      prompts.resize(first + file.size());
      file.visit_all(threads, [&](int64_t i, const Json& row) {
        prompts[first + i] = read_prompt(row, reading.keys, format);
        prompts[first + i].place = place_in(path, file.line(i));
      });
      if (file.is_last_block()) break;
    }
  }
  return prompts;
}

// A prompt that was cut would ask something else.
void drop_long_prompts(std::vector<Prompt>& prompts, int64_t max_length) {
  const auto is_long = [&](const Prompt& prompt) { return std::ssize(prompt.ids) > max_length; };
  const auto first = std::find_if(prompts.begin(), prompts.end(), is_long);
  if (first == prompts.end()) return;
  const std::string where = fmt::format("{}: this prompt has {} tokens, and --max-length is {}", first->place,
                                        first->ids.size(), max_length);
  const size_t dropped = std::erase_if(prompts, is_long);
  if (prompts.empty()) fail_input("{}. No other prompt fits either. Raise it.", where);
  warn(fmt::format("{}. {} such prompts are left out.", where, dropped));
}

std::vector<Prompt> hold_out_prompts(std::vector<Prompt>& prompts, double share, uint64_t seed) {
  const auto is_held_out = held_out_choice(std::ssize(prompts), share, seed);
  std::vector<Prompt> kept, held_out;
  for (int64_t i = 0; i < std::ssize(prompts); ++i)
    (is_held_out(i) ? held_out : kept).push_back(std::move(prompts[i]));
  prompts = std::move(kept);
  return held_out;
}

// Rewards may read any key, so the whole row counts.
std::string hash_of_prompts(const std::vector<Prompt>& prompts) {
  uint64_t hash = 0;
  for (const Prompt& prompt : prompts) {
    hash = random_bits(hash, hash_text(prompt.row), hash_text(prompt.answer.value_or("")));
    for (const TokenId id : prompt.ids) hash = random_bits(hash, id);
  }
  return std::to_string(hash);
}

}  // namespace

void fit_fields_to_prompts(Fields& f) {
  for (const char* name : {"--val-metric", "--val-max-new-tokens", "--val-stop", "--val-choices-key",
                           "--val-choices", "--weight-key", "--text-key", "--reasoning-key"})
    f.remove(name);
  for (const auto& [name, help] :
       {std::pair{"--data", "Files or folders of prompts or chats"},
        {"--val-data", "Held-out prompts to validate on"},
        {"--completion-key", "The key of a row's reference answer"},
        {"--max-length",
         "Leave out prompts of more tokens (default: 2048, or the model's positions if fewer)"},
        {"--samples", "Or the total number of prompts"},
        {"--batch", "Prompts in a step, over all ranks"}})
    f.find(name)->help = help;
}

PromptSet load_prompts(const FinetuningSources& sources, const Model& model, const RunOptions& run,
                       ThreadPool& threads) {
  const TextFormat text = text_format_for(sources, model, run);
  PromptSet set;
  LengthCheck lengths(model);
  const auto load = [&](const std::vector<Path>& files) {
    check_sample_log(run.out, files);
    std::vector<Prompt> prompts = read_prompt_files(files, sources.reading, text, threads);
    drop_long_prompts(prompts, sources.max_length > 0 ? sources.max_length : default_max_length(model));
    for (const Prompt& prompt : prompts) {
      const std::string where = prompt.place + ": this row";
      model.check_ids(prompt.ids, where);
      lengths.add(std::ssize(prompt.ids), [&] { return std::string_view(where); });
      set.longest = std::max(set.longest, std::ssize(prompt.ids));
    }
    return prompts;
  };
  set.training = load(data_files(sources.data));
  if (!sources.validation.empty())
    set.validation = load(data_files(sources.validation, DatasetSplit::validation));
  if (sources.validation_share > 0)
    set.validation = hold_out_prompts(set.training, sources.validation_share, run.train.seed);
  lengths.warn_if_past_context();
  set.identity = hash_of_prompts(set.training);
  if (!set.validation.empty()) set.validation_identity = hash_of_prompts(set.validation);

  if (const Prompt& first = set.training.front(); run.dry_run) {
    set.summary = fmt::format("The prompt at {}:\n\n{}\n\n", first.place, text.tokenizer->decode(first.ids));
    if (first.answer) set.summary += fmt::format("Its reference answer:\n\n{}\n\n", *first.answer);
  }
  set.summary += fmt::format("data: {} prompts, longest {} tokens\n", format_count(std::ssize(set.training)),
                             format_count(set.longest));
  if (!set.validation.empty())
    set.summary += fmt::format("validation: {} prompts\n", format_count(std::ssize(set.validation)));
  return set;
}

}  // namespace lathe
