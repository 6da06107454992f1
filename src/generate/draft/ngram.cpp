#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>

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
    {{1, 0.12}, {2, 0.3}, {3, 0.55}, {4, 0.75}, {6, 0.88}, {9, 0.94}, {16, 0.97}}};
constexpr double kMatchPriorWeight = 8;
// A copy of this many tokens is a passage. After a short edit it is likely to resume, however short the
// match.
constexpr int64_t kPassageLength = 10, kEditLength = 8;
// A match that resumes a passage counts as this much longer. One of a single token has a class of its own.
constexpr int64_t kResumedLength = 16;
constexpr size_t kResumedClass = kMatchClasses.size();
constexpr double kResumedPrior = 0.75;

size_t class_of_match(int64_t length, bool resumes) {
  if (resumes && length == 1) return kResumedClass;
  if (resumes) length += kResumedLength;
  size_t index = 0;
  while (index + 1 < kMatchClasses.size() && kMatchClasses[index + 1].length <= length) ++index;
  return index;
}

bool resumes_passage(const CopiedText& match, const CopiedText& passage) {
  const int64_t inserted = match.end - passage.end, skipped = inserted - (match.distance - passage.distance);
  return passage.length > 0 && inserted <= kEditLength && skipped > 0 && skipped <= kEditLength;
}

// The longest earlier match of the last tokens. Of equals it takes the smallest edit, or else the latest.
CopiedText best_match(std::span<const TokenId> tokens, const CopiedText& passage) {
  const int64_t last = std::ssize(tokens) - 1;
  CopiedText best;
  std::pair<int64_t, int64_t> best_rank;
  for (int64_t end = last - 1; end >= 0; --end) {
    if (tokens[end] != tokens[last]) continue;
    CopiedText match{1, last + 1, last - end};
    while (match.length < kLongestMatch && match.length <= end &&
           tokens[end - match.length] == tokens[last - match.length])
      ++match.length;
    std::pair<int64_t, int64_t> rank{match.length, 0};
    if (resumes_passage(match, passage))
      rank = {match.length + kResumedLength, -std::abs(match.distance - passage.distance)};
    if (rank <= best_rank) continue;
    best = match;
    best_rank = rank;
  }
  return best;
}

// Follows the last match over the tokens that have come since.
void follow_match(std::span<const TokenId> tokens, DraftState& state) {
  CopiedText& match = state.match;
  if (match.length == 0) return;
  for (; match.end < std::ssize(tokens) && tokens[match.end] == tokens[match.end - match.distance];
       ++match.end)
    ++match.length;
  if (match.length >= kPassageLength) state.passage = match;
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
    follow_match(tokens, state);
    const CopiedText match = state.match = best_match(tokens, state.passage);
    if (match.length == 0) return;
    const bool resumes = resumes_passage(match, state.passage);

    // A token is drafted while it raises the expected tokens for each unit of cost.
    double chance = 1, gain = 1, spent = 1;
    for (int64_t i = 0; i < draft.most_tokens; ++i) {
      // A copy that overtakes its source repeats itself.
      const TokenId token = tokens[std::ssize(tokens) - match.distance + i % match.distance];
      const size_t confidence = class_of_match(match.length + i, resumes);
      const double prior = confidence == kResumedClass ? kResumedPrior : kMatchClasses[confidence].prior;
      state.guesses.push_back({token, confidence});
      chance *= state.by_confidence[confidence].estimate(prior, kMatchPriorWeight);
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
