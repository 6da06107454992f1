#pragma once

#include <functional>
#include <optional>
#include <set>

#include "core/os/files.h"
#include "dist/ranks.h"

// The checkpoints in a run's --out, as this rank sees them.
namespace lathe {

// In a checkpoint whose run has since scored and saved its result.
constexpr const char* kEndMark = "finished";

Path step_folder(const Path& out, int64_t step);
bool has_manifest(const Path& step_folder);

// Those that have a folder, whole or not. The newest comes first.
std::set<int64_t, std::greater<>> steps_in(const Path& out);
std::optional<Path> newest_checkpoint(const Path& out);
inline bool has_checkpoint(const Path& out) { return newest_checkpoint(out).has_value(); }

// Other tools use such folders too, so only our own files go.
void remove_step(const Path& out, int64_t step);
// Keeps `newest` and the whole ones before it, `keep` in all.
void prune_steps(const Path& out, int64_t newest, int64_t keep);

// Every rank makes the calls below. They say what they do.

// Moves the checkpoints after `step` to OUT/set-aside-N. If the best step came after it, that moves too, and
// the folder is returned.
Path set_later_steps_aside(const Path& out, int64_t step, Ranks& ranks);

// Makes way for a new run. An earlier one's checkpoints and best step are set aside. With `overwrite` they
// are removed, unless its checkpoints show that it is unfinished.
void clear_earlier_run(const Path& out, bool overwrite, Ranks& ranks);

}  // namespace lathe
