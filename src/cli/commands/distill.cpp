#include "train/jobs/distill.h"

#include "cli/command.h"
#include "cli/training_run.h"

namespace lathe::cli {

int distill(Invocation& call) {
  DistillOptions o;
  add_distill_fields(call.flags, o);
  if (!call.parse()) return kDone;
  o.tuning.run.should_stop = should_stop;
  return report_run(call, o.tuning.run, lathe::distill(call.device(), o));
}

}  // namespace lathe::cli
