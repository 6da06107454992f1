#include "text/tokenizer/stages/bpe.h"

#include <algorithm>
#include <array>
#include <bit>
#include <future>
#include <limits>
#include <queue>

#include "core/error.h"
#include "text/utf8.h"

namespace lathe {
namespace {

constexpr TokenId kNoToken = -1;
constexpr uint32_t kNever = std::numeric_limits<uint32_t>::max();

// Up to here, scanning a word for its best pair beats keeping a heap.
constexpr size_t kShortWord = 48;

struct Merged {
  uint32_t rank = kNever;
  TokenId id = kNoToken;
};

// An open-addressed map from a pair of ids to what they merge into.
class MergeTable {
 public:
  explicit MergeTable(size_t count) : slots_(std::bit_ceil(count * 3 / 2 + 2)) {}

  void add(TokenId left, TokenId right, Merged merged) {
    slots_[slot_of(left, right)] = {left, right, merged};
  }
  Merged find(TokenId left, TokenId right) const { return slots_[slot_of(left, right)].merged; }

 private:
  struct Slot {
    TokenId left = kNoToken;
    TokenId right = kNoToken;
    Merged merged;
  };

  size_t slot_of(TokenId left, TokenId right) const {
    const size_t mask = slots_.size() - 1;
    const uint64_t key = static_cast<uint64_t>(left) << 25 | static_cast<uint32_t>(right);
    size_t slot = (key * 0x9e3779b97f4a7c15 >> 36) & mask;
    while (slots_[slot].left != kNoToken && (slots_[slot].left != left || slots_[slot].right != right))
      slot = (slot + 1) & mask;
    return slot;
  }

  std::vector<Slot> slots_;
};

struct Symbol {
  TokenId id;  // kNoToken once it has merged into its left neighbour
  Merged with_next;
  TextSpan span;
};

class Bpe : public Stage {
 public:
  Bpe(std::shared_ptr<const Vocabulary> vocabulary, const MergeList& merges, const BpeOptions& options)
      : vocabulary_(std::move(vocabulary)), options_(options), merges_(merges.size()) {
    if (options.unknown_token) unknown_ = required_id(*options.unknown_token);
    for (int byte = 0; byte < 256; ++byte) {
      const char ascii = static_cast<char>(byte);
      byte_ids_[byte] = id_of(options.byte_level ? byte_level_spelling(byte) : std::string_view(&ascii, 1));
      fallback_ids_[byte] = options.byte_fallback ? id_of(fallback_spelling(byte)) : kNoToken;
    }
    word_start_ = id_of(kSpaceMark);
    const std::vector<MergeIds> ids = ids_of(merges);
    for (size_t rank = 0; rank < merges.size(); ++rank) {
      const MergeList::Merge merge = merges[rank];
      merges_.add(ids[rank].left, ids[rank].right, {static_cast<uint32_t>(rank), ids[rank].joined});
      if (merge.right.starts_with(kSpaceMark) && !merge.left.ends_with(kSpaceMark)) word_start_ = kNoToken;
    }
  }

  void encode(const TextPiece& piece, Stages, Encoding& out) const override {
    if (options_.ignore_merges) {
      const TokenId whole = id_of_word(piece.text);
      if (whole != kNoToken) return add_token(out, whole, piece, {0, piece.text.size()});
    }
    thread_local std::vector<Symbol> scratch;
    std::vector<Symbol>& word = scratch;
    word.clear();
    bool after_unknown = false;
    for (size_t at = 0; at < piece.text.size();) {
      const auto byte = static_cast<uint8_t>(piece.text[at]);
      const size_t size = options_.byte_level || byte < 0x80 ? 1 : character_at(piece.text, at).size;
      const TextSpan span{at, at + size};
      const TokenId id = size == 1 ? byte_ids_[byte] : id_of(piece.text.substr(at, size));
      at += size;
      if (id == kNoToken) {
        after_unknown = add_missing(word, piece.text, span, after_unknown);
        continue;
      }
      if (id == word_start_ && !word.empty() && word.back().id != word_start_) finish(word, piece, out);
      word.push_back({id, {}, span});
      after_unknown = false;
    }
    finish(word, piece, out);
  }

 private:
  TokenId id_of(std::string_view token) const { return vocabulary_->find(token).value_or(kNoToken); }

  TokenId required_id(std::string_view token) const {
    const TokenId id = id_of(token);
    if (id == kNoToken) fail_input("the model uses the token '{}', which is not in its vocabulary", token);
    return id;
  }

  struct MergeIds {
    TokenId left, right, joined;
  };

  // These lookups are most of the time that loading takes, so a long list is shared with a second thread.
  std::vector<MergeIds> ids_of(const MergeList& merges) const {
    std::vector<MergeIds> ids(merges.size());
    const auto look_up = [&](size_t begin, size_t end) {
      for (size_t rank = begin; rank < end; ++rank) {
        const MergeList::Merge merge = merges[rank];
        ids[rank] = {required_id(merge.left), required_id(merge.right), required_id(merge.joined)};
      }
    };
    const auto launch =
        ids.size() > 10'000 ? std::launch::async | std::launch::deferred : std::launch::deferred;
    std::future<void> second_half = std::async(launch, look_up, ids.size() / 2, ids.size());
    look_up(0, ids.size() / 2);
    second_half.get();
    return ids;
  }

  TokenId id_of_word(std::string_view word) const {
    if (!options_.byte_level) return id_of(word);
    std::string spelling;
    for (const char byte : word) spelling += byte_level_spelling(byte);
    return id_of(spelling);
  }

  // A character with no token becomes byte tokens, the unknown token or nothing. Returns true for the unknown
  // token.
  bool add_missing(std::vector<Symbol>& word, std::string_view text, TextSpan span,
                   bool after_unknown) const {
    const std::string_view bytes = options_.byte_level ? byte_level_spelling(text[span.begin])
                                                       : text.substr(span.begin, span.end - span.begin);
    if (std::all_of(bytes.begin(), bytes.end(),
                    [&](uint8_t byte) { return fallback_ids_[byte] != kNoToken; })) {
      for (const uint8_t byte : bytes) word.push_back({fallback_ids_[byte], {}, span});
      return false;
    }
    if (unknown_ == kNoToken) return false;
    if (after_unknown && options_.fuse_unknown) {
      word.back().span.end = span.end;
    } else {
      word.push_back({unknown_, {}, span});
    }
    return true;
  }

  // Merges the word, moves its tokens to `out` and leaves it empty.
  void finish(std::vector<Symbol>& word, const TextPiece& piece, Encoding& out) const {
    for (size_t i = 0; i + 1 < word.size(); ++i) word[i].with_next = merges_.find(word[i].id, word[i + 1].id);
    const bool is_short = word.size() <= kShortWord;
    is_short ? merge_short(word) : merge_long(word);
    for (const Symbol& symbol : word) {
      if (symbol.id != kNoToken) add_token(out, symbol.id, piece, symbol.span);
    }
    word.clear();
    if (!is_short) word.shrink_to_fit();
  }

  // Merges `right` into `left`. `before` and `after` are their neighbours, or null.
  void join(Symbol* before, Symbol& left, Symbol& right, const Symbol* after) const {
    left.id = left.with_next.id;
    left.span.end = right.span.end;
    left.with_next = after != nullptr ? merges_.find(left.id, after->id) : Merged();
    if (before != nullptr) before->with_next = merges_.find(before->id, left.id);
    right = {kNoToken, {}, {}};
  }

  void merge_short(std::vector<Symbol>& word) const {
    while (word.size() > 1) {
      size_t best = 0;
      for (size_t i = 1; i + 1 < word.size(); ++i) {
        if (word[i].with_next.rank < word[best].with_next.rank) best = i;
      }
      if (word[best].with_next.rank == kNever) return;
      join(best > 0 ? &word[best - 1] : nullptr, word[best], word[best + 1],
           best + 2 < word.size() ? &word[best + 2] : nullptr);
      word.erase(word.begin() + static_cast<ptrdiff_t>(best) + 1);
    }
  }

  void merge_long(std::vector<Symbol>& word) const {
    if (word.size() >= kNever) fail_input("a text has a word of over 4 GiB. Split it into documents.");
    const auto count = static_cast<uint32_t>(word.size());
    struct Link {
      uint32_t previous;  // past the end if there is none
      uint32_t next;
    };
    std::vector<Link> links(count);
    // Rank in the high half and position in the low one: the best rank comes first, then the leftmost.
    std::priority_queue<uint64_t, std::vector<uint64_t>, std::greater<>> queue;
    const auto symbol = [&](uint32_t i) { return i < count ? &word[i] : nullptr; };
    const auto offer = [&](uint32_t i) {
      if (i < count && word[i].with_next.rank != kNever)
        queue.push(uint64_t{word[i].with_next.rank} << 32 | i);
    };
    for (uint32_t i = 0; i < count; ++i) {
      links[i] = {i - 1, i + 1};
      offer(i);
    }
    while (!queue.empty()) {
      const uint64_t entry = queue.top();
      queue.pop();
      const auto left = static_cast<uint32_t>(entry);
      if (word[left].with_next.rank != entry >> 32) continue;  // one of the pair has changed since
      const auto [before, right] = links[left];
      const uint32_t after = links[right].next;
      join(symbol(before), word[left], word[right], symbol(after));
      links[left].next = after;
      if (after < count) links[after].previous = left;
      offer(before);
      offer(left);
    }
  }

  std::shared_ptr<const Vocabulary> vocabulary_;
  BpeOptions options_;
  MergeTable merges_;
  std::array<TokenId, 256> byte_ids_{};
  std::array<TokenId, 256> fallback_ids_{};
  TokenId unknown_ = kNoToken;
  // The space mark, if no merge joins it to a preceding word. Text that no stage has split (Llama 2's) can
  // then be merged word by word all the same.
  TokenId word_start_ = kNoToken;
};

}  // namespace

void MergeList::add_line(std::string_view line) {
  const size_t space = line.find(' ');
  if (space == line.npos) fail_input("merge {} is '{}', not a pair of tokens", size() + 1, line);
  add_half(line.substr(0, space));
  add_half(line.substr(space + 1));
}

MergeList::Merge MergeList::operator[](size_t rank) const {
  const auto between = [&](size_t first, size_t last) {
    return std::string_view(text_).substr(bounds_[first], bounds_[last] - bounds_[first]);
  };
  return {between(2 * rank, 2 * rank + 1), between(2 * rank + 1, 2 * rank + 2),
          between(2 * rank, 2 * rank + 2)};
}

std::shared_ptr<const Stage> bpe_model(std::shared_ptr<const Vocabulary> vocabulary, const MergeList& merges,
                                       const BpeOptions& options) {
  return std::make_shared<Bpe>(std::move(vocabulary), merges, options);
}

}  // namespace lathe
