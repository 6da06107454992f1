#include "export/gguf_adapter.h"

#include <set>

#include "checkpoints/gguf/gguf_import.h"
#include "checkpoints/gguf/network.h"
#include "core/error.h"
#include "models/saved_tensors.h"
#include "ops/experts/expert_linear.h"
#include "ops/nn/linear.h"

namespace lathe {
namespace {

// One module's LoRA. A layer without experts counts as one expert.
struct AdaptedModule {
  const Piece* weight;
  int32_t a, b;  // parameters, which the modules of a fused matrix share
  size_t index;  // of its pieces in those
  float scale;
};

std::vector<AdaptedModule> find_adapted_modules(const Graph& graph) {
  std::vector<AdaptedModule> modules;
  for (const Node& node : graph.nodes) {
    if (node.is<ExpertLinearOp>() && node.get<ExpertLinearOp>().lora_a) {
      const auto t = node.get<ExpertLinearOp>();
      modules.push_back({&graph.parameters[graph[t.weight].index].pieces.front(), graph[t.lora_a].index,
                         graph[t.lora_b].index, 0, node.op.as<ExpertLinearOp>().lora_scale});
    }
    if (!node.is<LinearOp>()) continue;
    const auto t = node.get<LinearOp>();
    const std::vector<LoraSlice>& slices = node.op.as<LinearOp>().lora.slices;
    for (size_t i = 0; i < slices.size(); ++i) {
      const std::vector<Piece>& pieces = graph.parameters[graph[t.weight].index].pieces;
      modules.push_back({&*std::ranges::find(pieces, slices[i].column, &Piece::row), graph[t.lora_a].index,
                         graph[t.lora_b].index, i, slices[i].scale});
    }
  }
  return modules;
}

void require_only_lora(const Graph& graph, std::span<const AdaptedModule> modules,
                       const AdapterFiles& adapter) {
  std::set<std::string> names;
  for (const AdaptedModule& module : modules) {
    for (const int32_t parameter : {module.a, module.b})
      names.insert(graph.parameters[parameter].pieces[module.index].name);
  }
  for (const auto& entry : adapter.weights.tensors) {
    if (names.contains(entry.first)) continue;
    fail_input(
        "{}: holds {}, and a GGUF adapter has room only for plain LoRA on the layers of blocks. Merge it "
        "with "
        "--format gguf.",
        adapter.origin.string(), entry.first);
  }
}

// llama.cpp's converter may have fused tensors that are modules of their own here.
void require_in_base(const TensorPlace& place, const GgufContents& base) {
  for (size_t part = 0; part < place.rule.names.size(); ++part) {
    if (base.tensors.contains(place.name(part))) continue;
    fail_input(
        "{}: holds {} inside a fused tensor, to which llama.cpp cannot apply this adapter. Merge it with "
        "--format gguf, or first export the base alone, which parts such tensors.",
        base.path.string(), place.name(part));
  }
}

void add_floats(GgufFile& file, std::string name, std::vector<int64_t> shape, std::vector<float> values) {
  file.add_tensor({std::move(name), &block_format(BlockType::f32), std::move(shape),
                   [values = std::move(values)] { return values.data(); }});
}

// llama.cpp wants A as [rank, in] and B as [out, rank], for each expert, in the order of its own weight. It
// multiplies their product by `alpha` / rank.
void add_module(GgufFile& file, const AdaptedModule& module, const TensorPlace& place, const Graph& graph,
                const ParameterReader& read, float alpha) {
  const Piece &weight = *module.weight, &a_piece = graph.parameters[module.a].pieces[module.index],
              &b_piece = graph.parameters[module.b].pieces[module.index];
  const TensorRule& rule = place.rule;
  const int64_t experts = std::max<int64_t>(weight.experts, 1), rank = a_piece.rows / experts;
  const int64_t in = weight.cols, out = weight.rows / experts, parts = std::ssize(rule.names);
  const std::vector<float> all_a = read(module.a), all_b = read(module.b);
  std::vector<float> a(a_piece.rows * in), b(weight.rows * rank);
  for (int64_t i = 0; i < std::ssize(a); ++i)
    a[i - i % in + rule.columns.place_in_file(i % in)] = all_a[a_piece.row * in + i];
  const float rest = module.scale * static_cast<float>(rank) / alpha;
  for (int64_t row = 0; row < weight.rows; ++row) {
    for (int64_t r = 0; r < rank; ++r) {
      const int64_t from =
          (r * experts + row / out) * graph.parameters[module.b].cols + b_piece.col + row % out;
      b[rule.rows.place_in_file(row) * rank + r] = rest * all_b[from];
    }
  }
  const auto shape = [&](int64_t rows, int64_t cols) {
    return weight.experts > 0 ? std::vector{experts, rows, cols} : std::vector{rows, cols};
  };
  const int64_t part_size = std::ssize(b) / parts;
  for (int64_t part = 0; part < parts; ++part) {
    const std::string name = place.name(part);
    add_floats(file, name + ".lora_a", shape(rank, in), a);
    add_floats(file, name + ".lora_b", shape(out / parts, rank),
               {b.begin() + part * part_size, b.begin() + (part + 1) * part_size});
  }
}

}  // namespace

void add_lora_adapter(GgufFile& file, const Model& model, const AdapterFiles& adapter, ThreadPool& threads) {
  const Graph& graph = model.graph();
  const std::vector<AdaptedModule> modules = find_adapted_modules(graph);
  require_only_lora(graph, modules, adapter);
  GgufFile base;
  const GgufNetwork network = describe_network(base, model);
  // A module whose scale does not follow from this has the rest in its B.
  const double stated = adapter.config().number("lora_alpha", 1);
  const float alpha = stated > 0 ? static_cast<float>(stated) : 1;
  file.add_text("general.architecture", std::string(network.architecture));
  file.add_text("general.type", "adapter");
  file.add_text("adapter.type", "lora");
  file.add_real("adapter.lora.alpha", alpha);
  const ParameterReader read = read_weights(model, threads);
  std::optional<GgufContents> stored = gguf_of(model);
  if (stored) stored = read_gguf(stored->path);  // without the views of fused tensors' parts
  for (const AdaptedModule& module : modules) {
    const TensorPlace place = network.place_of(module.weight->name, model);
    if (stored) require_in_base(place, *stored);
    add_module(file, module, place, graph, read, alpha);
  }
}

}  // namespace lathe
