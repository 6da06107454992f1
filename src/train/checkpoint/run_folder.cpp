#include "train/checkpoint/run_folder.h"

#include <fnmatch.h>

#include <algorithm>
#include <charconv>

#include "checkpoints/result_files.h"
#include "core/error.h"
#include "core/os/folders.h"
#include "core/progress.h"
#include "formats/checkpoint_shards.h"
#include "formats/repository_files.h"
#include "train/checkpoint/best_step.h"

namespace lathe {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kStepPrefix = "step-";

// Ranks that share the folder all try, so the source may be gone.
void move_if_present(const Path& from, const Path& to) {
  std::error_code error;
  fs::rename(from, to, error);
  if (error && is_present(from))
    fail("{}: cannot be moved to {}: {}.", from.string(), to.string(), error.message());
}

bool has_checkpoint_after(const Path& out, int64_t step, Ranks& ranks) {
  const std::optional<Path> newest = newest_checkpoint(out);
  return ranks.any(newest && (step < 0 || *newest > step_folder(out, step)));
}

// Moves what came after `step` to a new OUT/set-aside-N, and returns that. It gets a copy of the log, and of
// an earlier best step, so that its run can go on. A `step` of -1 moves all.
Path set_aside(const Path& out, int64_t step, Ranks& ranks) {
  int number = 1;
  while (ranks.any(is_present(set_aside_folder(out, number)))) ++number;
  Path aside = set_aside_folder(out, number);
  const auto steps = steps_in(out);
  if (has_checkpoint_after(out, step, ranks)) {
    note(fmt::format("the checkpoints {0} are set aside in {1}. To go on from them, pass --resume-from {1}",
                     step < 0 ? "of the earlier run" : fmt::format("after step {}", step), aside.string()));
    make_folder(aside / "checkpoints");
  }
  if (ranks.rank() == 0) {
    if (has_best_step(out))
      step<0 || best_step_in(out)> step ? move_best_step(out, aside) : copy_best_step(out, aside);
    std::error_code ignored;
    for (const char* log : {"metrics.jsonl", "samples.jsonl"}) fs::copy_file(out / log, aside / log, ignored);
  }
  // The oldest go first, so that a kill cannot bring one back as the newest.
  std::for_each(steps.rbegin(), steps.rend(), [&](int64_t later) {
    if (later > step && has_manifest(step_folder(out, later)))
      move_if_present(step_folder(out, later), step_folder(aside, later));
  });
  ranks.barrier();
  return aside;
}

}  // namespace

Path step_folder(const Path& out, int64_t step) {
  return out / "checkpoints" / fmt::format("{}{:08}", kStepPrefix, step);
}

bool has_manifest(const Path& step_folder) { return is_present(step_folder / kCheckpointManifest); }

std::set<int64_t, std::greater<>> steps_in(const Path& out) {
  std::set<int64_t, std::greater<>> steps;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(out / "checkpoints", ignored)) {
    const std::string name = entry.path().filename().string();
    int64_t step = -1;
    if (name.starts_with(kStepPrefix)) std::from_chars(&name[kStepPrefix.size()], &name[name.size()], step);
    if (step >= 0 && step_folder(out, step).filename() == name) steps.insert(step);
  }
  return steps;
}

std::optional<Path> newest_checkpoint(const Path& out) {
  for (const int64_t step : steps_in(out)) {
    if (has_manifest(step_folder(out, step))) return step_folder(out, step);
  }
  return {};
}

// The manifest goes first, so that what a kill leaves behind is not taken for a checkpoint. The shards go
// last: they show that the adapter beside them is ours.
void remove_step(const Path& out, int64_t step) {
  std::error_code ignored;
  const Path folder = step_folder(out, step);
  fs::remove(folder / kCheckpointManifest, ignored);
  fs::remove(folder / kEndMark, ignored);
  remove_unfinished_files(folder);
  fs::remove_all(folder / kCheckpointModelFiles, ignored);
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    if (::fnmatch("shard-[0-9]*-of-[0-9]*.safetensors", entry.path().filename().c_str(), 0) != 0) continue;
    remove_files(folder, result_files(folder, /*adapter=*/true).names);
    fs::remove(entry.path(), ignored);
  }
  fs::remove(folder, ignored);
}

void prune_steps(const Path& out, int64_t newest, int64_t keep) {
  for (const int64_t step : steps_in(out)) {
    const bool kept = step == newest || (step < newest && keep > 0 && has_manifest(step_folder(out, step)));
    keep -= kept;
    if (!kept) remove_step(out, step);
  }
}

Path set_later_steps_aside(const Path& out, int64_t step, Ranks& ranks) {
  const bool moves_best = ranks.any(ranks.rank() == 0 && best_step_in(out) > step);
  if (!moves_best && !has_checkpoint_after(out, step, ranks)) return {};
  const Path aside = set_aside(out, step, ranks);
  return moves_best ? aside : Path();
}

void clear_earlier_run(const Path& out, bool overwrite, Ranks& ranks) {
  const std::optional<Path> newest = newest_checkpoint(out);
  if (ranks.any(overwrite && newest && is_present(*newest / kEndMark))) {
    note(fmt::format("removing the checkpoints of the finished run in {}", out.string()));
  } else if (ranks.any(newest || (!overwrite && has_best_step(out)))) {
    set_aside(out, -1, ranks);
  }
  const auto steps = steps_in(out);
  std::for_each(steps.rbegin(), steps.rend(), [&](int64_t step) { remove_step(out, step); });
  if (ranks.rank() == 0) remove_best_step(out);
  ranks.barrier();
}

}  // namespace lathe
