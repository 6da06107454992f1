#include "graph/passes/fp8.h"

#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "core/error.h"
#include "core/progress.h"
#include "ops/fp8.h"
#include "ops/ops.h"

namespace lathe {
namespace {

constexpr const char* kNoFp8Experts = "FP8 is not used for experts and their routers";

// Planning compiles one model many times.
void note_once(const std::string& message) {
  static std::mutex mutex;
  static std::set<std::string> said;
  const std::lock_guard lock(mutex);
  if (said.insert(message).second) note(message);
}

template <class Kind>
constexpr bool kCanCast = AllOps::kHas<CastingOp<Kind>>;

class Fp8Pass {
 public:
  Fp8Pass(Graph& graph, const RowCounts& capacity) : g_(graph), capacity_(capacity) {}

  void run() {
    for (Node& node : g_.nodes) {
      if (node.is<LinearOp>()) convert_forward(node);
      if (node.is<LinearBackwardOp>()) convert_backward(node);
      if (node.is<ExpertLinearOp>()) left_out_[kNoFp8Experts].insert(node.name);
    }
    if (casts_.empty() && left_out_.empty() && g_.pipeline.is_first())
      note_once("This model runs in bf16, because FP8 is for the linear layers of blocks and it has none.");
    insert_casts();
    for (const auto& [reason, layers] : left_out_) {
      note_once(fmt::format("{} in bf16, because {}.",
                            layers.size() == 1
                                ? *layers.begin() + " stays"
                                : fmt::format("{} and {} more stay", *layers.begin(), layers.size() - 1),
                            reason));
    }
  }

 private:
  // A backward node may lack its weight, but not both that and the weight's gradient, unless it has no large
  // matmul at all.
  bool suits(const Node& node, Value weight) {
    if (node.block < 0 || !weight) return false;
    const Parameter& parameter = g_.parameters[g_[weight].index];
    const char* obstacle = parameter.role == Parameter::Role::router ? kNoFp8Experts
                           : parameter.quantized   ? "--quantize holds the weights as integers"
                           : parameter.in_blocks() ? "the weights are quantized"
                           : parameter.rows % kFp8Multiple != 0 || parameter.cols % kFp8Multiple != 0
                               ? "FP8 needs widths that are multiples of 16"
                               : nullptr;
    if (obstacle) left_out_[obstacle].insert(node.name);
    return !obstacle;
  }

  void convert_forward(Node& node) {
    auto t = node.get<LinearOp>();
    if (!suits(node, t.weight)) return;
    g_[t.weight].form = kFp8Weight;
    const Fp8<Value> x = read_as(DType::e4m3, t.x, true, false);
    if (!t.lora_a) t.x = {};
    node = node.with(Fp8LinearOp{node.op.as<LinearOp>()}, {t, x});
  }

  void convert_backward(Node& node) {
    auto t = node.get<LinearBackwardOp>();
    if (!suits(node, t.weight ? t.weight : t.d_weight)) return;
    if (t.weight) g_[t.weight].form = kFp8Weight;
    const Fp8<Value> x = t.d_weight ? read_as(DType::e4m3, t.x, false, true) : Fp8<Value>{};
    const Fp8<Value> dy = read_as(DType::e5m2, t.dy, true, static_cast<bool>(t.d_weight));
    if (!t.d_lora_a) t.x = {};
    if (!t.lora_a && !t.d_bias) t.dy = {};
    node = node.with(Fp8LinearBackwardOp{node.op.as<LinearBackwardOp>()}, {t, x, dy});
  }

  // The parts of a value's cast that one reader wants. All readers share one cast.
  Fp8<Value> read_as(DType format, Value value, bool cast, bool transposed) {
    const ValueInfo info = g_[value];
    const auto fixed = [&](int64_t rows, int64_t cols, DType type) {
      return g_.add(ValueInfo{.rows = Rows::fixed, .cols = cols, .fixed_rows = rows, .form = {type}});
    };
    Fp8<Value>& parts = casts_[value.id];
    if (!parts.scale) parts.scale = fixed(1, 1, DType::f32);
    if (cast && !parts.cast)
      parts.cast = g_.add(
          ValueInfo{.rows = info.rows, .cols = info.cols, .fixed_rows = info.fixed_rows, .form = {format}});
    if (transposed && !parts.transposed)
      parts.transposed = fixed(info.cols, round_up(info.row_count(capacity_), kFp8Multiple), format);
    return {cast ? parts.cast : Value{}, transposed ? parts.transposed : Value{}, parts.scale};
  }

  void insert_casts() {
    std::vector<bool> is_read(g_.values.size());
    for (const Node& node : g_.nodes) {
      node.each_operand([&](Value value, Access access) {
        if (access != Access::write) is_read[value.id] = true;
      });
    }
    for (const Node& node : std::exchange(g_.nodes, {})) {
      g_.nodes.push_back(node);
      dispatch([&](const auto& op) { this->fold_cast(op, node, is_read); }, node.op);
      node.each_operand([&](Value value, Access access) {
        if (access == Access::write && casts_.contains(value.id))
          g_.nodes.push_back(node.with(Fp8CastOp{}, {value, casts_[value.id]}));
      });
    }
  }

  // Has the last node make its result's cast, if there is an op for that.
  template <class Kind>
  void fold_cast(const Kind& op, const Node& node, const std::vector<bool>& is_read) {
    if constexpr (kCanCast<Kind>) {
      const Value result = result_of<Kind, Value>(node.get<Kind>());
      if (const auto wanted = casts_.extract(result.id))
        g_.nodes.back() =
            node.with(CastingOp<Kind>{op, is_read[result.id]}, {node.get<Kind>(), wanted.mapped()});
    }
  }

  Graph& g_;
  const RowCounts capacity_;
  std::map<int32_t, Fp8<Value>> casts_;                    // by the value that is cast
  std::map<std::string, std::set<std::string>> left_out_;  // layers, by reason
};

}  // namespace

void multiply_in_fp8(Graph& graph, const CompileOptions& options) {
  if (options.purpose != Purpose::decode) return Fp8Pass(graph, options.capacity).run();
  note_once(
      "Sampling runs in bf16, because an FP8 scale would make each sample depend on the rest of its batch.");
}

}  // namespace lathe
