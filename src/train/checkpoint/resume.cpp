#include "train/checkpoint/resume.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <ctime>

#include "core/error.h"
#include "core/json.h"
#include "core/limits.h"
#include "core/os/folders.h"
#include "core/progress.h"
#include "core/random.h"
#include "formats/repository_files.h"
#include "train/checkpoint/manifest.h"
#include "train/checkpoint/shards.h"
#include "train/fields.h"

namespace lathe {
namespace {

// A name between brackets stands for a hash, whose value would tell the user nothing.
std::string describe_change(const std::string& name, const std::string& saved, const std::string& now) {
  return name.starts_with('[') ? name.substr(1, name.size() - 2) + " is not the same"
                               : fmt::format("{} was {} and is now {}", name, saved, now);
}

struct Changes {
  std::vector<std::string> all;
  bool reorder_samples = false;
};

// A setting that only one side has is not stored in checkpoints, or belongs to another version of Lathe.
Changes changes_between(const Settings& saved, const Settings& now) {
  Changes changes;
  for (const Setting& setting : now) {
    for (const Setting& before : saved) {
      if (before.name != setting.name || before.value == setting.value) continue;
      changes.all.push_back(describe_change(setting.name, before.value, setting.value));
      changes.reorder_samples |= setting.rule == Resume::fixes_order;
    }
  }
  return changes;
}

void accept_changes(const Checkpoint& checkpoint, const Changes& changes, bool allowed) {
  if (changes.all.empty()) return;
  const std::string list = fmt::format("{}", fmt::join(changes.all, "; "));
  if (allowed && !changes.reorder_samples) return warn("resuming with changed settings: " + list);
  fail_input(
      "{}: belongs to a run with other settings: {}. {}For a new run, choose another --out or pass "
      "--overwrite.",
      checkpoint.folder.string(), list,
      changes.reorder_samples ? "" : "To go on with the new ones, pass --allow-changes. ");
}

std::string hash_of(std::string_view text) { return fmt::format("{:016x}", hash_text(text)); }

// An older checkpoint does not say when its run began. The time that it was saved is the best guess.
int64_t start_of_run(const Path& folder) {
  const Path file = folder / kCheckpointManifest;
  const std::optional<Checkpoint> checkpoint = parse_manifest(read_small_file(file), file);
  if (checkpoint && checkpoint->started != 0) return checkpoint->started;
  return std::chrono::system_clock::to_time_t(
      std::chrono::file_clock::to_sys(std::filesystem::last_write_time(file)));
}

}  // namespace

int64_t start_time(const RunOptions& options, Ranks& ranks) {
  const CheckpointOptions& checkpoints = options.checkpoints;
  std::optional<Path> folder = options.out.empty() ? std::nullopt : newest_checkpoint(options.out);
  if (folder && options.overwrite && !checkpoints.allow_changes && is_present(*folder / kEndMark))
    folder.reset();
  if (!ranks.any(folder.has_value()) && !checkpoints.load.empty() && !checkpoints.weights_only)
    folder = has_manifest(checkpoints.load) ? checkpoints.load : newest_checkpoint(checkpoints.load);
  const double earliest = ranks.min(folder ? static_cast<double>(start_of_run(*folder)) : INFINITY);
  return static_cast<int64_t>(std::isfinite(earliest) ? earliest
                                                      : ranks.min(static_cast<double>(std::time(nullptr))));
}

Settings settings_of(const Model& model, const TrainingData& data, RunOptions options) {
  Settings settings{{"[the model's config]", hash_of(to_line(*model.config))},
                    {"[the model that it started from]", fingerprint(model.tensors)},
                    {"[the training data]", hash_of(fmt::format("{} {}", data.size, data.identity))}};
  Fields fields;
  add_run_fields(fields, options);
  for (Setting& setting : fields.settings()) settings.push_back(std::move(setting));
  return settings;
}

void require_agreement(Settings settings, const TrainingData& data, const DeviceContext& device) {
  Ranks& ranks = *device.ranks;
  if (ranks.size() == 1) return;
  // A resumed run may change these, but its ranks may not differ in them. The device and the
  // dtype are those in use, since their defaults depend on the machine.
  settings.insert(settings.end(), {{"[the validation data]", identity_of(data.validation)},
                                   {"[the test data]", identity_of(data.test)},
                                   {"--device", device.backend->name()},
                                   {"--dtype", std::string(name_of(device.compute_dtype))}});
  std::string mine;
  for (const Setting& setting : settings) mine += fmt::format("{} {}\n", setting.name, setting.value);
  const std::vector<std::string> all = ranks.all_gather(mine);
  for (int rank = 1; rank < ranks.size(); ++rank) {
    if (all[rank] == all[0]) continue;
    const size_t place =
        std::mismatch(all[0].begin(), all[0].end(), all[rank].begin(), all[rank].end()).first -
        all[0].begin();
    const size_t line = std::count(all[0].begin(), all[0].begin() + static_cast<ptrdiff_t>(place), '\n');
    std::string name = settings[std::min(line, settings.size() - 1)].name;
    std::erase_if(name, [](char c) { return c == '[' || c == ']'; });
    fail_input("ranks 0 and {} differ in {}. Give every rank the same command and the same files.", rank,
               name);
  }
}

ResumePoint find_resume_point(const RunOptions& options, const Settings& settings, const Graph& graph,
                              int64_t steps, Ranks& ranks) {
  const CheckpointOptions& checkpoints = options.checkpoints;
  ResumePoint resume{.is_own = true};
  resume.goes_back =
      ranks.any(!checkpoints.load.empty() && !options.out.empty() && has_manifest(checkpoints.load) &&
                is_same_folder(checkpoints.load / "..", options.out / "checkpoints"));
  if (!options.out.empty())
    resume.checkpoint = find_checkpoint(resume.goes_back ? checkpoints.load : options.out, ranks);
  if (resume.checkpoint && options.overwrite && !resume.goes_back) {
    // A job that is queued again with the same command must not lose its run.
    const bool is_same = changes_between(resume.checkpoint->settings, settings).all.empty();
    if (is_same ? resume.checkpoint->ends_run : !checkpoints.allow_changes) resume.checkpoint.reset();
  }
  if (!resume.checkpoint) {
    if (checkpoints.load.empty() || ranks.any(is_same_folder(checkpoints.load, options.out))) return {};
    resume = {find_checkpoint(checkpoints.load, ranks),
              !checkpoints.fresh_optimizer && !checkpoints.weights_only};
    if (!resume.checkpoint)
      fail_input(
          "{}: holds no checkpoint. Name the --out of a run that saved one, or its checkpoints/step-N. To go "
          "on "
          "from a finished result, pass it as --adapter or --model.",
          checkpoints.load.string());
  }
  Checkpoint& checkpoint = *resume.checkpoint;
  if (!resume.is_own && checkpoints.weights_only) {
    checkpoint.state = {};
  } else {
    const Changes changes = changes_between(checkpoint.settings, settings);
    if (checkpoints.allow_changes && !changes.all.empty() && !changes.reorder_samples &&
        checkpoint.state.step >= steps) {
      fail_input(
          "{0}: is at step {1} already, and this run has {2}, so nothing would be trained. Raise --steps or "
          "--epochs, or start a new run from its weights in another --out, with {3} {0}",
          checkpoint.folder.string(), checkpoint.state.step, steps,
          std::ssize(checkpoint.parameters) < std::ssize(graph.parameters) ? "--adapter" : "--model");
    }
    accept_changes(checkpoint, changes, checkpoints.allow_changes);
  }
  require_same_parameters(checkpoint, graph.parameters);
  return resume;
}

}  // namespace lathe
