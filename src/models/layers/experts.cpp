#include "models/layers/experts.h"

#include <fmt/format.h>

#include <utility>

#include "models/layers/attention.h"
#include "models/layers/decoder.h"
#include "models/layers/mlp.h"
#include "ops/experts/expert_linear.h"

namespace lathe {
namespace {

// The kernels go over all experts for each token, and a program's names and indices stay small.
constexpr int64_t kMaxExperts = 4096;

struct Routing {
  Value gates;
  Routes<Value> routes;
};

Routing route(const Scope& s, Value x, const ExpertsSpec& spec) {
  Graph& g = s.graph;
  const size_t weight = g.parameters.size();
  const Value logits = linear(s, x, spec.count, {spec.mlp.up.init_std, spec.mlp.up.bias});
  g.parameters[weight].role = Parameter::Role::router;
  const auto indices = [&](Rows rows, int64_t fixed_rows, int64_t cols) {
    return g.add(ValueInfo{
        .rows = rows, .cols = cols, .fixed_rows = fixed_rows, .always_f32 = true, .form = {DType::i32}});
  };
  const Routing routing{g.temporary_f32(spec.top),
                        {indices(Rows::tokens, 0, spec.top), indices(Rows::routed, spec.top, 1),
                         indices(Rows::fixed, spec.count + 1, 1)}};
  emit(s, RouteOp{spec.top, spec.renormalise, spec.balance_weight},
       {logits, routing.gates, indices(Rows::tokens, 0, spec.top), g.temporary_f32(1), routing.routes});
  return routing;
}

// With gates, it sums each token's outputs.
Value expert_linear(const Scope& s, Value x, const Routing& routing, int64_t width, const LinearStyle& style,
                    const ExpertsSpec& spec) {
  Graph& g = s.graph;
  const int64_t rows = spec.count * width, cols = g[x].cols;
  Piece weight{s.name, 0, rows, 0, cols, style.stored_transposed}, bias{s.name + "_bias", 0, 1, 0, rows};
  weight.experts = bias.experts = spec.count;
  weight.stored_apart = !style.stored_transposed;  // as transformers saves them
  ExpertLinearOp::Operands<Value> t{.x = x, .gates = routing.gates, .routes = routing.routes};
  t.weight = g.use(g.add(
      Parameter{Parameter::Role::experts, rows, cols, {weight}, {Initial::Kind::normal, style.init_std}}));
  if (style.bias) t.bias = g.use(g.add(Parameter{Parameter::Role::vector, 1, rows, {bias}}));
  t.y = routing.gates ? g.temporary(width) : g.routed_temporary(width, spec.top);
  emit(s, ExpertLinearOp{.experts = spec.count, .top = spec.top}, t);
  return t.y;
}

Value mixture(const Scope& s, Value x, const ExpertsSpec& spec) {
  const Scope experts = s / "experts";
  const Routing routing = route(s / spec.router, x, spec);
  const Value wide =
      expert_linear(experts / "gate_up_proj", x, {{}, routing.routes}, 2 * spec.mlp.width, spec.mlp.up, spec);
  const Value activated = s.graph.routed_temporary(spec.mlp.width, spec.top);
  spec.clamped ? emit(experts, *spec.clamped, {wide, activated})
               : emit(experts, spec.mlp.activation, {wide, activated});
  return expert_linear(experts / "down_proj", activated, routing, s.graph[x].cols, spec.mlp.down, spec);
}

}  // namespace

ExpertsSpec read_experts(const Config& config, int64_t default_count, const std::string& width_key,
                         const MlpSpec& mlp) {
  const char* key = config.has("num_experts") ? "num_experts" : "num_local_experts";
  ExpertsSpec spec{
      .count = config.count(key, default_count), .top = config.count("num_experts_per_tok"), .mlp = mlp};
  if (config.count("num_local_experts", spec.count) != spec.count)
    config.refuse("num_local_experts", "it is another name for num_experts, which differs.");
  if (spec.count > kMaxExperts) config.refuse(key, fmt::format("expected at most {}.", kMaxExperts));
  if (spec.top > spec.count)
    config.refuse("num_experts_per_tok", fmt::format("there are only {} experts.", spec.count));
  spec.mlp.width = config.count(width_key);
  if (config.flag("output_router_logits", false))
    spec.balance_weight = static_cast<float>(config.number("router_aux_loss_coef", 0.001));
  return spec;
}

Value experts_or_mlp(const Scope& s, Value x, const LayerSpec& layer) {
  if (!layer.experts) return mlp(s, x, layer.mlp);
  const Value routed = mixture(s, x, *layer.experts);
  if (!layer.experts->has_shared_expert) return routed;
  const Value shared = mlp(s / "shared_expert", x, layer.mlp);
  const Value gate = linear(s / "shared_expert_gate", x, 1, layer.mlp.up);
  return add(s, routed, sigmoid_gate(s, shared, gate));
}

Value experts_block(const Scope& s, Value x, Value angles, const LayerSpec& layer) {
  Value h = norm(s / "input_layernorm", x, layer.norm);
  h = self_attention(s / "self_attn", h, angles, layer.attention);
  x = residual(s / "self_attn", x, h, layer.residual_dropout);
  h = norm(s / "post_attention_layernorm", x, layer.norm);
  return residual(s / "mlp", x, experts_or_mlp(s / "mlp", h, layer), layer.residual_dropout);
}

}  // namespace lathe
