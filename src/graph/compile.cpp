#include "graph/passes/passes.h"

namespace lathe {

Program compile(Graph model, const CompileOptions& options, const Backend& backend) {
  Program program{std::move(model), options};
  specialise(program.graph, options.purpose);
  if (options.purpose == Purpose::decode) {
    add_caches(program);
    fix_rope_frequencies(program.graph, options.limits.sequence_length);
  }
  fuse(program.graph);
  if (options.purpose == Purpose::train) {
    add_balance_loss(program.graph);
    differentiate(program.graph);
    recompute(program.graph, options.recompute);
  }
  choose_precision(program.graph, options, backend);
  shard(program.graph, options.sharding, backend);
  plan_arena(program, backend);
  return program;
}

}  // namespace lathe
