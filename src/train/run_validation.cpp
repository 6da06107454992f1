#include <cmath>

#include "core/error.h"
#include "core/json.h"
#include "train/training_run.h"

namespace lathe {

bool TrainingRun::validate() {
  if (!p_.data.validates() || (latest_ && latest_->step == state_.step)) return true;
  store_.refresh();  // on all ranks together, though some may have nothing to run
  const std::optional<Outcome> outcome = objective_.validate(state_.step);
  if (!outcome) return false;
  Validation found{state_.step, outcome->loss};
  Json row{{"step", found.step}, {"val_loss", found.loss}};
  for (const auto& [name, value] : outcome->metrics) row["val_" + name] = value;
  std::string line = fmt::format("step {}: validation {}{}loss {:.4f}", found.step, outcome->headline,
                                 outcome->headline.empty() ? "" : "  ", found.loss);
  if (const std::optional<ValidationMetric>& metric = p_.data.metric; metric && !metric->score) {
    found.metric = outcome->metric(metric->name).value_or(NAN);
  } else if (metric) {
    found.metric = std::isfinite(found.loss) ? metric->score(p_.session, compiled_with_, context_.stop) : NAN;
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
  const std::optional<Outcome> outcome = trainer_.evaluate(batch_of_examples(p_.data.test), context_.stop);
  if (!outcome) return false;
  result_.test_loss = outcome->loss;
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
