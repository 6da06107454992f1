#include <map>
#include <utility>

#include "graph/passes/passes.h"
#include "graph/passes/pipeline/schedule.h"
#include "graph/passes/pipeline/stages.h"
#include "ops/parallel/split_loss.h"

namespace lathe {
namespace {

constexpr int64_t kAlignment = 256;

// Best fit, with neighbouring gaps joined. The last gap is endless.
class Arena {
 public:
  int64_t take(int64_t bytes) {
    auto best = std::prev(gaps_.end());
    for (auto gap = gaps_.begin(); gap != gaps_.end(); ++gap) {
      if (gap->second >= bytes && gap->second < best->second) best = gap;
    }
    const auto [offset, size] = *best;
    gaps_.erase(best);
    if (size > bytes) gaps_[offset + bytes] = size - bytes;
    peak_ = std::max(peak_, offset + bytes);
    return offset;
  }

  void give_back(int64_t offset, int64_t bytes) {
    if (bytes == 0) return;
    auto next = gaps_.lower_bound(offset);
    if (offset + bytes == next->first) {
      bytes += next->second;
      next = gaps_.erase(next);
    }
    if (next != gaps_.begin() && std::prev(next)->first + std::prev(next)->second == offset) {
      std::prev(next)->second += bytes;
    } else {
      gaps_[offset] = bytes;
    }
  }

  int64_t peak() const { return peak_; }

 private:
  std::map<int64_t, int64_t> gaps_{{0, int64_t{1} << 62}};  // offset to size
  int64_t peak_ = 0;
};

int64_t workspace_of(const Program& program, const Node& node, const Backend& backend) {
  static char present;
  std::vector<Tensor> shapes(node.operands.size());
  for (size_t i = 0; i < shapes.size(); ++i) {
    if (!node.operands[i]) continue;
    const ValueInfo& info = program.graph[node.operands[i]];
    shapes[i] = {&present,         info.row_count(program.options.capacity),
                 info.cols,        info.cols,
                 info.form.dtype,  info.form.layout,
                 info.form.formats};
  }
  const auto bytes_for = [&](const Op& op, std::span<const Tensor> operands) {
    return round_up(backend.workspace_bytes(op, operands, program.options.limits), kAlignment);
  };
  const auto* split = node.op.get_if<SplitLossOp>();
  if (!split) return bytes_for(node.op, shapes);
  const auto t = by_name<SplitLossOp, Tensor>(shapes);
  const LossChunk chunk(t, 0, t.logits.rows);
  const LinearOp head{split->loss.compute_dtype};
  return std::max(
      bytes_for(head, as_list<LinearOp, Tensor>(chunk.forward)),
      t.loss.dx ? bytes_for(LinearBackwardOp{head}, as_list<LinearBackwardOp, Tensor>(chunk.backward)) : 0);
}

void add_slots_and_messages(Program& program, int64_t slot_bytes) {
  const Graph& graph = program.graph;
  program.slots = most_in_flight(graph.pipeline);
  program.slot_bytes = slot_bytes;
  for (const bool sends : {false, true}) {
    for (const bool backward : {false, true}) {
      program.message_bytes =
          std::max(program.message_bytes, message_bytes(graph, {sends, backward}, program.options.capacity));
    }
  }
  program.arena_bytes += program.slots * program.slot_bytes + 2 * program.message_bytes;
}

}  // namespace

void plan_arena(Program& program, const Backend& backend) {
  const Graph& graph = program.graph;
  std::vector<size_t> last_use(graph.values.size());
  for (size_t i = 0; i < graph.nodes.size(); ++i)
    graph.nodes[i].each_operand([&](Value value, Access) { last_use[value.id] = i; });
  if (graph.output) last_use[graph.output.id] = graph.nodes.size();

  // Collectives move an equal share of the tokens for each tensor rank.
  RowCounts padded = program.options.capacity;
  padded.tokens = round_up(padded.tokens, graph.tensor.size);

  // What a stage keeps while it runs other micro-batches goes into a slot. The rest is shared.
  const size_t pause = backward_start(graph);
  std::vector<bool> in_slot(graph.values.size());
  Arena arena, slot;
  const auto arena_of = [&](Value value) -> Arena& { return in_slot[value.id] ? slot : arena; };
  std::vector<int64_t> held(graph.values.size());  // bytes that a value holds now
  program.offsets.assign(graph.values.size(), 0);
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    const Node& node = graph.nodes[i];
    Value spent;  // an operand that this instruction may write over, and that nothing needs afterwards
    node.each_operand([&](Value value, Access access) {
      const bool appears_once = std::count(node.operands.begin(), node.operands.end(), value) == 1;
      if (access == Access::reuse && held[value.id] > 0 && last_use[value.id] == i && appears_once)
        spent = value;
      if (access != Access::write) return;
      in_slot[value.id] = i < pause && last_use[value.id] >= pause && !graph.pipeline.is_last();
      if (spent && (in_slot[spent.id] || !in_slot[value.id])) {
        in_slot[value.id] = in_slot[spent.id];
        program.offsets[value.id] = program.offsets[spent.id];
        held[value.id] = std::exchange(held[spent.id], 0);
      } else {
        const ValueInfo& info = graph[value];
        const int64_t elements = info.row_count(padded) * info.cols;
        held[value.id] =
            round_up(info.bytes > 0 ? info.bytes : elements * size_of(info.form.dtype), kAlignment);
        program.offsets[value.id] = arena_of(value).take(held[value.id]);
      }
      spent = {};
    });
    const int64_t workspace = workspace_of(program, node, backend);
    program.workspaces.push_back(arena.take(workspace));
    arena.give_back(program.workspaces.back(), workspace);
    node.each_operand([&](Value value, Access) {
      if (last_use[value.id] == i)
        arena_of(value).give_back(program.offsets[value.id], std::exchange(held[value.id], 0));
    });
  }
  program.arena_bytes = program.slot_offset = arena.peak();
  for (size_t id = 0; id < in_slot.size(); ++id) program.offsets[id] += in_slot[id] ? arena.peak() : 0;
  add_slots_and_messages(program, slot.peak());
}

}  // namespace lathe
