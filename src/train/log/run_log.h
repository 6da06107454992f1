#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "core/json_fwd.h"
#include "core/os/files.h"

namespace lathe {

// How much of an earlier log a resumed run keeps. The default starts afresh.
struct LogPosition {
  int64_t step = 0;        // rows of later steps are dropped
  bool validated = false;  // whether this step's val_loss and test_loss rows stay
};

// What a run records as it goes: OUT/metrics.jsonl, TensorBoard events and OUT/loss.svg. The last two are
// rebuilt from the first when a run resumes. Only one rank makes one. What cannot be written gives a warning.
class RunLog {
 public:
  // Creates both folders. An empty `tensorboard_folder` means OUT.
  RunLog(const Path& out, const Path& tensorboard_folder, LogPosition keep);
  ~RunLog();

  // `row` is an object with a "step". What is not finite is written as null.
  void write(const Json& row);
  void draw_curve(std::optional<int64_t> best_step = {});

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace lathe
