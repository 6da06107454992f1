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
  std::vector<std::string> all, names;
  bool reorder_samples = false;
};

// A setting that only one side has is not stored in checkpoints, or belongs to another version of Lathe.
Changes changes_between(const Settings& saved, const Settings& now) {
  Changes changes;
  for (const Setting& setting : now) {
    for (const Setting& before : saved) {
      if (before.name != setting.name || before.value == setting.value) continue;
      changes.all.push_back(describe_change(setting.name, before.value, setting.value));
      changes.names.push_back(setting.name);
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

bool names_own_checkpoint(const RunOptions& options) {
  const Path& load = options.checkpoints.load;
  return has_manifest(load) && is_same_folder(load / "..", options.out / "checkpoints");
}

// Whether --resume-from names one of OUT's checkpoints, or some that were set aside there.
bool loads_from_out(const RunOptions& options) {
  const Path& load = options.checkpoints.load;
  if (load.empty() || options.out.empty() || is_same_folder(load, options.out)) return false;
  return names_own_checkpoint(options) ||
         (is_within(load, options.out) && (has_manifest(load) || has_checkpoint(load)));
}

// OUT's newest checkpoint, unless the command asks to leave it.
std::optional<Checkpoint> own_checkpoint(const RunOptions& options, const Settings& settings, Ranks& ranks) {
  std::optional<Checkpoint> own = options.out.empty() ? std::nullopt : find_checkpoint(options.out, ranks);
  if (!own) return {};
  const Path& load = options.checkpoints.load;
  // A job that is queued again with the same command must not lose its run.
  const bool is_same = changes_between(own->settings, settings).all.empty();
  if (options.overwrite && (is_same ? own->ends_run : !options.checkpoints.allow_changes)) return {};
  if (load.empty() || ranks.any(is_same_folder(load, options.out))) return own;

  const bool came_from_it = ranks.any(own->origin == origin_of(options));
  if (ranks.any(loads_from_out(options)) && !(came_from_it && is_same)) return {};
  // The source of a run may have been pruned since. An older checkpoint does not say what its source was.
  if (!came_from_it && own->origin && !ranks.any(is_present(load)))
    fail_input("--resume-from {}: does not exist. Leave it out to resume from {}.", load.string(),
               own->folder.string());
  const std::string passed = fmt::format("--resume-from {} is passed over, as {} has a checkpoint of its own",
                                         load.string(), options.out.string());
  came_from_it ? note(passed) : warn(passed + ". To go on from it, choose another --out.");
  return own;
}

ResumePoint named_resume_point(const RunOptions& options, Ranks& ranks) {
  const CheckpointOptions& checkpoints = options.checkpoints;
  ResumePoint resume{find_checkpoint(checkpoints.load, ranks)};
  if (!resume.checkpoint) {
    fail_input(
        "{}: {}. Name the --out of a run that saved one, or its checkpoints/step-N. To go on from a finished "
        "result, pass it as --adapter or --model.",
        checkpoints.load.string(),
        is_present(checkpoints.load) ? "holds no checkpoint" : "does not exist, so it holds no checkpoint");
  }
  resume.is_own = resume.branches = ranks.any(!options.out.empty() && names_own_checkpoint(options));
  if (resume.is_own) return resume;
  resume.loads_optimizer = !checkpoints.fresh_optimizer && !checkpoints.weights_only;
  const Path steps =
      std::filesystem::weakly_canonical(resume.checkpoint->folder / "x").parent_path().parent_path();
  if (!checkpoints.weights_only && ranks.any(steps.filename() == "checkpoints"))
    resume.best_from = steps.parent_path();
  return resume;
}

}  // namespace

std::string origin_of(const RunOptions& options) {
  if (options.checkpoints.load.empty()) return "";
  // The added name makes a trailing slash not count.
  const auto place = [](const Path& folder) { return std::filesystem::absolute(folder / "x"); };
  std::error_code ignored;
  return hash_of(
      std::filesystem::relative(place(options.checkpoints.load), place(options.out), ignored).string());
}

int64_t start_time(const RunOptions& options, Ranks& ranks) {
  const CheckpointOptions& checkpoints = options.checkpoints;
  std::optional<Path> folder = options.out.empty() ? std::nullopt : newest_checkpoint(options.out);
  if (folder && options.overwrite && !checkpoints.allow_changes && is_present(*folder / kEndMark))
    folder.reset();
  if (ranks.any(loads_from_out(options))) folder.reset();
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
  settings.insert(settings.end(), {{"[the validation data]", data.validation_identity()},
                                   {"[the test data]", identity_of(data.test)},
                                   {"--device", device.backend->name()},
                                   {"--dtype", std::string(name_of(device.compute_dtype))},
                                   {"--kv-cache-dtype", device.int8_cache ? "int8" : "auto"}});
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
  ResumePoint resume{.checkpoint = own_checkpoint(options, settings, ranks), .is_own = true};
  if (!resume.checkpoint) {
    if (checkpoints.load.empty() || ranks.any(is_same_folder(checkpoints.load, options.out))) return {};
    resume = named_resume_point(options, ranks);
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
    accept_changes(checkpoint, changes,
                   checkpoints.allow_changes || changes.names == std::vector{checkpoints.mendable});
    resume.branches |= resume.is_own && !changes.all.empty();
  }
  require_same_parameters(checkpoint, graph.parameters);
  return resume;
}

}  // namespace lathe
