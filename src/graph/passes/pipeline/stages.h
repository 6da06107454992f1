#pragma once

#include <string>
#include <vector>

#include "graph/graph.h"
#include "ops/boundary.h"

// Pipeline parallelism. The stages are chosen on the model's graph, and compile() then cuts one of them out.
namespace lathe {

// The first block of each stage, and then the number of blocks. The first stage has the embeddings too, and
// the last has the head, and perhaps no block.
using StageBounds = std::vector<int32_t>;

// Why the model cannot be cut into so many stages, as a clause, or nothing if it can.
std::string why_not_pipelined(const Graph& model, int64_t stages);

// Makes the slowest stage as fast as it can be, going by the FLOPs of sequences of `length` tokens. Throws
// InputError if the model cannot be cut.
StageBounds balance_stages(const Graph& model, int64_t stages, int64_t length);

// The graph that `stage` compiles: each node has its stage, and each parameter its placement.
Graph assign_stages(Graph model, const StageBounds& bounds, int32_t stage);

// Keeps the nodes of graph.pipeline.stage, and sends and receives the values that cross to other stages. As
// it runs after differentiation, gradients cross like any other value.
void cut_stage(Graph& graph);

// The index of the first node that waits for gradients from the next stage. That is the end, for a program
// that runs without a pause.
size_t backward_start(const Graph& stage);

// The size of a value in a message between stages, with the padding that aligns the next.
int64_t bytes_in_message(const ValueInfo& value, const RowCounts& counts);
// Of what a stage sends or receives in the forward or backward pass of a micro-batch.
int64_t message_bytes(const Graph& stage, BoundaryOp message, const RowCounts& counts);

}  // namespace lathe
