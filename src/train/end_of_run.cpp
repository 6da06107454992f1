#include <algorithm>

#include "core/error.h"
#include "core/fault.h"
#include "train/training_run.h"

namespace lathe {
namespace {

constexpr const char* kMendAndRepeat = "Mend that, and run the same command again.";

}  // namespace

void TrainingRun::end_stopped() {
  const std::string fault = saver_.save_checkpoint(state_, /*is_ending=*/true);
  // Its weights are a result too, unless they are untrained or would replace the base that resuming needs.
  if (state_.step > 0 && !p_.replaces_base) {
    const std::string lost = saver_.save_result(p_.options.out);
    lost.empty() ? void(result_.saved_to = p_.options.out) : warn(lost);
  }
  draw_curve();
  if (!fault.empty()) fail("{}\nEarlier checkpoints are whole. {}", fault, kMendAndRepeat);
}

// The result comes last, so that a killed run that has none of its own checkpoints can simply be repeated.
void TrainingRun::end_finished() {
  const RunOptions& options = p_.options;
  judge();
  draw_curve();
  // A run that keeps checkpoints ends with one, so that repeating the command does not train again.
  const bool wants_checkpoint =
      (saver_.saved_step || options.checkpoints.are_asked_for()) && state_.diverging == 0;
  const std::string fault = wants_checkpoint ? saver_.save_checkpoint(state_, /*is_ending=*/true) : "";

  const bool keeps_base = p_.replaces_base && (result_.got_worse || state_.diverging > 0);
  result_.saved_to = keeps_base ? options.out / "last" : options.out;
  if (keeps_base) {
    warn(fmt::format("{} keeps the weights that the run began with. The new ones go to {}",
                     options.out.string(), result_.saved_to.string()));
  }
  if (const std::string lost = saver_.save_result(result_.saved_to); !lost.empty()) {
    const bool is_kept = state_.diverging == 0 && saver_.save_checkpoint(state_, /*is_ending=*/false).empty();
    fail("{}\n{} {}", lost, is_kept ? "A checkpoint holds the last step." : "Earlier checkpoints are whole.",
         kMendAndRepeat);
  }
  if (state_.diverging > 0) {
    fail(
        "the last step was not finite. The weights from before it are saved, but may have diverged: check "
        "metrics.jsonl.");
  }
  if (!fault.empty() && options.checkpoints.are_asked_for())
    fail("{}\nThe result is saved. Earlier checkpoints are whole. {}", fault, kMendAndRepeat);
  if (!fault.empty()) warn(fault);
  // Without the mark, --overwrite only writes the result again.
  if (log_ && saver_.saved_step == state_.step) fault_of([&] { mark_end_of_run(options.out, state_.step); });
}

void TrainingRun::judge() {
  const std::optional<ValidationMetric>& metric = p_.data.metric;
  std::string change;
  if (latest_ && latest_->step == state_.step) {
    result_.validation_loss = latest_->loss;
    result_.validation_metric = latest_->metric;
    if (metric) result_.metric_name = metric->name;
    const Validation first = best_.first().value_or(*latest_);
    if (best_.is_better(first, *latest_)) {
      change = fmt::format("validation loss went from {:.4f} to {:.4f}", first.loss, latest_->loss);
      if (metric && first.metric && latest_->metric)
        change +=
            fmt::format(", and {} from {:.4f} to {:.4f}", metric->name, *first.metric, *latest_->metric);
    }
  } else if (state_.first_loss && state_.recent_loss) {
    // Batches differ, so only a rise well beyond their spread counts.
    const double first = *state_.first_loss;
    if (*state_.recent_loss > first + std::max(1.0, first / 2))
      change = fmt::format("training loss went from {:.4f} to about {:.4f}", first, *state_.recent_loss);
  }
  result_.got_worse = !change.empty();
  if (result_.got_worse)
    warn(fmt::format("the run ended worse than it began: {}. Try a lower --lr, or fewer steps.", change));
}

}  // namespace lathe
