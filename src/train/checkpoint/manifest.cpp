#include "train/checkpoint/manifest.h"

#include <cmath>

#include "core/json.h"
#include "train/recompute_names.h"

namespace lathe {
namespace {

// Calls visit(section, key, field) for each plain field, so that writing and reading cannot drift apart.
template <class AnyCheckpoint, class Visit>
void each_field(AnyCheckpoint& c, const Visit& visit) {
  visit("run", "step", c.state.step);
  visit("run", "samples", c.state.samples);
  visit("run", "skipped", c.state.skipped);
  visit("run", "diverging", c.state.diverging);
  visit("run", "validated", c.state.validated);

  visit("optimizer", "updates", c.optimizer.updates);
  visit("optimizer", "loss_scale", c.optimizer.loss_scale);
  visit("optimizer", "good_steps", c.optimizer.good_steps);
  visit("optimizer", "overflows", c.optimizer.overflows);
  visit("plan", "max_tokens", c.plan.max_tokens);
  visit("plan", "zero", c.plan.zero);
  visit("plan", "dtype", c.plan.dtype);
}

Checkpoint checkpoint_in(const Json& manifest) {
  Checkpoint c;
  each_field(c, [&](const char* section, const char* key, auto& field) {
    manifest.at(section).at(key).get_to(field);
  });
  const Json& loss = manifest.at("run").at("loss");
  c.state.loss = loss.is_null() ? NAN : loss.get<double>();
  for (size_t i = 0; i < std::size(kRecomputeNames); ++i) {
    if (manifest.at("plan").at("recompute").get<std::string>() == kRecomputeNames[i])
      c.plan.recompute = static_cast<Recompute>(i);
  }
  for (const auto& setting : manifest.at("settings").items())
    c.settings.push_back({setting.key(), setting.value().get<std::string>()});
  c.plan.cache_budget = manifest.at("plan").value("cache_budget", int64_t{0});
  c.plan.parallelism = {manifest.at("plan").value("tensor_parallel", 1),
                        manifest.at("plan").value("pipeline_parallel", 1)};
  const Json& run = manifest.at("run");
  c.started = run.value("started", int64_t{0});
  if (run.contains("origin")) c.origin = run.at("origin").get<std::string>();
  if (run.contains("first_loss")) {
    c.state.first_loss = run.at("first_loss").get<double>();
    c.state.recent_loss = run.at("recent_loss").get<double>();
  }
  return c;
}

}  // namespace

std::string manifest_of(const Checkpoint& c) {
  Json manifest{{"format", "lathe-checkpoint"}, {"version", kCheckpointVersion}};
  each_field(
      c, [&](const char* section, const char* key, const auto& field) { manifest[section][key] = field; });
  manifest["run"]["loss"] = c.state.loss;
  manifest["run"]["started"] = c.started;
  if (c.origin) manifest["run"]["origin"] = *c.origin;
  if (c.state.first_loss && c.state.recent_loss) {
    manifest["run"]["first_loss"] = *c.state.first_loss;
    manifest["run"]["recent_loss"] = *c.state.recent_loss;
  }
  manifest["plan"]["recompute"] = name_of(c.plan.recompute);
  if (c.plan.cache_budget > 0) manifest["plan"]["cache_budget"] = c.plan.cache_budget;
  if (c.plan.parallelism != Parallelism()) {
    manifest["plan"]["tensor_parallel"] = c.plan.parallelism.tensor;
    manifest["plan"]["pipeline_parallel"] = c.plan.parallelism.pipeline;
  }
  manifest["settings"] = Json::object();
  for (const Setting& setting : c.settings) {
    if (setting.rule >= Resume::must_match) manifest["settings"][setting.name] = setting.value;
  }
  return seal_manifest(std::move(manifest), c);
}

std::optional<Checkpoint> parse_manifest(const std::string& text, const Path& file) {
  Json manifest;
  std::optional<ShardList> list = open_manifest(text, file, manifest);
  if (!list) return {};
  try {
    Checkpoint checkpoint = checkpoint_in(manifest);
    static_cast<ShardList&>(checkpoint) = std::move(*list);
    if (checkpoint.state.step < 0 || checkpoint.optimizer.updates < 0) return {};
    return checkpoint;
  } catch (const Json::exception&) {
    return {};
  }
}

}  // namespace lathe
