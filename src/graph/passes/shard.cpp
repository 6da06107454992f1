#include <map>
#include <optional>

#include "graph/passes/passes.h"
#include "graph/passes/pipeline/stages.h"
#include "ops/parameters/derive.h"
#include "ops/parameters/shard.h"

namespace lathe {
namespace {

using Action = ShardOp::Action;

class Sharder {
 public:
  Sharder(Graph& graph, const Sharding& sharding, const Backend& backend)
      : g_(graph),
        sharding_(sharding),
        backend_(backend),
        pause_(backward_start(graph)),
        original_(std::move(graph.nodes)) {}

  void run() {
    g_.nodes.clear();
    std::vector<size_t> readers;
    for (size_t i = 0; i < original_.size(); ++i) {
      if (!passing_weights(original_[i]).empty()) readers.push_back(i);
      original_[i].each_operand([&](Value value, Access) {
        if (g_[value].storage == Storage::gradient) last_writer_[g_[value].index] = i;
      });
    }
    // The weights of the next instruction that needs any are gathered while this one computes. That stops
    // where a stage of a pipeline turns to other micro-batches.
    auto reader = readers.begin();
    std::optional<Buffers> coming;
    for (size_t i = 0; i < original_.size(); ++i) {
      const auto prefetch = [&] {
        if (!coming && reader != readers.end() && (i < pause_) == (*reader < pause_))
          coming = start_gathers(original_[*reader]);
      };
      Node node = original_[i];
      prefetch();
      if (coming && *reader == i) {
        receive(node, *coming);
        coming.reset();
        ++reader;
        prefetch();
      }
      append_with_gradients(std::move(node), i);
    }
    collect(original_.back());
  }

 private:
  using Buffers = std::map<int32_t, Value>;  // by parameter

  bool is_passing_weight(Value value) const {
    return value && g_[value].storage == Storage::parameter &&
           sharding_.shards_weight(g_.parameters[g_[value].index]);
  }

  // The types in which the node reads each.
  std::map<int32_t, std::vector<DType>> passing_weights(const Node& node) const {
    std::map<int32_t, std::vector<DType>> weights;
    for (const Value value : node.operands) {
      if (is_passing_weight(value)) weights[g_[value].index].push_back(g_[value].form.dtype);
    }
    return weights;
  }

  Value temporary(int32_t index, Form form, int64_t bytes) {
    const Parameter& parameter = g_.parameters[index];
    return g_.add(ValueInfo{.rows = Rows::fixed,
                            .cols = parameter.cols,
                            .fixed_rows = parameter.rows,
                            .index = index,
                            .form = form,
                            .bytes = bytes});
  }

  Value buffer(int32_t index, DType type) {
    return temporary(index, {type}, sharding_.whole(g_.parameters[index]) * size_of(type));
  }

  void emit(const Node& near, Action action, Value value) {
    const bool fresh = action == Action::gather || action == Action::clear;
    const int32_t index = g_[value].index;
    g_.nodes.push_back(near.with(ShardOp{action, index}, {fresh ? value : Value{}, fresh ? Value{} : value}));
    g_.nodes.back().name = g_.parameters[index].name();
  }

  Buffers start_gathers(const Node& node) {
    Buffers buffers;
    for (const auto& [index, types] : passing_weights(node))
      emit(node, Action::gather,
           buffers[index] = buffer(index, communication_dtype(g_.parameters[index], types)));
    return buffers;
  }

  void receive(Node& node, const Buffers& buffers) {
    for (const auto& entry : buffers) emit(node, Action::arrive, entry.second);
    for (Value& value : node.operands) {
      if (!is_passing_weight(value)) continue;
      const ValueInfo wanted = g_[value];
      const Value whole = value = buffers.at(wanted.index);
      if (wanted.form == g_[whole].form) continue;
      value = temporary(wanted.index, wanted.form,
                        backend_.weight_bytes(wanted.fixed_rows, wanted.cols, wanted.form));
      g_.nodes.push_back(node.with(DeriveOp{}, {whole, value}));
    }
  }

  void append_with_gradients(Node node, size_t place) {
    std::vector<Value> finished;
    for (Value& value : node.operands) {
      if (!value || g_[value].storage != Storage::gradient) continue;
      const int32_t index = g_[value].index;
      if (g_.parameters[index].role == Parameter::Role::vector) continue;  // these are summed all at once
      if (sharding_.shards_gradient(g_.parameters[index])) {
        if (!gradients_.contains(index))
          emit(node, Action::clear, gradients_[index] = buffer(index, DType::f32));
        value = gradients_[index];
      }
      if (last_writer_[index] == place) finished.push_back(value);
    }
    g_.nodes.push_back(node);
    if (finished.empty()) return;
    // The sums that were started before this instruction have had its time to finish.
    collect(node);
    for (const Value gradient : finished) {
      emit(node, Action::reduce, gradient);
      if (g_[gradient].storage == Storage::temporary) in_flight_.push_back(gradient);
    }
  }

  void collect(const Node& near) {
    for (const Value gradient : in_flight_) emit(near, Action::collect, gradient);
    in_flight_.clear();
  }

  Graph& g_;
  const Sharding sharding_;
  const Backend& backend_;
  const size_t pause_;
  const std::vector<Node> original_;
  std::map<int32_t, size_t> last_writer_;  // of each gradient
  Buffers gradients_;
  std::vector<Value> in_flight_;
};

}  // namespace

void shard(Graph& graph, const Sharding& sharding, const Backend& backend) {
  if (sharding.ranks > 1) Sharder(graph, sharding, backend).run();
}

}  // namespace lathe
