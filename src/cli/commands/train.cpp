#include "cli/command.h"
#include "cli/megatron/megatron.h"
#include "cli/training_run.h"
#include "core/error.h"
#include "train/jobs/fields.h"

namespace lathe::cli {

int finetune(Invocation& call) {
  FinetuneOptions o;
  add_finetune_fields(call.flags, o);
  if (!call.parse()) return kDone;
  o.run.should_stop = should_stop;
  return report_run(call, o.run, lathe::finetune(call.device(), o));
}

int pretrain(Invocation& call) {
  PretrainOptions o;
  Shape shape;
  add_pretrain_fields(call.flags, o, shape);
  MegatronLaunch megatron(call, o, shape);
  const auto translate = [&] {
    megatron.translate();
    if (o.sources.data.empty()) fail_input("--data is required. See 'lathe pretrain --help'.");
  };
  if (!call.parse(translate)) return kDone;
  megatron.finish();
  o.run.should_stop = should_stop;
  return report_run(call, o.run, lathe::pretrain(call.device(), o));
}

}  // namespace lathe::cli
