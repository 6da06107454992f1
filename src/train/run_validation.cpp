#include <cmath>

#include "core/error.h"
#include "core/json.h"
#include "train/training_run.h"

namespace lathe {

bool TrainingRun::validate() {
  if (p_.data.validation.empty() || (latest_ && latest_->step == state_.step)) return true;
  const StopSignal stop = [&] { return stop_between_micro_batches(); };
  const std::optional<double> loss = trainer_.evaluate(p_.data.validation, stop);
  if (!loss) return false;
  Validation found{state_.step, *loss};
  Json row{{"step", found.step}, {"val_loss", found.loss}};
  std::string line = fmt::format("step {}: validation loss {:.4f}", found.step, found.loss);
  if (const std::optional<ValidationMetric>& metric = p_.data.metric) {
    found.metric = std::isfinite(*loss) ? metric->score(p_.session, compiled_with_, stop) : NAN;
    if (!found.metric) return false;
    row["val_" + metric->name] = *found.metric;
    line += fmt::format(", {} {:.4f}", metric->name, *found.metric);
  }
  if (log_) log_->write(row);
  note(line);
  latest_ = found;
  state_.validated = true;
  if (best_.best() && !best_.is_better(found, *best_.best())) return true;
  const std::string fault = saver_.save_best(best_, found);
  if (!fault.empty()) warn(fault + " The run goes on.");
  best_.record(found, /*is_written=*/fault.empty());
  return true;
}

bool TrainingRun::test() {
  if (p_.data.test.empty()) return true;
  result_.test_loss = trainer_.evaluate(p_.data.test, [&] { return stop_between_micro_batches(); });
  if (!result_.test_loss) return false;
  if (log_) log_->write({{"step", state_.step}, {"test_loss", *result_.test_loss}});
  note(fmt::format("step {}: test loss {:.4f}", state_.step, *result_.test_loss));
  return true;
}

void TrainingRun::judge() {
  const std::optional<ValidationMetric>& metric = p_.data.metric;
  std::string change;
  if (latest_ && latest_->step == state_.step) {
    result_.validation_loss = latest_->loss;
    result_.validation_metric = latest_->metric;
    if (metric) result_.metric_name = metric->name;
    const Validation first = best_.first().value_or(*latest_);
    if (has_blown_up(first.loss, latest_->loss) || best_.is_better(first, *latest_)) {
      change = fmt::format("validation loss went from {:.4f} to {:.4f}", first.loss, latest_->loss);
      if (metric && first.metric && latest_->metric)
        change +=
            fmt::format(", and {} from {:.4f} to {:.4f}", metric->name, *first.metric, *latest_->metric);
    }
  } else if (state_.first_loss && state_.recent_loss) {
    const double first = *state_.first_loss;
    if (has_blown_up(first, *state_.recent_loss))
      change = fmt::format("training loss went from {:.4f} to about {:.4f}", first, *state_.recent_loss);
  }
  result_.got_worse = !change.empty();
  if (result_.got_worse)
    warn(fmt::format("the run ended worse than it began: {}. Try a lower --lr, or fewer steps.", change));
}

}  // namespace lathe
