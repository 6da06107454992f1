#pragma once

#include <optional>
#include <string>
#include <vector>

#include "text/tokenizer/stages/stage.h"
#include "text/tokenizer/vocabulary.h"

namespace lathe {

// Pairs of tokens, best rank first.
class MergeList {
 public:
  struct Merge {
    std::string_view left;
    std::string_view right;
    std::string_view joined;
  };

  // Takes the left token, then the right one, of each merge in turn.
  void add_half(std::string_view token) {
    text_ += token;
    bounds_.push_back(text_.size());
  }
  // Takes "LEFT RIGHT".
  void add_line(std::string_view line);

  bool ends_with_half() const { return bounds_.size() % 2 == 0; }
  size_t size() const { return (bounds_.size() - 1) / 2; }
  Merge operator[](size_t rank) const;

 private:
  std::string text_;
  std::vector<size_t> bounds_ = {0};
};

struct BpeOptions {
  bool byte_level = false;  // words start as bytes, not characters
  bool byte_fallback = false;
  bool fuse_unknown = false;
  bool ignore_merges = false;  // a word that is in the vocabulary is one token
  std::optional<std::string> unknown_token;
};

// The last stage of a chain: byte-pair encoding of one word, in O(n log n).
std::shared_ptr<const Stage> bpe_model(std::shared_ptr<const Vocabulary> vocabulary, const MergeList& merges,
                                       const BpeOptions& options);

}  // namespace lathe
