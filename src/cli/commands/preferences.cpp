#include "train/jobs/preferences.h"

#include "cli/command.h"
#include "cli/training_run.h"

namespace lathe::cli {

int dpo(Invocation& call) {
  DpoOptions o;
  add_dpo_fields(call.flags, o);
  if (!call.parse()) return kDone;
  o.tuning.run.should_stop = should_stop;
  return report_run(call, o.tuning.run, lathe::dpo(call.device(), o));
}

int kto(Invocation& call) {
  KtoOptions o;
  add_kto_fields(call.flags, o);
  if (!call.parse()) return kDone;
  o.tuning.run.should_stop = should_stop;
  return report_run(call, o.tuning.run, lathe::kto(call.device(), o));
}

}  // namespace lathe::cli
