#include "text/tokenizer/plain_text.h"

#include <algorithm>

#include "core/error.h"
#include "text/utf8.h"

namespace lathe {
namespace {

constexpr size_t kChunkBytes = 256 << 10;
constexpr size_t kContextBytes = 1 << 10;

void erase_tokens(Encoding& encoding, size_t begin, size_t end) {
  encoding.ids.erase(encoding.ids.begin() + begin, encoding.ids.begin() + end);
  encoding.spans.erase(encoding.spans.begin() + begin, encoding.spans.begin() + end);
}

size_t first_token_from(const Encoding& encoding, size_t offset) {
  const auto starts_there = [&](const TextSpan& span) { return span.begin >= offset; };
  return std::find_if(encoding.spans.begin(), encoding.spans.end(), starts_there) - encoding.spans.begin();
}

}  // namespace

Encoding encode_opening(const Tokenizer& tokenizer, std::string_view text) {
  Encoding encoding = tokenizer.encode(text, true);
  const auto is_added = [&](size_t i) {
    return encoding.spans[i].begin == encoding.spans[i].end && tokenizer.is_special(encoding.ids[i]);
  };
  const bool added_bos = !encoding.ids.empty() && is_added(0) && encoding.ids[0] == tokenizer.bos();
  size_t end = encoding.ids.size();
  while (end > size_t{added_bos} && is_added(end - 1)) --end;
  erase_tokens(encoding, end, encoding.ids.size());
  if (added_bos && end > 1 && encoding.ids[1] == encoding.ids[0]) erase_tokens(encoding, 0, 1);
  return encoding;
}

size_t LongTextEncoder::character_start(size_t at) const {
  while (at < text_end() && is_continuation_byte(text_[at - dropped_])) ++at;
  return std::min(at, text_end());
}

// With some context on both sides.
LongTextEncoder::Chunk LongTextEncoder::encode_chunk(size_t begin, size_t end) const {
  const size_t from = begin == 0 ? 0 : character_start(begin - kContextBytes);
  const std::string_view window =
      std::string_view(text_).substr(from - dropped_, character_start(end + kContextBytes) - from);
  const Encoding encoding =
      begin == 0 ? encode_opening(tokenizer_, window) : tokenizer_.encode(window, false);
  const auto seam_at = [&](size_t index) -> std::optional<Boundary> {
    if (index == 0 || index == encoding.ids.size()) return {};
    return Boundary{encoding.ids[index - 1], encoding.ids[index], from + encoding.spans[index].begin};
  };
  const size_t first = first_token_from(encoding, begin - from);
  const size_t last = end == text_end() ? encoding.ids.size() : first_token_from(encoding, end - from);
  return {
      begin, end, {encoding.ids.begin() + first, encoding.ids.begin() + last}, seam_at(first), seam_at(last)};
}

// If two chunks agree on the tokens at their boundary, the ids are those of a single pass. They can disagree
// only inside a word longer than the context. The held chunk is then extended past the boundary.
void LongTextEncoder::join(Chunk next, std::vector<TokenId>& ids) {
  if (next.begin == 0 || (next.begin == held_.end && next.opening && next.opening == held_.closing)) {
    ids.insert(ids.end(), held_.ids.begin(), held_.ids.end());
    held_ = std::move(next);
    return;
  }
  // Growing by a share of its size keeps the time linear.
  if (next.end < text_end() && next.end - held_.end < (held_.end - held_.begin) / 2) return;
  Chunk grown = encode_chunk(held_.begin, next.end);
  if (grown.opening != held_.opening)
    fail_input("the word at byte {} of the text is too long for this tokenizer. Break it up.", held_.begin);
  held_ = std::move(grown);
}

std::vector<TokenId> LongTextEncoder::add(std::string_view block, bool is_last) {
  text_ += block;
  // The last chunk takes the remainder, so that none is shorter than its context.
  std::vector<size_t> cuts{cut_};
  while (cuts.back() + kChunkBytes + 2 * kContextBytes <= text_end())
    cuts.push_back(character_start(cuts.back() + kChunkBytes));
  if (is_last) cuts.push_back(text_end());
  cut_ = cuts.back();
  std::vector<Chunk> chunks(cuts.size() - 1);
  threads_.for_each(std::ssize(chunks),
                    [&](int64_t i, int /*thread*/) { chunks[i] = encode_chunk(cuts[i], cuts[i + 1]); });
  std::vector<TokenId> ids;
  for (Chunk& chunk : chunks) join(std::move(chunk), ids);
  if (is_last) ids.insert(ids.end(), held_.ids.begin(), held_.ids.end());
  const size_t needed_from = held_.begin == 0 ? 0 : held_.begin - kContextBytes;
  text_.erase(0, needed_from - dropped_);
  dropped_ = needed_from;
  return ids;
}

std::vector<TokenId> encode_long_text(const Tokenizer& tokenizer, std::string_view text,
                                      ThreadPool& threads) {
  return LongTextEncoder(tokenizer, threads).add(text, true);
}

Encoding encode_continuation(const Tokenizer& tokenizer, std::string_view text) {
  // Such tokenizers do not merge across a line break, so one can stand in for the text before.
  Encoding anchored = tokenizer.encode("\n" + std::string(text), false);
  const size_t first = first_token_from(anchored, 1);
  if (first == 0 || anchored.spans[first - 1].end != 1) return tokenizer.encode(text, false);
  erase_tokens(anchored, 0, first);
  for (TextSpan& span : anchored.spans) span = {span.begin - 1, span.end - 1};
  return anchored;
}

}  // namespace lathe
