#pragma once

#include "graph/graph.h"

// The two halves of split_tensors(). They work for the rank that the graph names, and throw InputError with a
// clause that says what cannot be split.
namespace lathe {

// Splits attention and the other mixers by heads, MLPs by columns, and mixtures by experts. Each ends in an
// all-reduce. What lies between them runs alike on every rank.
void split_layers(Graph& graph);

// Splits the token embeddings and the head by rows. The graph's output is then this rank's logits.
void split_vocabulary(Graph& graph);

}  // namespace lathe
