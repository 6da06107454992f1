#pragma once

#include <functional>
#include <span>

#include "runtime/device_context.h"
#include "runtime/executor.h"

namespace lathe {

// Gives the Weigh of a micro-batch.
using WeighFor = std::function<Weigh(const Batch&)>;

// Runs micro-batches through this rank's stage. Without pipeline parallelism, that is the whole model.
class Pipeline {
 public:
  explicit Pipeline(DeviceContext& device);

  int stages() const { return ranks_.size(); }

  // All stages give the same batches, and none is in flight afterwards. Only the last stage has losses. The
  // others call their Weighs at the end, with its log-probabilities, so that all stages see the same calls.
  void run(Executor& stage, std::span<const Batch> batches, bool ends_step, const WeighFor& weigh_for = {});

 private:
  void exchange(Transfer out, Transfer in);
  void share_log_probs(std::vector<float>& log_probs, std::span<const Batch> batches,
                       const WeighFor& weigh_for);

  Ranks& ranks_;
  Trace* trace_;
  Communicator* communicator_;  // null with one stage
};

}  // namespace lathe
