#pragma once

#include <vector>

#include "graph/graph.h"
#include "graph/tensor_part.h"

namespace lathe {

// A linear layer of a block, other than a router. Only those are split.
bool is_block_linear(const Graph& graph, const Node& node);

// What the node that writes a value means for splitting it. The graph's nodes must stay where they are.
class Producers {
 public:
  explicit Producers(const Graph& graph);

  // Null for an input or a parameter.
  const Node* of(Value value) const { return nodes_[value.id]; }
  // Whether some columns of a value can be made without the others.
  bool is_separable(Value value) const;
  // This rank's columns of the input of a linear layer, or none if that layer is not row-parallel.
  Stripes own_input(Value x, const Parameter& weight) const;

 private:
  const Graph& graph_;
  std::vector<const Node*> nodes_;  // by value
};

}  // namespace lathe
