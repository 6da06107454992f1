#include "text/tokenizer/stages/splitters.h"

#include <algorithm>
#include <array>

namespace lathe {
namespace {

class Splitter : public Stage {
 public:
  Splitter(Pattern pattern, SplitBehavior behavior, bool invert)
      : pattern_(std::move(pattern)), behavior_(behavior), invert_(invert) {}

  void encode(const TextPiece& piece, Stages rest, Encoding& out) const override {
    TextSpan held;  // waits, in case the next part joins it
    bool last_matched = false;
    const auto release = [&] {
      if (behavior_ != SplitBehavior::removed || !last_matched)
        run_stages(rest, piece.part(held.begin, held.end), out);
      held.begin = held.end;
    };
    const auto advance = [&](size_t end, bool matched) {
      if (!joins(last_matched, matched)) release();
      held.end = end;
      last_matched = matched;
    };
    pattern_.for_each_match(piece.text, [&](TextSpan match) {
      if (match.begin > held.end) advance(match.begin, invert_);
      advance(match.end, !invert_);
    });
    if (held.end < piece.text.size()) advance(piece.text.size(), invert_);
    release();
  }

 private:
  bool joins(bool left_matched, bool right_matched) const {
    switch (behavior_) {
      case SplitBehavior::merged_with_previous: return !left_matched && right_matched;
      case SplitBehavior::merged_with_next: return left_matched && !right_matched;
      case SplitBehavior::contiguous: return left_matched == right_matched;
      default: return false;
    }
  }

  Pattern pattern_;
  SplitBehavior behavior_;
  bool invert_;
};

bool has_word_character(std::string_view text) {
  static const Pattern kWord = Pattern::regex(R"(\w)");
  return !text.empty() && kWord.find(text);
}

bool touches_word(std::string_view text, TextSpan span) {
  const size_t before = span.begin > 0 ? character_before(text, span.begin).size : 0;
  const size_t after = span.end < text.size() ? character_at(text, span.end).size : 0;
  return has_word_character(text.substr(span.begin - before, before)) ||
         has_word_character(text.substr(span.end, after));
}

class AddedTokenSplitter : public Stage {
 public:
  explicit AddedTokenSplitter(std::vector<AddedToken> tokens) : tokens_(std::move(tokens)) {
    std::erase_if(tokens_, [](const AddedToken& token) { return token.content.empty(); });
    std::stable_sort(tokens_.begin(), tokens_.end(),
                     [](const AddedToken& a, const AddedToken& b) { return a.content < b.content; });
    for (const AddedToken& token : tokens_) starts_token_[static_cast<uint8_t>(token.content[0])] = true;
  }

  void encode(const TextPiece& piece, Stages rest, Encoding& out) const override {
    const std::string_view text = piece.text;
    size_t done = 0;
    for (size_t at = 0; at < text.size();) {
      const AddedToken* token =
          starts_token_[static_cast<uint8_t>(text[at])] ? longest_prefix_of(text.substr(at)) : nullptr;
      if (token == nullptr) {
        ++at;
        continue;
      }
      TextSpan span{at, at + token->content.size()};
      at = span.end;
      if (token->single_word && touches_word(text, span)) continue;
      if (token->lstrip)
        span.begin = done + trim_end(text.substr(done, span.begin - done), is_white_space).size();
      if (token->rstrip) span.end = text.size() - trim_start(text.substr(span.end), is_white_space).size();
      run_stages(rest, piece.part(done, span.begin), out);
      add_token(out, token->id, piece, span);
      at = done = span.end;
    }
    run_stages(rest, piece.part(done, text.size()), out);
  }

 private:
  // Walks the sorted tokens as a trie: [first, last) are those that share the text's first `depth` bytes.
  const AddedToken* longest_prefix_of(std::string_view text) const {
    const AddedToken* longest = nullptr;
    auto first = tokens_.begin();
    auto last = tokens_.end();
    for (size_t depth = 0; depth < text.size() && first != last; ++depth) {
      const auto byte = static_cast<uint8_t>(text[depth]);
      const auto byte_of = [&](const AddedToken& token) {
        return static_cast<uint8_t>(token.content[depth]);
      };
      first =
          std::partition_point(first, last, [&](const AddedToken& token) { return byte_of(token) < byte; });
      last =
          std::partition_point(first, last, [&](const AddedToken& token) { return byte_of(token) == byte; });
      while (first != last && first->content.size() == depth + 1) longest = &*first++;
    }
    return longest;
  }

  std::vector<AddedToken> tokens_;
  std::array<bool, 256> starts_token_{};
};

}  // namespace

std::shared_ptr<const Stage> splitter(Pattern pattern, SplitBehavior behavior, bool invert) {
  return std::make_shared<Splitter>(std::move(pattern), behavior, invert);
}

std::shared_ptr<const Stage> added_token_splitter(std::vector<AddedToken> tokens) {
  return std::make_shared<AddedTokenSplitter>(std::move(tokens));
}

}  // namespace lathe
