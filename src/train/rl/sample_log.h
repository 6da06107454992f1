#pragma once

#include "core/json_fwd.h"
#include "core/os/append_file.h"
#include "train/rl/rollouts.h"

namespace lathe {

// Refuses an OUT/samples.jsonl that is one of `inputs`, or that no run wrote.
void check_sample_log(const Path& out, const std::vector<Path>& inputs);

// OUT/samples.jsonl, with a line for each sample that a step was given. Only one rank makes one.
class SampleLog {
 public:
  // Drops what an earlier process wrote after `last_step`, which is 0 for a new run.
  SampleLog(const Path& out, int64_t last_step);

  // `index` is the prompt's among those of the step. `more` is an object, such as the sample's rewards.
  void add(int64_t step, int64_t index, const RolloutGroup& group, int64_t sample, const Json& more);
  void flush() { file_.flush(); }

 private:
  AppendFile file_;
};

}  // namespace lathe
