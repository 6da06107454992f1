#include "train/checkpoint/manifest.h"

#include <xxhash.h>

#include <cmath>

#include "core/error.h"
#include "core/json.h"

namespace lathe {
namespace {

constexpr int64_t kVersion = 1;
constexpr std::string_view kRecomputeNames[] = {"none", "cheap", "blocks"};

std::string checksum_of(const Json& manifest) {
  const std::string text = to_line(manifest);
  return fmt::format("{:016x}", XXH3_64bits(text.data(), text.size()));
}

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
  for (const Json& parameter : manifest.at("parameters")) {
    c.parameters.push_back({parameter.at("name").get<std::string>(), parameter.at("rows").get<int64_t>(),
                            parameter.at("cols").get<int64_t>(), parameter.at("stretch").get<int64_t>()});
  }
  manifest.at("shards").get_to(c.checksums);
  return c;
}

bool is_consistent(const Checkpoint& c) {
  constexpr int64_t kLargestSide = INT32_MAX;
  const auto is_covered = [&](const SavedParameter& p) {
    return p.rows > 0 && p.cols > 0 && p.rows <= kLargestSide && p.cols <= kLargestSide &&
           p.shard_size >= ceil_div(p.rows * p.cols, std::ssize(c.checksums)) &&
           p.shard_size <= INT64_MAX / std::ssize(c.checksums);
  };
  return !c.checksums.empty() && c.state.step >= 0 && c.optimizer.updates >= 0 &&
         std::all_of(c.parameters.begin(), c.parameters.end(), is_covered);
}

}  // namespace

std::string manifest_of(const Checkpoint& c) {
  Json manifest{{"format", "lathe-checkpoint"}, {"version", kVersion}};
  each_field(
      c, [&](const char* section, const char* key, const auto& field) { manifest[section][key] = field; });
  manifest["run"]["loss"] = c.state.loss;
  manifest["plan"]["recompute"] = kRecomputeNames[static_cast<int>(c.plan.recompute)];
  manifest["settings"] = Json::object();
  for (const Setting& setting : c.settings) {
    if (setting.rule >= Resume::must_match) manifest["settings"][setting.name] = setting.value;
  }
  manifest["parameters"] = Json::array();
  for (const SavedParameter& p : c.parameters)
    manifest["parameters"].push_back(
        {{"name", p.name}, {"rows", p.rows}, {"cols", p.cols}, {"stretch", p.shard_size}});
  manifest["shards"] = c.checksums;
  const std::string checksum = checksum_of(manifest);
  manifest["checksum"] = checksum;
  return to_indented(manifest, 1);
}

std::optional<Checkpoint> parse_manifest(const std::string& text, const Path& file) {
  Json manifest;
  try {
    manifest = parse_json(text, file.string());
  } catch (const InputError&) {
    return {};
  }
  try {
    if (const auto version = manifest.at("version").get<int64_t>(); version > kVersion) {
      fail_input("{}: is a checkpoint of version {}, and this Lathe reads up to {}. Upgrade Lathe.",
                 file.string(), version, kVersion);
    }
    const auto checksum = manifest.at("checksum").get<std::string>();
    manifest.erase("checksum");
    if (checksum != checksum_of(manifest)) return {};
    Checkpoint checkpoint = checkpoint_in(manifest);
    return is_consistent(checkpoint) ? std::optional(std::move(checkpoint)) : std::nullopt;
  } catch (const Json::exception&) {
    return {};
  }
}

}  // namespace lathe
