#include <algorithm>
#include <array>
#include <cstdlib>

#include "generate/draft/drafter.h"

namespace lathe {
namespace {

constexpr int64_t kLongestMatch = 32;
// A match of at least `length` tokens predicts the next one about this often. Each sample soon corrects that.
struct MatchClass {
  int64_t length;
  double prior;
};
constexpr std::array<MatchClass, 7> kMatchClasses{
    {{1, 0.15}, {2, 0.35}, {3, 0.5}, {4, 0.65}, {6, 0.78}, {9, 0.87}, {16, 0.94}}};
constexpr double kMatchPriorWeight = 4;
// A match this long is taken for a passage that is being copied, and an edit shifts a copy by about so much.
constexpr int64_t kPassageLength = 6, kEditLength = 16;

size_t class_of_match(int64_t length) {
  size_t index = 0;
  while (index + 1 < kMatchClasses.size() && kMatchClasses[index + 1].length <= length) ++index;
  return index;
}

struct NgramMatch {
  int64_t length = 0;
  int64_t distance = 0;  // from its end to the end of the tokens
};

// Of equally long matches it takes one that goes on with the last copied passage, or else the latest.
NgramMatch longest_match(std::span<const TokenId> tokens, int64_t copy_distance) {
  const int64_t last = std::ssize(tokens) - 1;
  const auto shift = [&](int64_t distance) {
    return copy_distance > 0 ? std::min(std::abs(distance - copy_distance), kEditLength) : 0;
  };
  NgramMatch best;
  for (int64_t end = last - 1; end >= 0; --end) {
    if (tokens[end] != tokens[last]) continue;
    NgramMatch match{1, last - end};
    while (match.length < kLongestMatch && match.length <= end &&
           tokens[end - match.length] == tokens[last - match.length])
      ++match.length;
    if (match.length > best.length ||
        (match.length == best.length && shift(match.distance) < shift(best.distance)))
      best = match;
  }
  return best;
}

class NgramDrafter final : public Drafter {
 public:
  void propose(std::span<Draft> drafts, const std::optional<DraftCost>& cost) override {
    if (cost && cost->row >= 1) return;
    for (Draft& draft : drafts) {
      if (draft.most_tokens > 0) propose_one(draft, cost ? cost->row : 0);
    }
  }

 private:
  static void propose_one(Draft& draft, double row_cost) {
    const std::vector<TokenId>& tokens = draft.job->tokens;
    DraftState& state = draft.job->draft;
    state.learn(tokens);
    const NgramMatch match = longest_match(tokens, state.copy_distance);
    if (match.length == 0) return;
    if (match.length >= kPassageLength) state.copy_distance = match.distance;

    // A token is drafted while it raises the expected tokens for each unit of cost.
    double chance = 1, gain = 1, spent = 1;
    for (int64_t i = 0; i < draft.most_tokens; ++i) {
      // A copy that overtakes its source repeats itself.
      const TokenId token = tokens[std::ssize(tokens) - match.distance + i % match.distance];
      const size_t confidence = class_of_match(match.length + i);
      state.guesses.push_back({token, confidence});
      chance *= state.by_confidence[confidence].estimate(kMatchClasses[confidence].prior, kMatchPriorWeight);
      if (chance * spent < row_cost * gain) break;
      draft.tokens.push_back(token);
      gain += chance;
      spent += row_cost;
    }
  }
};

}  // namespace

std::unique_ptr<Drafter> make_ngram_drafter() { return std::make_unique<NgramDrafter>(); }

}  // namespace lathe
