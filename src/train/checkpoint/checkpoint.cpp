#include "train/checkpoint/checkpoint.h"

#include <fnmatch.h>

#include <algorithm>
#include <charconv>
#include <set>

#include "core/error.h"
#include "core/limits.h"
#include "core/os/folders.h"
#include "core/progress.h"
#include "train/checkpoint/manifest.h"
#include "train/checkpoint/shards.h"

namespace lathe {
namespace {

namespace fs = std::filesystem;

constexpr const char* kManifest = "checkpoint.json";
constexpr const char* kEndMark = "finished";
constexpr std::string_view kStepPrefix = "step-";

Path folder_of(const Path& out, int64_t step) {
  return out / "checkpoints" / fmt::format("{}{:08}", kStepPrefix, step);
}

bool is_there(const Path& file) {
  std::error_code ignored;
  return fs::exists(file, ignored);
}

// Those that have a folder, whole or not. The newest comes first.
std::set<int64_t, std::greater<>> steps_in(const Path& out) {
  std::set<int64_t, std::greater<>> steps;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(out / "checkpoints", ignored)) {
    const std::string name = entry.path().filename().string();
    int64_t step = -1;
    if (name.starts_with(kStepPrefix)) std::from_chars(&name[kStepPrefix.size()], &name[name.size()], step);
    if (step >= 0 && folder_of(out, step).filename() == name) steps.insert(step);
  }
  return steps;
}

// The manifest goes first, so that what a kill leaves behind is not taken for a checkpoint. Other tools
// use such folders too, so only our own files go.
void remove_step(const Path& out, int64_t step) {
  std::error_code ignored;
  const Path folder = folder_of(out, step);
  fs::remove(folder / kManifest, ignored);
  fs::remove(folder / kEndMark, ignored);
  remove_unfinished_files(folder);
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    if (::fnmatch("shard-[0-9]*-of-[0-9]*.safetensors", entry.path().filename().c_str(), 0) == 0)
      fs::remove(entry.path(), ignored);
  }
  fs::remove(folder, ignored);
}

void prune(const Path& out, int64_t newest, int64_t keep) {
  for (const int64_t step : steps_in(out)) {
    const bool kept =
        step == newest || (step < newest && keep > 0 && is_there(folder_of(out, step) / kManifest));
    keep -= kept;
    if (!kept) remove_step(out, step);
  }
}

std::string first_said(const std::vector<std::string>& texts) {
  const auto found = std::find_if(texts.begin(), texts.end(), [](const auto& text) { return !text.empty(); });
  return found == texts.end() ? "" : *found;
}

// The newest step below `limit` that has a manifest on any rank, or -1.
int64_t newest_step(const Path& out, int64_t limit, Ranks& ranks) {
  int64_t newest = -1;
  for (const int64_t step : steps_in(out)) {
    if (step < limit && is_there(folder_of(out, step) / kManifest)) newest = std::max(newest, step);
  }
  return static_cast<int64_t>(ranks.max(static_cast<double>(newest)));
}

// Read by the first rank that sees it.
std::optional<Checkpoint> read_manifest(const Path& folder, Ranks& ranks) {
  const Path file = folder / kManifest;
  const bool reads = ranks.min(is_there(file) ? ranks.rank() : ranks.size()) == ranks.rank();
  std::optional<Checkpoint> checkpoint =
      parse_manifest(first_said(ranks.all_gather(reads ? read_small_file(file) : "")), file);
  if (checkpoint) checkpoint->folder = folder;
  return checkpoint;
}

// Shares the shards out among the ranks that see them, and checks each. Returns what is wrong, if anything.
std::string check_shards(Checkpoint& checkpoint, Ranks& ranks) {
  const int64_t shards = std::ssize(checkpoint.checksums);
  std::string seen;
  for (int64_t shard = 0; shard < shards; ++shard)
    seen += is_there(shard_path(checkpoint.folder, shard, shards)) ? 'y' : 'n';
  const std::vector<std::string> seen_by = ranks.all_gather(seen);
  std::string fault;
  for (int64_t shard = 0; shard < shards; ++shard) {
    int64_t shift = 0;
    while (shift < ranks.size() && seen_by[(shard + shift) % ranks.size()][shard] == 'n') ++shift;
    if (shift == ranks.size()) return shard_path("", shard, shards).string() + " is missing";
    checkpoint.readers.push_back(static_cast<int>((shard + shift) % ranks.size()));
    if (checkpoint.readers.back() == ranks.rank() && fault.empty()) fault = fault_in_shard(checkpoint, shard);
  }
  return first_said(ranks.all_gather(fault));
}

// Whether no earlier rank has written its shard to the folder that this rank sees.
bool leads_folder(const Path& folder, const Ranks& ranks) {
  for (int rank = 0; rank < ranks.rank(); ++rank) {
    if (is_there(shard_path(folder, rank, ranks.size()))) return false;
  }
  return true;
}

// Runs `write`, and throws on every rank if it failed on any.
void write_together(const Path& out, int64_t step, Ranks& ranks, const std::function<void()>& write) {
  std::string fault;
  try {
    write();
  } catch (const Error& error) {
    fault = error.what();
  }
  fault = first_said(ranks.all_gather(fault));
  if (fault.empty()) return;
  if (!is_there(folder_of(out, step) / kManifest)) remove_step(out, step);
  fail(
      "the checkpoint was not saved: {}\nEarlier checkpoints are whole. Mend that, and run the same command "
      "again.",
      fault);
}

}  // namespace

bool has_checkpoint(const Path& out) {
  const auto steps = steps_in(out);
  return std::any_of(steps.begin(), steps.end(),
                     [&](int64_t step) { return is_there(folder_of(out, step) / kManifest); });
}

// The oldest go first, so that a kill cannot bring one back as the newest.
void remove_checkpoints(const Path& out) {
  const auto steps = steps_in(out);
  std::for_each(steps.rbegin(), steps.rend(), [&](int64_t step) { remove_step(out, step); });
}

void mark_end_of_run(const Path& out, int64_t step) { write_file(folder_of(out, step) / kEndMark, ""); }

std::optional<Checkpoint> find_checkpoint(const Path& out, Ranks& ranks) {
  std::string faults;
  for (int64_t step = INT64_MAX; (step = newest_step(out, step, ranks)) >= 0;) {
    std::optional<Checkpoint> checkpoint = read_manifest(folder_of(out, step), ranks);
    const std::string fault =
        checkpoint ? check_shards(*checkpoint, ranks) : std::string(kManifest) + " is damaged";
    if (fault.empty()) {
      if (!faults.empty()) warn("passing over checkpoints that are not whole:" + faults);
      checkpoint->ends_run = ranks.any(is_there(checkpoint->folder / kEndMark));
      return checkpoint;
    }
    faults += fmt::format("\n  {}: {}", folder_of(out, step).string(), fault);
  }
  if (faults.empty()) return {};
  fail_input("no checkpoint is whole:{}\nRestore the files, or remove {} to start again.", faults,
             (out / "checkpoints").string());
}

void save_checkpoint(const Path& out, Checkpoint checkpoint, const ParameterStore& store,
                     const Optimizer& optimizer, Ranks& ranks, int64_t keep) {
  const Path& folder = checkpoint.folder = folder_of(out, checkpoint.state.step);
  checkpoint.optimizer = optimizer.state();
  checkpoint.parameters = saved_parameters(store);
  std::string checksum;
  write_together(out, checkpoint.state.step, ranks, [&] {
    make_folder(folder);
    checksum = write_shard(checkpoint, store, optimizer, ranks);
  });
  checkpoint.checksums = ranks.all_gather(checksum);
  const bool leads = leads_folder(folder, ranks);
  write_together(out, checkpoint.state.step, ranks, [&] {
    if (!leads) return;
    // The new folder's own name has to survive a power cut before older ones go.
    sync_folder(folder.parent_path());
    write_file(folder / kManifest, manifest_of(checkpoint));
  });
  if (leads) prune(out, checkpoint.state.step, keep);
  // The next step's folder must not appear while another rank is still pruning.
  ranks.barrier();
}

}  // namespace lathe
