#include <algorithm>
#include <map>

#include "core/error.h"
#include "graph/passes/passes.h"
#include "ops/ops.h"

// An op says what it keeps between the runs that extend a sequence:
//   attention   keys and values in pages. With a window, only those of the last positions are kept.
//   an LSTM     each position's states, in the same pages.
//   any other   op with state_width() keeps that many f32 values for each sequence, in its operand `state`.
//               Sequence s reads row slots[s] and leaves its final state there. One that starts at position 0
//               starts from zeros instead. One without tokens only pads a recorded step, and has no state.
namespace lathe {
namespace {

class CacheAdder {
 public:
  CacheAdder(Graph& graph, int64_t longest, bool int8) : g_(graph), longest_(longest), int8_(int8) {}

  void run() {
    for (Node& node : g_.nodes) {
      dispatch([&]<class Kind>(const Kind& op) { this->rule(node, op); }, Op(node.op));
    }
  }

 private:
  Value new_layer(CacheKind kind, int64_t cols, bool always_f32) {
    return g_.add(ValueInfo{.storage = Storage::cache,
                            .rows = Rows::fixed,
                            .cols = cols,
                            .index = layers_++,
                            .always_f32 = always_f32,
                            .cache_kind = kind});
  }

  // Where sequences are too short for it to save anything, a sliding layer keeps all its pages, and so all of
  // its prefixes.
  CacheKind kind_of(const AttentionOp& op) {
    if (op.window == 0 || pages_spanned(op.window) + 1 >= ceil_div(longest_, kPageTokens))
      return CacheKind::full;
    g_.cache_window = std::max(g_.cache_window, op.window);
    return CacheKind::window;
  }

  Value shared_layer(const Node& node, const AttentionOp& op) const {
    const auto found = written_.find(op.kv_block);
    if (found == written_.end()) fail("{}: block {} has no keys and values to share", node.name, op.kv_block);
    const auto& [owner, cache] = found->second;
    if (owner.heads.key_value != op.heads.key_value || owner.heads.width != op.heads.width ||
        owner.window != op.window)
      fail("{}: the heads or the window differ from those of block {}", node.name, op.kv_block);
    return cache;
  }

  void rule(Node& node, const AttentionOp& op) {
    const auto t = node.get<AttentionOp>();
    const CachedAttentionOp cached{op, int8_};
    const Value cache = cached.reads_only()
                            ? shared_layer(node, op)
                            : new_layer(kind_of(op), op.heads.key_value * cached.head_elements(), false);
    written_[node.block] = {op, cache};
    const bool slides = g_[cache].cache_kind == CacheKind::window;
    node = node.with(cached, {.qkv = t.qkv,
                              .offsets = t.offsets,
                              .positions = g_.input(Input::positions),
                              .page_offsets = g_.input(slides ? Input::window_offsets : Input::page_offsets),
                              .pages = g_.input(Input::pages),
                              .cache = cache,
                              .y = t.y,
                              .sinks = t.sinks});
  }

  void rule(Node& node, const LstmOp& op) {
    auto t = node.get<LstmOp>();
    t.cache = new_layer(CacheKind::full, (g_[t.y].cols + g_[t.weight_hh].fixed_rows / 4) * kPageTokens, true);
    t.positions = g_.input(Input::positions);
    t.page_offsets = g_.input(Input::page_offsets);
    t.pages = g_.input(Input::pages);
    node = node.with(op, t);
  }

  template <class Kind>
  void rule([[maybe_unused]] Node& node, [[maybe_unused]] const Kind& op) {
    if constexpr (requires { op.state_width(); }) {
      if (op.state_width() == 0) return;
      auto t = node.get<Kind>();
      t.state = new_layer(CacheKind::state, op.state_width(), true);
      t.positions = g_.input(Input::positions);
      t.slots = g_.input(Input::state_slots);
      node = node.with(op, t);
    }
  }

  Graph& g_;
  const int64_t longest_;
  const bool int8_;
  int32_t layers_ = 0;
  std::map<int32_t, std::pair<AttentionOp, Value>> written_;  // by block
};

}  // namespace

void add_caches(Program& program) {
  CacheAdder(program.graph, program.options.limits.sequence_length, program.options.int8_cache).run();
  // A batch lists a sequence's window pages after its others.
  if (program.graph.cache_window > 0) program.options.capacity.page_entries *= 2;
}

}  // namespace lathe
