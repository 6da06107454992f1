#include "data/preferences/preference_rows.h"

#include <algorithm>
#include <array>

#include "chat/marks.h"
#include "core/ascii.h"
#include "core/error.h"
#include "formats/fields.h"
#include "text/utf8.h"

namespace lathe {
namespace {

template <class Sequence>
size_t common_start(const Sequence& a, const Sequence& b) {
  return std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin();
}

// The length of the prompt that two answers hold. Each keeps something of its own.
template <class Sequence>
size_t implicit_prompt_size(const Sequence& a, const Sequence& b) {
  return std::min(common_start(a, b), std::max<size_t>(std::min(a.size(), b.size()), 1) - 1);
}

void split_chats(Conversation& chosen, Conversation& rejected, const RowShape& shape) {
  const size_t prompt = implicit_prompt_size(chosen.messages, rejected.messages);
  for (Conversation* chat : {&chosen, &rejected}) {
    if (prompt == 0 || chat->messages[prompt]["role"] != "assistant") {
      fail_input(
          "\"{}\" and \"{}\" do not answer the same prompt. Start both with the same messages, or name the "
          "prompt with --prompt-key.",
          shape.first, shape.rival);
    }
    std::fill_n(chat->weights.begin(), prompt, 0);
  }
}

// Both texts are tokenized whole, since the place where they part may be inside a token.
std::array<LaidOutRow, 2> lay_out_texts(const std::string& chosen, const std::string& rejected,
                                        const RowShape& shape, const TextFormat& format, int64_t max_length) {
  size_t size = implicit_prompt_size(chosen, rejected);
  while (size > 0 && is_continuation_byte(chosen[size])) --size;
  if (size > 0 && chosen[size - 1] == ' ') --size;
  if (size == 0) {
    fail_input(
        "there is no prompt, and \"{}\" and \"{}\" do not start with one. Name its key with --prompt-key.",
        shape.first, shape.rival);
  }
  const std::vector<TokenId> prompt = lay_out_prompt(chosen.substr(0, size), format);
  std::array sides{lay_out_row(chosen, format, max_length), lay_out_row(rejected, format, max_length)};
  size_t untrained = prompt.size();
  for (const LaidOutRow& side : sides) {
    for (const Example& example : side.examples)
      untrained = std::min(untrained, common_start(prompt, example.ids));
  }
  for (LaidOutRow& side : sides) {
    for (Example& example : side.examples) std::fill_n(example.trained.begin(), untrained, false);
    std::erase_if(side.examples, [&](const Example& example) { return example.ids.size() <= untrained; });
  }
  return sides;
}

std::array<LaidOutRow, 2> lay_out_pair(RowContent chosen, RowContent rejected, const RowShape& shape,
                                       const TextFormat& format, int64_t max_length) {
  if (shape.kind == "text")
    return lay_out_texts(std::get<std::string>(chosen), std::get<std::string>(rejected), shape, format,
                         max_length);
  if (shape.second.empty())
    split_chats(std::get<Conversation>(chosen), std::get<Conversation>(rejected), shape);
  return {lay_out_row(std::move(chosen), format, max_length),
          lay_out_row(std::move(rejected), format, max_length)};
}

// The answer of a whole chat is what follows its last request.
void keep_last_answer(Conversation& chat) {
  bool has_answer = false, is_context = false;
  for (size_t i = chat.weights.size(); i-- > 0;) {
    has_answer |= chat.messages[i]["role"] == "assistant";
    is_context |= has_answer && chat.messages[i]["role"] == "user";
    if (is_context) chat.weights[i] = 0;
  }
}

bool verdict_of(const Json& row, const std::string& key) {
  const Json& label = require_field(row, key);
  const std::optional<bool> truth = truth_of(label);
  if (!truth)
    fail_input("\"{}\" is {:.60}. Give true for a good answer, and false for a bad one.", key,
               to_line(label));
  return *truth;
}

// False if it gave no single example.
bool add_answer(LaidOutRow& row, LaidOutRow answer, float weight) {
  if (answer.examples.size() > 1) {
    answer.losses.emplace_back(
        "an answer of several turns is left out, as the template rewrites its earlier turns.");
    answer.has_answer = false;
  }
  for (std::string& loss : answer.losses) {
    if (std::ranges::find(row.losses, loss) == row.losses.end()) row.losses.push_back(std::move(loss));
  }
  row.has_answer &= answer.has_answer;
  row.length = std::max(row.length, answer.length);
  row.is_estimate |= answer.is_estimate;
  if (answer.examples.size() != 1) return false;
  Example& example = row.examples.emplace_back(std::move(answer.examples.front()));
  if (weight != 1) example.weights.resize(example.ids.size(), 1);
  for (size_t i = 0; i < example.weights.size(); ++i) example.weights[i] *= example.trained[i] ? weight : 1;
  return true;
}

}  // namespace

EncodedRow encode_preference_row(const Json& row, const RowShape& shape, const TextFormat& format,
                                 int64_t max_length) {
  TrainingRow read = read_training_row(row, shape);
  EncodedRow encoded{.laid_out = {.has_answer = true},
                     .mark = std::move(read.mark),
                     .unused_keys = std::move(read.unused_keys),
                     .is_pair = !shape.rival.empty()};
  if (!encoded.mark.empty()) return encoded;
  const auto* pair = std::get_if<Pair>(&read.content);
  encoded.prompt_is_blank = pair && trimmed(pair->prompt).empty() && trimmed(pair->input).empty();
  const bool is_good = encoded.is_pair || verdict_of(row, shape.label);
  encoded.answer_is_blank = is_good && pair && trimmed(pair->completion).empty();
  LaidOutRow& laid_out = encoded.laid_out;
  if (!encoded.is_pair) {
    if (shape.second.empty()) keep_last_answer(std::get<Conversation>(read.content));
    add_answer(laid_out, lay_out_row(std::move(read.content), format, max_length),
               is_good ? read.weight : -read.weight);
    return encoded;
  }

  RowShape swapped = shape;
  std::swap(shape.second.empty() ? swapped.first : swapped.second, swapped.rival);
  auto [chosen, rejected] =
      lay_out_pair(std::move(read.content), read_row(row, swapped), shape, format, max_length);
  const bool has_chosen = add_answer(laid_out, std::move(chosen), read.weight);
  if (!add_answer(laid_out, std::move(rejected), -read.weight) || !has_chosen) {
    laid_out.examples.clear();
  } else if (laid_out.examples[0].ids == laid_out.examples[1].ids) {
    laid_out.losses.emplace_back(
        "both answers have the same tokens, as far as --max-length, so they teach nothing.");
  }
  return encoded;
}

size_t prompt_length(const Example& example) {
  return std::ranges::find(example.trained, true) - example.trained.begin();
}

bool is_preferred(const Example& example) {
  return example.weights.empty() || example.weights[prompt_length(example)] > 0;
}

}  // namespace lathe
