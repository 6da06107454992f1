#pragma once

#include <cstdint>
#include <vector>

#include "train/options.h"

namespace lathe {

struct SampleIndex {
  int64_t example;
  int64_t epoch;
  int64_t sample;  // how many examples the run took before this one
};

// Which examples each step takes, and at what learning rate: pure functions of the step, counted from 1.
class Schedule {
 public:
  Schedule(const TrainOptions& options, int64_t examples);

  int64_t steps() const { return steps_; }
  double epochs() const { return static_cast<double>(samples_) / static_cast<double>(examples_); }

  // How many samples the steps before this one take.
  int64_t first_sample(int64_t step) const;
  // Each epoch has its own shuffle, and steps run on across epochs. The last step may be short.
  std::vector<SampleIndex> examples_of(int64_t step) const;
  // Rises to the peak at the last warm-up step, then decays towards the minimum at the horizon. `skipped`
  // counts the earlier steps that made no update, which matters under Megatron's rules only.
  double learning_rate(int64_t step, int64_t skipped = 0) const;

 private:
  // Steps of one batch size. The last stage has no end.
  struct Stage {
    int64_t steps_before, samples_before, batch;
  };

  void lay_out_stages();
  void find_length();
  // As if the run never ended.
  int64_t samples_after(int64_t steps) const;
  // Rates are worked out in whole batches, which are steps unless the batch ramps up.
  double batches_in(int64_t samples) const;
  double batches_of(std::optional<int64_t> steps, std::optional<int64_t> samples, double otherwise) const;

  TrainOptions options_;
  std::vector<Stage> stages_;
  int64_t examples_, samples_ = 0, steps_ = 0;
  double warmup_ = 0, horizon_ = 0, final_decay_ = 0;  // in batches
};

}  // namespace lathe
