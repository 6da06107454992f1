#include "adapters/lora.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "adapters/lora_targets.h"
#include "core/error.h"
#include "graph/passes/adapt.h"
#include "models/block_weights.h"
#include "ops/nn/linear.h"
#include "ops/nn/rescale.h"

namespace lathe {
namespace {

using Updates = std::map<std::string, LoraUpdate>;  // by the name of the base's weight

std::string file_of(const AdapterFiles& adapter) {
  const NamedTensors& tensors = adapter.weights.tensors;
  return (tensors.empty() ? adapter.origin : tensors.begin()->second.path).string();
}

std::string base_advice(const Model& model) {
  return fmt::format("Check that the adapter was made for {}.", model.name);
}

// "modules_to_save", but for the embedding and the head. Gives the parameters that they change.
std::vector<int32_t> replace_saved_modules(Model& model, AdapterFiles& adapter, const LoraConfig& lora,
                                           AdapterUse use) {
  std::vector<int32_t> changed;
  for (int32_t index = 0; index < std::ssize(model.graph().parameters); ++index) {
    if (index == model.architecture.embedding || index == model.architecture.head) continue;
    Parameter& parameter = model.graph().parameters[index];
    size_t saved = 0;
    for (const Piece& piece : parameter.pieces) {
      if (!lora.is_saved(module_of(piece))) continue;
      const StoredTensor tensor = take_tensor(adapter, piece.name, stored_shape(parameter, piece), model);
      if (use == AdapterUse::merge) {
        model.tensors[piece.name] = tensor;
      } else {
        replace_tensor(parameter, model.tensors, piece.name, tensor);
      }
      if (use != AdapterUse::merge && tensor.dtype != parameter.stored) parameter.stored = DType::f32;
      ++saved;
    }
    if (saved == 0) continue;
    if (use == AdapterUse::train && saved < parameter.pieces.size())
      refuse_to_train(adapter, "modules_to_save",
                      "a part of the fused matrix that holds " + parameter.name());
    changed.push_back(index);
  }
  return changed;
}

bool is_adaptable(Parameter::Role role) {
  return role == Parameter::Role::linear || role == Parameter::Role::experts ||
         role == Parameter::Role::router;
}

Updates take_updates(const Model& model, AdapterFiles& adapter, const LoraConfig& lora) {
  Updates updates;
  for (const Parameter& parameter : model.graph().parameters) {
    for (const Piece& piece : parameter.pieces) {
      const std::string module = lora_module_of(piece);
      if (!is_adaptable(parameter.role) || !lora.is_target(module)) continue;
      LoraUpdate& update =
          updates[piece.name] = {.scale = lora.scale_of(module), .transposed = piece.transposed};
      if (lora.is_dora) update.magnitude = take_magnitude(adapter, module, piece.rows, model);
    }
  }
  return updates;
}

// DoRA scales the product and not the bias. RescaleOp computes gain * (product + bias + shift), so the shift
// is bias / gain - bias. A gain of zero becomes a tiny one, which rounds to the same result.
std::pair<StoredTensor, StoredTensor> rescaling(const StoredTensor& gains, const StoredTensor* bias) {
  constexpr float kLeast = 1e-20f;
  const StoredTensor scale =
      computed(gains, gains.shape, DType::f32, [=](int64_t first, int64_t count, float* to) {
        gains.read(first, count, to, DType::f32);
        std::replace_if(
            to, to + count, [](float gain) { return std::abs(gain) < kLeast; }, kLeast);
      });
  const std::vector<float> biases = bias ? values_of(*bias) : std::vector<float>();
  return {scale, computed(gains, gains.shape, DType::f32, [=](int64_t first, int64_t count, float* to) {
            if (biases.empty()) return void(std::fill_n(to, count, 0.0f));
            scale.read(first, count, to, DType::f32);
            for (int64_t i = 0; i < count; ++i) to[i] = biases[first + i] / to[i] - biases[first + i];
          })};
}

// Follows each adapted layer with DoRA's gains, so that the base's weights stay shared and may be quantized.
void add_dora_gains(Model& model, const Updates& updates) {
  Graph& g = model.graph();
  for (const Node& node : std::exchange(g.nodes, {})) {
    g.nodes.push_back(node);
    if (!node.is<LinearOp>() || !node.get<LinearOp>().lora_a) continue;
    auto t = node.get<LinearOp>();
    Parameter scale{Parameter::Role::vector, 1, g[t.y].cols}, shift = scale;
    for (const Piece& piece : g.parameters[g[t.weight].index].pieces) {
      const StoredTensor& weight = model.tensors.at(piece.name);
      const std::string module = module_of(piece), stem = kPeftPrefix + module;
      const auto update = updates.find(piece.name);
      const StoredTensor gains =
          update != updates.end()
              ? dora_gains(weight, update->second)
              : computed(weight, {piece.rows}, DType::f32,
                         [](int64_t, int64_t count, float* to) { std::fill_n(to, count, 1.0f); });
      scale.pieces.push_back({stem + ".dora_scale", 0, 1, piece.row, piece.rows});
      shift.pieces.push_back({stem + ".dora_shift", 0, 1, piece.row, piece.rows});
      std::tie(model.tensors[scale.pieces.back().name], model.tensors[shift.pieces.back().name]) =
          rescaling(gains, t.bias ? &model.tensors.at(module + ".bias") : nullptr);
    }
    const Value y = std::exchange(t.y, g.like(t.y));
    g.nodes.back() = node.with(node.op.as<LinearOp>(), t);
    g.nodes.push_back(node.with(RescaleOp{}, {t.y, g.use(g.add(scale)), g.use(g.add(shift)), y}));
  }
}

}  // namespace

StoredTensor take_tensor(AdapterFiles& adapter, const std::string& name, const std::vector<int64_t>& shape,
                         const Model& model) {
  const std::string file = file_of(adapter), key = kPeftPrefix + name;
  auto entry = adapter.weights.tensors.extract(key);
  if (!entry) {
    fail_input("{}: the tensors do not match the model (missing: {}), which {} calls for. {}", file, key,
               kAdapterConfigFile, base_advice(model));
  }
  if (entry.mapped().shape != shape) {
    fail_input("{}: {} has shape {}, where {} is expected. {}", file, key, entry.mapped().shape, shape,
               base_advice(model));
  }
  return std::move(entry.mapped());
}

StoredTensor take_magnitude(AdapterFiles& adapter, const std::string& module, int64_t size,
                            const Model& model) {
  // PEFT has saved it under both names.
  const std::string name = module + ".lora_magnitude_vector", longer = name + ".weight";
  return take_tensor(adapter, adapter.weights.tensors.contains(kPeftPrefix + longer) ? longer : name, {size},
                     model);
}

void train_saved_module(Model& model, Parameter& parameter) {
  parameter.trained = true;
  parameter.quantized.reset();
  for (Piece& piece : parameter.pieces) {
    model.tensors[kPeftPrefix + piece.name] = model.tensors.at(piece.name);
    piece.name.insert(0, kPeftPrefix);
  }
}

void match_adapter_tensors(Model& model, size_t first, const AdapterFiles& adapter) {
  std::vector<Parameter>& parameters = model.graph().parameters;
  std::vector<Parameter> own;
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (i >= first || parameters[i].trained) own.push_back(parameters[i]);
  }
  match_tensors(own, adapter.weights.tensors, file_of(adapter), base_advice(model));
  // They now have their stored types.
  std::copy_n(own.rbegin(), parameters.size() - first, parameters.rbegin());
}

void refuse_to_train(const AdapterFiles& adapter, const std::string& key, const std::string& what) {
  adapter.config().refuse(
      key,
      fmt::format("Lathe runs and merges this adapter, but cannot train {}. Pass --method full, or merge it "
                  "with `lathe export` and tune the result.",
                  what));
}

void attach_lora(Model& model, AdapterFiles& adapter, AdapterUse use, AdapterExtras& extras) {
  const LoraConfig lora = with_target_parameters(read_lora_config(adapter), adapter, model.graph());
  const bool trains = use == AdapterUse::train;
  if (trains && lora.is_dora) refuse_to_train(adapter, "use_dora", "DoRA");
  const std::vector<int32_t> saved = replace_saved_modules(model, adapter, lora, use);
  change_tables(model, adapter, lora, use, extras);
  Updates updates = take_updates(model, adapter, lora);

  const Graph plain = model.graph();
  const auto scale_of = [&](const std::string& module) {
    return lora.is_target(module) ? std::optional(lora.scale_of(module)) : std::nullopt;
  };
  const LoraPlan plan{.scale_of = scale_of, .trained = trains, .rank_of = lora.rank_of};
  add_lora(model.graph(), plan);
  match_adapter_tensors(model, plain.parameters.size(), adapter);
  for (auto& [name, update] : updates) {
    // A stack of experts is named without ".weight".
    const std::string stem = lora_stem(plan, name.ends_with(".weight") ? module_of({name}) : name);
    update.a = adapter.weights.tensors.at(stem + ".lora_A.weight");
    update.b = adapter.weights.tensors.at(stem + ".lora_B.weight");
  }
  if (use == AdapterUse::merge) {
    model.graph() = plain;
    for (const auto& [name, update] : updates) model.tensors[name] = merged(model.tensors.at(name), update);
    return;
  }
  model.adapter = AdapterKind::lora;
  model.tensors.merge(adapter.weights.tensors);
  if (lora.is_dora) add_dora_gains(model, updates);
  if (!trains) return;
  for (const int32_t index : saved) train_saved_module(model, model.graph().parameters[index]);
}

}  // namespace lathe
