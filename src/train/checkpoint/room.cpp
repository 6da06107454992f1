#include "train/checkpoint/room.h"

#include <sys/resource.h>
#include <unistd.h>

#include <cstring>

#include "core/error.h"
#include "core/progress.h"
#include "train/checkpoint/best_step.h"
#include "train/checkpoint/run_folder.h"

namespace lathe {

void check_room(const RunOptions& options, int64_t trained_parameters, bool adapter, bool validates,
                int ranks) {
  const Path& out = options.out;
  if (::access(out.c_str(), W_OK) != 0)
    fail_input("{}: cannot write there: {}. Choose another --out.", out.string(), std::strerror(errno));

  // Ranks may have disks of their own, so only this rank's shard is sure to land here.
  const CheckpointOptions& checkpoints = options.checkpoints;
  const int64_t result = 4 * trained_parameters, shard = 3 * result / ranks;
  const int64_t checkpoint = 3 * result + (adapter ? result : 0);
  const bool asks = checkpoints.are_asked_for() || options.stop_after > 0 || options.stop_minutes > 0;
  const std::string remedy = has_checkpoint(out)
                                 ? "Earlier checkpoints are whole. Mend that, and run the same command again."
                                 : "Mend that, or choose another --out.";
  const int64_t largest = std::max(result, asks ? shard : 0);
  if (rlimit limit{};
      ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < static_cast<rlim_t>(largest)) {
    fail("{}: the run would write a file of {}, and ulimit -f allows {}. {}", out.string(),
         format_bytes(largest), format_bytes(static_cast<int64_t>(limit.rlim_cur)), remedy);
  }

  std::error_code unknown;
  const std::filesystem::space_info space = std::filesystem::space(out, unknown);
  if (unknown || space.capacity == 0) return;
  const auto free = static_cast<int64_t>(std::min<uintmax_t>(space.available, INT64_MAX));
  const int64_t held = std::ssize(steps_in(out));
  const int64_t results = result * (validates && !has_best_step(out) ? 2 : 1);
  const int64_t least = results + (asks && held == 0 ? shard : 0);
  if (free < least) {
    fail("{}: has {} free, and the run needs {} for what it saves. {}", out.string(), format_bytes(free),
         format_bytes(least), remedy);
  }
  // A new checkpoint is written before the oldest goes.
  const double most =
      static_cast<double>(results) +
      static_cast<double>(checkpoint) * std::max(static_cast<double>(checkpoints.keep - held) + 1, 1.0);
  if (static_cast<double>(free) < most && (asks || checkpoints.minutes != 0)) {
    warn(fmt::format(
        "{} has {} free, too little for the result and {} checkpoints of {}, so saving one may fail. "
        "Make room, or lower --keep.",
        out.string(), format_bytes(free), static_cast<uint64_t>(checkpoints.keep) + 1,
        format_bytes(checkpoint)));
  }
}

}  // namespace lathe
