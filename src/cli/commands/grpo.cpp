#include "train/jobs/grpo.h"

#include "cli/command.h"
#include "cli/training_run.h"

namespace lathe::cli {

int grpo(Invocation& call) {
  GrpoOptions o;
  add_grpo_fields(call.flags, o);
  if (!call.parse()) return kDone;
  o.tuning.run.should_stop = should_stop;
  return report_run(call, o.tuning.run, lathe::grpo(call.device(), o));
}

}  // namespace lathe::cli
