#include "adapters/merge.h"

#include "ops/nn/linear.h"

namespace lathe {
namespace {

std::vector<float> read_f32(const ParameterSource& source, Parameter parameter) {
  parameter.stored = DType::f32;
  std::vector<float> values(parameter.size());
  source(parameter, values.data());
  return values;
}

// weight[slice] += scale * B^T A
void add_lora_update(const Graph& graph, const Node& linear, const ParameterSource& source,
                     ThreadPool& threads, std::vector<float>& weight) {
  const Lora& lora = linear.op.as<LinearOp>().lora;
  const auto t = linear.get<LinearOp>();
  const std::vector<float> a = read_f32(source, graph.parameters[graph[t.lora_a].index]),
                           b = read_f32(source, graph.parameters[graph[t.lora_b].index]);
  const int64_t in = graph[t.weight].cols, b_width = graph[t.lora_b].cols;
  for (int64_t s = 0; s < std::ssize(lora.slices); ++s) {
    const LoraSlice& slice = lora.slices[s];
    threads.for_each(slice.width, [&](int64_t row, int) {
      float* to = &weight[(slice.column + row) * in];
      for (int64_t r = 0; r < lora.rank; ++r) {
        const float factor = slice.scale * b[r * b_width + slice.b_column + row];
        const float* from = &a[(s * lora.rank + r) * in];
        for (int64_t col = 0; col < in; ++col) to[col] += factor * from[col];
      }
    });
  }
}

}  // namespace

ParameterReader merged_weights(const Model& model, ThreadPool& threads) {
  return [&graph = model.graph(), source = make_source(model.tensors, 0, threads), &threads](int32_t index) {
    std::vector<float> values = read_f32(source, graph.parameters[index]);
    for (const Node& node : graph.nodes) {
      if (!node.is<LinearOp>()) continue;
      const auto t = node.get<LinearOp>();
      if (t.lora_a && graph[t.weight].index == index) add_lora_update(graph, node, source, threads, values);
    }
    return values;
  };
}

}  // namespace lathe
