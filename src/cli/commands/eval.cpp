#include "cli/command.h"
#include "eval/job.h"

namespace lathe::cli {

int eval(Invocation& call) {
  EvalOptions options;
  bool json = false;
  call.flags.add("--json", json, "Print the result as one JSON line");
  add_eval_fields(call.flags, options);
  call.flags.group("Options");
  if (!call.parse()) return kDone;
  const Report report = evaluate(call.device(), options);
  if (call.device().ranks->rank() == 0) print(json ? report.json() : report.table());
  return kDone;
}

}  // namespace lathe::cli
