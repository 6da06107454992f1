#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "runtime/cache/kv_cache.h"

namespace lathe {

// How often recent guesses were right.
class AcceptanceRate {
 public:
  void add(bool is_right) {
    fade();
    right_ += is_right;
    ++count_;
  }
  void fade() {
    right_ *= kKept;
    count_ *= kKept;
  }
  // Before any guess it is `prior`, which counts as `weight` guesses.
  double estimate(double prior, double weight) const { return (right_ + prior * weight) / (count_ + weight); }

 private:
  static constexpr double kKept = 0.98;
  double right_ = 0, count_ = 0;
};

// The `length` tokens before index `end` repeat those that lie `distance` earlier.
struct CopiedText {
  int64_t length = 0, end = 0, distance = 0;
};

// What a drafter keeps for one sample.
struct DraftState {
  struct Guess {
    TokenId token;
    size_t confidence;  // an index into by_confidence
  };

  // Compares the last guesses with the tokens that came. That works for guesses that were not verified too.
  void learn(std::span<const TokenId> tokens) {
    for (size_t i = 0; i < guesses.size() && position + i < tokens.size(); ++i) {
      const bool is_right = guesses[i].token == tokens[position + i];
      by_confidence[guesses[i].confidence].add(is_right);
      overall.add(is_right);
      if (!is_right) break;
    }
    guesses.clear();
    position = tokens.size();
  }

  std::vector<Guess> guesses;  // for the tokens from `position` on
  size_t position = 0;
  std::array<AcceptanceRate, 8> by_confidence;
  AcceptanceRate overall;
  CopiedText match, passage;               // n-grams: the last match, and the last one that grew long
  std::optional<KvCache::Sequence> cache;  // a draft model's
};

}  // namespace lathe
