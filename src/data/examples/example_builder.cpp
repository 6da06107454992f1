#include "data/examples/example_builder.h"

#include <algorithm>
#include <utility>

#include "text/tokenizer/plain_text.h"
#include "text/utf8.h"

namespace lathe {
namespace {

constexpr size_t kAlwaysWholeBytes = 256 << 10;
// Where a text is cut short, the ids may change within a word of the cut.
constexpr int64_t kSpareTokens = 1024;
constexpr size_t kComparedBytes = 96;

size_t character_start(std::string_view text, size_t at) {
  while (at > 0 && at < text.size() && is_continuation_byte(text[at])) --at;
  return at;
}

// How many tokens start before `offset`.
size_t tokens_before(const Encoding& encoding, size_t offset) {
  const auto is_before = [&](const TextSpan& span) { return span.begin < offset; };
  return std::partition_point(encoding.spans.begin(), encoding.spans.end(), is_before) -
         encoding.spans.begin();
}

}  // namespace

Encoding ExampleBuilder::encode(std::string_view text, Start start) {
  for (size_t size = kAlwaysWholeBytes;; size *= 2) {
    const std::string_view part = text.substr(0, character_start(text, size));
    Encoding encoding = start == Start::opening        ? encode_opening(tokenizer_, part)
                        : start == Start::continuation ? encode_continuation(tokenizer_, part)
                                                       : tokenizer_.encode(part, false);
    if (part.size() == text.size()) return encoding;
    if (std::ssize(encoding.ids) < max_length_ + kSpareTokens) continue;
    row_.length = std::max(row_.length, std::ssize(encoding.ids) * std::ssize(text) / std::ssize(part));
    row_.is_estimate = true;
    return encoding;
  }
}

void ExampleBuilder::estimate_length(std::string_view whole_text) {
  const int64_t tokens = std::ssize(encode(whole_text, Start::rendered).ids);
  row_.length = std::max(row_.length, tokens);
  row_.is_estimate = true;
}

void ExampleBuilder::append_token(TokenId id, float weight) {
  example_.trained.push_back(weight > 0 && !example_.ids.empty());
  example_.ids.push_back(id);
  example_.weights.push_back(example_.trained.back() ? weight : 1);
}

// Trains the tokens from `first` on that overlap an answer. `offset` is where the encoded text starts.
void ExampleBuilder::append_masked(const Encoding& encoding, size_t first, size_t offset,
                                   std::span<const WeightedSpan> answers) {
  auto answer = answers.begin();
  for (size_t i = first; i < encoding.ids.size(); ++i) {
    const size_t begin = offset + encoding.spans[i].begin;
    const size_t end = std::max(offset + encoding.spans[i].end, begin + 1);
    while (answer != answers.end() &&
           (answer->bytes.end <= begin || answer->bytes.end == answer->bytes.begin))
      ++answer;
    append_token(encoding.ids[i], answer != answers.end() && answer->bytes.begin < end ? answer->weight : 0);
  }
}

void ExampleBuilder::append(std::string_view text, Start start, size_t prompt_bytes, float weight) {
  const std::vector<TokenId> prompt = encode(text.substr(0, prompt_bytes), start).ids;
  for (const TokenId id : prompt) append_token(id, 0);
  if (prompt_bytes == text.size()) return;
  row_.has_answer |= weight > 0;
  const WeightedSpan answer[] = {{{prompt_bytes, text.size()}, weight}};
  const Encoding whole = encode(text, start);
  if (whole.ids.size() >= prompt.size() && std::equal(prompt.begin(), prompt.end(), whole.ids.begin())) {
    append_masked(whole, prompt.size(), 0, answer);
  } else {
    append_masked(encode(text.substr(prompt_bytes), Start::continuation), 0, prompt_bytes, answer);
  }
}

bool ExampleBuilder::finish_example() {
  Example example = std::exchange(example_, {});
  const auto trains = [&] {
    return std::find(example.trained.begin(), example.trained.end(), true) != example.trained.end();
  };
  row_.has_answer |= trains();
  row_.length = std::max(row_.length, std::ssize(example.ids));
  const auto kept = static_cast<size_t>(std::min(std::ssize(example.ids), max_length_));
  example.ids.resize(kept);
  example.trained.resize(kept);
  example.weights.resize(kept);
  if (std::all_of(example.weights.begin(), example.weights.end(), [](float weight) { return weight == 1; }))
    example.weights = std::vector<float>();
  if (!trains()) return false;
  row_.examples.push_back(std::move(example));
  return true;
}

// Tokenizing each prompt whole would take quadratic time. Its ids can differ from the text's only near its
// end, so that is tokenized, after as much context again.
bool ExampleBuilder::keeps_ids(std::string_view text, const Encoding& whole, size_t prompt_bytes) const {
  const size_t count = tokens_before(whole, prompt_bytes);
  const size_t compared = tokens_before(whole, prompt_bytes - std::min(prompt_bytes, kComparedBytes));
  const size_t context = tokens_before(whole, prompt_bytes - std::min(prompt_bytes, 2 * kComparedBytes));
  // One token back, so that even a very long token is compared.
  const size_t first = compared - std::min<size_t>(compared, 1);
  const size_t from = context < 2 ? 0 : character_start(text, whole.spans[context - 2].begin);
  const std::vector<TokenId> alone = tokenizer_.encode(text.substr(from, prompt_bytes - from), false).ids;
  if (from == 0) return std::ranges::equal(alone, std::span(whole.ids).first(count));
  const std::span<const TokenId> expected = std::span(whole.ids).subspan(first, count - first);
  return alone.size() >= expected.size() &&
         std::ranges::equal(std::span(alone).last(expected.size()), expected);
}

bool ExampleBuilder::add_chat(std::string_view text, std::span<const WeightedSpan> answers) {
  row_.has_answer = true;
  const Encoding whole = encode(text, Start::rendered);
  std::vector<WeightedSpan> within, apart;
  for (const WeightedSpan& answer : answers) {
    const bool is_cut = static_cast<int64_t>(tokens_before(whole, answer.bytes.begin)) > max_length_;
    (is_cut || keeps_ids(text, whole, answer.bytes.begin) ? within : apart).push_back(answer);
  }
  append_masked(whole, 0, 0, within);
  bool trains = finish_example();
  for (const WeightedSpan& answer : apart) {
    append(text.substr(0, answer.bytes.end), Start::rendered, answer.bytes.begin, answer.weight);
    trains |= finish_example();
  }
  return trains;
}

}  // namespace lathe
