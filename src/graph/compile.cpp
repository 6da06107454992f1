#include "graph/passes/passes.h"
#include "graph/passes/pipeline/stages.h"

namespace lathe {

Program compile(Graph model, const CompileOptions& options, const Backend& backend) {
  Program program{std::move(model), options};
  specialise(program.graph, options.purpose, options.temperature);
  if (options.purpose == Purpose::decode) {
    add_caches(program);
    fix_rope_frequencies(program.graph, options.limits.sequence_length);
  }
  if (options.shares_prompts) share_prompts(program);
  const TensorRank tensor = program.graph.tensor;
  program.options.capacity.own_tokens = ceil_div(options.capacity.tokens, tensor.size);
  if (tensor.size > 1)
    options.purpose == Purpose::decode ? gather_logits(program.graph) : split_sequences(program.graph);
  fuse(program.graph);
  if (options.purpose == Purpose::train) {
    add_balance_loss(program.graph);
    differentiate(program.graph);
    if (options.weighs_tokens) defer_weights(program.graph);
  }
  // Before recomputation, so that a value and its copy are rounded alike. Decoding keeps nothing for long.
  if (options.compute_dtype == DType::bf16 && options.purpose != Purpose::decode)
    narrow_matmul_inputs(program.graph);
  if (options.purpose == Purpose::train) recompute(program.graph, options.recompute);
  cut_stage(program.graph);
  choose_precision(program.graph, options, backend);
  if (tensor.size > 1) split_losses(program, backend);
  shard(program.graph, options.sharding, backend);
  plan_arena(program, backend);
  return program;
}

}  // namespace lathe
