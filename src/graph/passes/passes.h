#pragma once

#include "graph/program.h"

// The steps of compile(), in order, one file each.
namespace lathe {

// Gives the model its ending for `purpose`, and removes dropout outside training.
void specialise(Graph& graph, Purpose purpose, float temperature = 1);
void remove_dropout(Graph& graph);

// Lets attention read a prompt that several sequences continue, if the model can share prompts.
void share_prompts(Program& program);

// For decoding: gives each op that looks back a layer of the cache, of the kind that it needs.
void add_caches(Program& program);

// Cached keys cannot change when a sequence outgrows LongRoPE's short length. So decoding has one set of
// frequencies: that of the longest sequence that it may reach.
void fix_rope_frequencies(Graph& graph, int64_t longest);

// On tensor ranks, for decoding: every rank gets all the logits.
void gather_logits(Graph& graph);

// On tensor ranks, otherwise: sequence parallelism. Each all-reduce becomes a reduce-scatter, so that a rank
// runs the norms and residuals of its own rows only. The rows are gathered for the next op that needs them
// all.
void split_sequences(Graph& graph);

// Folds each residual add into the norm that follows it, unless that would send both terms to another stage.
void fuse(Graph& graph);

// For routers that ask for it, sums their experts' load over the layers, and ends in the balance loss.
void add_balance_loss(Graph& graph);

// Appends backward nodes, along the paths that lead to a trained parameter only.
void differentiate(Graph& graph);

// Makes the losses complete before any instruction reads their weights.
void defer_weights(Graph& graph);

// For the compute dtype bf16: stores in bf16 the results of norms and activations that only linear ops read,
// even on a backend whose other activations are f32.
void narrow_matmul_inputs(Graph& graph);

// Activation checkpointing: backward computes values again, so that forward need not keep them.
void recompute(Graph& graph, Recompute level);

// Sets the compute dtype of matmuls, the type of every temporary, and the form in which each parameter is
// read.
void choose_precision(Graph& graph, const CompileOptions& options, const Backend& backend);

// On tensor ranks, makes each fused loss one that exchanges its softmax's sums.
void split_losses(Program& program, const Backend& backend);

// On many ranks, starts to sum each gradient after its last writer. What the ranks split becomes a temporary
// around the instructions that need it whole.
void shard(Graph& graph, const Sharding& sharding, const Backend& backend);

// Places temporaries and workspaces in one arena, reusing what is no longer needed.
void plan_arena(Program& program, const Backend& backend);

}  // namespace lathe
