#include "core/error.h"
#include "core/fault.h"
#include "train/training_run.h"

namespace lathe {
namespace {

constexpr const char* kMendAndRepeat = "Mend that, and run the same command again.";

}  // namespace

void TrainingRun::end_stopped() {
  const std::string fault = saver_.save_checkpoint(state_, /*is_ending=*/true);
  // Its weights are a result too, unless they are untrained or would replace the base that resuming needs.
  if (state_.step > 0 && !p_.replaces_base) {
    const std::string lost = saver_.save_result(p_.options.out);
    if (lost.empty()) {
      result_.saved_to = p_.options.out;
    } else {
      warn(lost);
    }
  }
  draw_curve();
  if (!fault.empty()) fail("{}\nEarlier checkpoints are whole. {}", fault, kMendAndRepeat);
}

// The result comes last, so that a killed run that has none of its own checkpoints can simply be repeated.
void TrainingRun::end_finished() {
  const RunOptions& options = p_.options;
  judge();
  draw_curve();
  // A run that keeps checkpoints ends with one, so that repeating the command does not train again.
  const bool wants_checkpoint =
      (saver_.saved_step || options.checkpoints.are_asked_for()) && state_.diverging == 0;
  const std::string fault = wants_checkpoint ? saver_.save_checkpoint(state_, /*is_ending=*/true) : "";

  const bool keeps_base = p_.replaces_base && (result_.got_worse || state_.diverging > 0);
  result_.saved_to = keeps_base ? options.out / "last" : options.out;
  if (keeps_base) {
    warn(fmt::format("{} keeps the weights that the run began with. The new ones go to {}",
                     options.out.string(), result_.saved_to.string()));
  }
  if (const std::string lost = saver_.save_result(result_.saved_to); !lost.empty()) {
    const bool is_kept = state_.diverging == 0 && saver_.save_checkpoint(state_, /*is_ending=*/false).empty();
    fail("{}\n{} {}", lost, is_kept ? "A checkpoint holds the last step." : "Earlier checkpoints are whole.",
         kMendAndRepeat);
  }
  if (state_.diverging > 0) {
    fail(
        "the last step was not finite. The weights from before it are saved, but may have diverged: check "
        "metrics.jsonl.");
  }
  if (!fault.empty() && options.checkpoints.are_asked_for())
    fail("{}\nThe result is saved. Earlier checkpoints are whole. {}", fault, kMendAndRepeat);
  if (!fault.empty()) warn(fault);
  // Without the mark, --overwrite only writes the result again.
  if (log_ && saver_.saved_step == state_.step) fault_of([&] { mark_end_of_run(options.out, state_.step); });
}

}  // namespace lathe
