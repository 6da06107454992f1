#pragma once

#include <cstdint>

// The losses of DPO and KTO, as TRL defines them, with their derivatives.
namespace lathe {

enum class DpoLoss : uint8_t { sigmoid, ipo, hinge, robust, sigmoid_norm };

struct DpoLossOptions {
  DpoLoss kind = DpoLoss::sigmoid;
  double beta = 0.1;
  double label_smoothing =
      0;  // of the robust loss: the share of pairs that are taken to be the wrong way round
};

enum class KtoLoss : uint8_t { kto, apo_zero_unpaired };

struct KtoLossOptions {
  KtoLoss kind = KtoLoss::kto;
  double beta = 0.1;
  double desirable_weight = 1, undesirable_weight = 1;
};

struct AnswerScore {
  double log_ratio = 0;  // the sum of log(policy / reference) over its tokens
  double tokens = 1;
};

// A slope is how fast the loss falls as an answer's log-ratio moves the way it should: up for a preferred
// answer, and down for the others.
struct PairLoss {
  double loss = 0, chosen_slope = 0, rejected_slope = 0;
};
struct AnswerLoss {
  double loss = 0, slope = 0;
};

PairLoss dpo_loss(const DpoLossOptions& options, AnswerScore chosen, AnswerScore rejected);
// `kl` is the reference point, which has no gradient.
AnswerLoss kto_loss(const KtoLossOptions& options, double log_ratio, double kl, bool is_desirable);

}  // namespace lathe
