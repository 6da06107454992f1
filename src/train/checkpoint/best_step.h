#pragma once

#include <optional>
#include <string>

#include "train/run.h"

// OUT/best: the weights of the step that validated best, as a result, with best.json.
namespace lathe {

Path best_folder(const Path& out);
bool has_best_step(const Path& out);
// Its number, or -1.
int64_t best_step_in(const Path& out);
// With a line that says so.
void remove_best_step(const Path& out);
// From one run's folder to another's.
void copy_best_step(const Path& from, const Path& to);
void move_best_step(const Path& from, const Path& to);

// Batches differ, and a metric may rise while the loss does, so only a large rise counts. So does a NaN.
bool has_blown_up(double first_loss, double loss);

// A run's first and best validations. They are stored with the best weights and not in checkpoints, since a
// killed run may have found its best step after its last checkpoint.
class BestStep {
 public:
  // Takes up what `out` holds, if that was measured in the same way. Every rank calls it.
  BestStep(const Path& out, const TrainingData& data, bool adapter, Ranks& ranks);

  // Takes the first validation of the run in `source`, and its best step unless that came after `step`. Every
  // rank calls it.
  void inherit(const Path& source, int64_t step, Ranks& ranks);

  const std::optional<Validation>& first() const { return first_; }
  const std::optional<Validation>& best() const { return best_; }
  bool is_better(const Validation& a, const Validation& b) const;

  // Writes the weights of `found`, which is the new best, on the first rank.
  void write(const Validation& found, const std::function<void(const Path& folder)>& write_weights) const;
  void record(const Validation& found, bool is_written);

 private:
  struct Record {
    Validation first, best;
  };

  // Nothing if the run has none that was measured in the same way.
  std::optional<Record> read_record(const Path& run, Ranks& ranks) const;

  Path out_;
  bool adapter_;
  const std::optional<ValidationMetric>& metric_;
  std::string measure_;  // differs if the validation data or the metric does
  std::optional<Validation> first_, best_;
  std::optional<Validation>
      inherited_first_;  // becomes first_ when this run has a best step to store it with
};

}  // namespace lathe
