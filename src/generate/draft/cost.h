#pragma once

#include <cstdint>
#include <map>

namespace lathe {

// What drafting costs at one batch size.
struct DraftCost {
  double row = 0;           // of verifying one draft token, where decoding a token without a draft costs 1
  double step_seconds = 0;  // of a step without drafts; 0 until one has been timed
};

// Learns DraftCost from the times of decoding steps. Times decide only how much is drafted, never the output.
class DraftCostModel {
 public:
  // `balance_rows` take about as long to compute as the weights take to read.
  explicit DraftCostModel(double balance_rows) : balance_rows_(balance_rows) {}

  DraftCost at(int64_t sequences) const;
  void observe(int64_t sequences, int64_t draft_tokens, double seconds);
  void reset() { by_sequences_.clear(); }

 private:
  struct Times {
    double step_seconds = 0;
    double draft_cost = 0, draft_tokens = 0;  // sums over recent steps
  };

  double balance_rows_;
  std::map<int64_t, Times> by_sequences_;
};

}  // namespace lathe
