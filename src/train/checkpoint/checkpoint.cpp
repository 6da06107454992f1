#include "train/checkpoint/checkpoint.h"

#include <algorithm>

#include "core/error.h"
#include "core/fault.h"
#include "core/limits.h"
#include "core/os/folders.h"
#include "core/progress.h"
#include "formats/repository_files.h"
#include "train/checkpoint/manifest.h"
#include "train/checkpoint/shards.h"

namespace lathe {
namespace {

std::string first_said(const std::vector<std::string>& texts) {
  const auto found = std::find_if(texts.begin(), texts.end(), [](const auto& text) { return !text.empty(); });
  return found == texts.end() ? "" : *found;
}

// The newest step below `limit` that has a manifest on any rank, or -1.
int64_t newest_step(const Path& out, int64_t limit, Ranks& ranks) {
  int64_t newest = -1;
  for (const int64_t step : steps_in(out)) {
    if (step < limit && is_present(step_folder(out, step) / kCheckpointManifest))
      newest = std::max(newest, step);
  }
  return static_cast<int64_t>(ranks.max(static_cast<double>(newest)));
}

// Read by the first rank that sees it.
std::optional<Checkpoint> read_manifest(const Path& folder, Ranks& ranks) {
  const Path file = folder / kCheckpointManifest;
  const bool reads = ranks.min(is_present(file) ? ranks.rank() : ranks.size()) == ranks.rank();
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
    seen += is_present(shard_path(checkpoint.folder, shard, shards)) ? 'y' : 'n';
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
    if (is_present(shard_path(folder, rank, ranks.size()))) return false;
  }
  return true;
}

// Returns the fault, if it is not whole.
std::string read_checkpoint(const Path& folder, Ranks& ranks, std::optional<Checkpoint>& checkpoint) {
  checkpoint = read_manifest(folder, ranks);
  if (!checkpoint) return std::string(kCheckpointManifest) + " is damaged";
  checkpoint->ends_run = ranks.any(is_present(folder / kEndMark));
  return check_shards(*checkpoint, ranks);
}

}  // namespace

void mark_end_of_run(const Path& out, int64_t step) { write_file(step_folder(out, step) / kEndMark, ""); }

std::optional<Checkpoint> find_checkpoint(const Path& out, Ranks& ranks) {
  std::optional<Checkpoint> checkpoint;
  if (ranks.any(has_manifest(out))) {
    if (const std::string fault = read_checkpoint(out, ranks, checkpoint); !fault.empty())
      fail_input("{}: {}. Restore it, or use another checkpoint.", out.string(), fault);
    return checkpoint;
  }
  std::string faults;
  for (int64_t step = INT64_MAX; (step = newest_step(out, step, ranks)) >= 0;) {
    const std::string fault = read_checkpoint(step_folder(out, step), ranks, checkpoint);
    if (fault.empty()) {
      if (!faults.empty()) warn("passing over checkpoints that are not whole:" + faults);
      return checkpoint;
    }
    faults += fmt::format("\n  {}: {}", step_folder(out, step).string(), fault);
  }
  if (faults.empty()) return {};
  fail_input("no checkpoint is whole:{}\nRestore the files, or remove {} to start again.", faults,
             (out / "checkpoints").string());
}

std::string save_checkpoint(const Path& out, Checkpoint checkpoint, const ParameterStore& store,
                            const Optimizer& optimizer, const Mesh& mesh, int64_t keep,
                            const std::function<std::string(const Path&)>& add_files) {
  Ranks& ranks = mesh.all();
  const int64_t step = checkpoint.state.step;
  const Path& folder = checkpoint.folder = step_folder(out, step);
  checkpoint.optimizer = optimizer.state();
  const auto together = [&](const std::function<void()>& write) {
    return first_said(ranks.all_gather(fault_of(write)));
  };
  const WrittenShard written = write_shard(checkpoint, store, optimizer, mesh);
  std::string fault = first_said(ranks.all_gather(written.fault));
  if (fault.empty() && add_files) fault = add_files(folder);
  checkpoint.checksums = ranks.all_gather(written.checksum);
  const bool leads = leads_folder(folder, ranks);
  if (fault.empty()) {
    fault = together([&] {
      if (!leads) return;
      // The new folder's own name has to survive a power cut before older ones go.
      sync_folder(folder.parent_path());
      write_file(folder / kCheckpointManifest, manifest_of(checkpoint));
    });
  }
  if (fault.empty() && leads) prune_steps(out, step, keep);
  if (!fault.empty() && !has_manifest(folder)) remove_step(out, step);
  // No folder may appear while another rank is still removing.
  ranks.barrier();
  return fault;
}

}  // namespace lathe
