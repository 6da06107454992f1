#include "adapters/lora_targets.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "core/error.h"
#include "core/json.h"
#include "graph/passes/adapt.h"

namespace lathe {
namespace {

// PEFT's names for the modules that it takes as bare parameters.
std::map<std::string, std::string> bare_parameters(const Graph& graph) {
  std::map<std::string, std::string> names;
  for (const Parameter& parameter : graph.parameters) {
    if (parameter.role == Parameter::Role::experts || parameter.role == Parameter::Role::router)
      names[lora_module_of(parameter.pieces.front())] = parameter.name();
  }
  return names;
}

std::string last_part(const std::string& name) { return name.substr(name.rfind('.') + 1); }

// "mlp.experts.down_proj" of "model.layers.3.mlp.experts.down_proj".
std::string within_block(const std::string& name) {
  const size_t number = name.find_first_of("0123456789");
  return name.substr(name.find('.', number) + 1);
}

// Whether a target names the module. Gate and up projections are one stack in experts, so they go together.
bool is_targeted(const std::string& module, const std::vector<std::string>& targets) {
  if (is_named_by(module, targets)) return true;
  if (!module.ends_with(".experts.gate_up_proj")) return false;
  const std::string stem = module.substr(0, module.rfind('.'));
  const bool gate = is_named_by(stem + ".gate_proj", targets), up = is_named_by(stem + ".up_proj", targets);
  if (gate == up) return gate;
  fail_input(
      "--lora-targets {}: the experts' gate_proj and up_proj are one matrix. Name both, or gate_up_proj.",
      gate ? "gate_proj" : "up_proj");
}

}  // namespace

std::vector<std::string> default_targets(const Graph& graph) {
  std::set<std::string> kinds;
  for (const std::string& module : adaptable_modules(graph)) kinds.insert(last_part(module));
  for (const Parameter& parameter : graph.parameters) {
    if (parameter.role == Parameter::Role::router)
      kinds.erase(last_part(module_of(parameter.pieces.front())));
  }
  return {kinds.begin(), kinds.end()};
}

std::vector<std::string> targeted_modules(const Graph& graph, const std::vector<std::string>& targets) {
  std::vector<std::string> modules = adaptable_modules(graph);
  std::erase_if(modules, [&](const std::string& module) { return !is_targeted(module, targets); });
  for (const std::string& target : targets) {
    std::vector<std::string> spellings{target};
    if (last_part(target) == "gate_proj" || last_part(target) == "up_proj")
      spellings.push_back(target.substr(0, target.rfind('.') + 1) + "gate_up_proj");
    const auto is_named = [&](const std::string& module) {
      return is_named_by(module, module.ends_with(".experts.gate_up_proj") ? spellings : std::vector{target});
    };
    if (std::any_of(modules.begin(), modules.end(), is_named)) continue;
    std::set<std::string> kinds;
    for (const std::string& module : adaptable_modules(graph)) kinds.insert(last_part(module));
    fail_input("--lora-targets {}: no linear layer in this model's blocks has that name. It has {}.", target,
               fmt::join(kinds, ", "));
  }
  return modules;
}

// The names start at the block, because PEFT takes a plain "up_proj" for the experts' too, and doubles its
// rank.
void describe_expert_targets(const Graph& graph, Json& settings) {
  const std::map<std::string, std::string> bare = bare_parameters(graph);
  if (bare.empty()) return;
  const std::vector<std::string> adapted = adapted_modules(graph);
  std::set<std::string> left_out, modules, parameters;
  for (const std::string& module : adaptable_modules(graph)) {
    if (std::count(adapted.begin(), adapted.end(), module) == 0) left_out.insert(within_block(module));
  }
  for (const std::string& module : adapted) {
    const std::string& name = bare.contains(module) ? bare.at(module) : module;
    (bare.contains(module) ? parameters : modules)
        .insert(left_out.contains(within_block(module)) ? name : within_block(name));
  }
  settings["target_modules"] = modules;
  if (!parameters.empty()) settings["target_parameters"] = parameters;
}

LoraConfig with_target_parameters(const LoraConfig& lora, const AdapterFiles& adapter, const Graph& graph) {
  const std::map<std::string, std::string> bare = bare_parameters(graph);
  const std::vector<std::string> targets = adapter.config().texts("target_parameters");
  for (const std::string& target : targets) {
    if (std::none_of(bare.begin(), bare.end(),
                     [&](const auto& entry) { return is_named_by(entry.second, {target}); })) {
      adapter.config().refuse(
          "target_parameters",
          fmt::format(
              "Lathe takes only experts and routers here, and this model has none named {}. Merge the "
              "adapter into its base with PEFT, and pass that as --model.",
              target));
    }
  }
  const auto in_peft = [bare](const std::string& module) {
    return bare.contains(module) ? bare.at(module) : module;
  };
  LoraConfig result = lora;
  result.is_target = [=](const std::string& module) {
    return bare.contains(module) ? is_named_by(bare.at(module), targets) : lora.is_target(module);
  };
  result.rank_of = [=](const std::string& module) { return lora.rank_of(in_peft(module)); };
  result.scale_of = [=](const std::string& module) { return lora.scale_of(in_peft(module)); };
  return result;
}

}  // namespace lathe
