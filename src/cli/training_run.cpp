#include "cli/training_run.h"

#include <fmt/format.h>

#include <csignal>
#include <mutex>

#include "core/error.h"
#include "core/os/mappings.h"
#include "train/checkpoint/best_step.h"

namespace lathe::cli {
namespace {

volatile std::sig_atomic_t stop_requested = 0;

void stop_on(int signal) {
  struct sigaction action {};
  // nohup's choice to ignore a hang-up stands.
  if (signal == SIGHUP && sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_IGN) return;
  action.sa_handler = [](int) { stop_requested = 1; };
  // A second Ctrl-C ends the process at once. Launchers and shells repeat the others.
  action.sa_flags = static_cast<int>(SA_RESTART | (signal == SIGINT ? SA_RESETHAND : 0));
  sigaction(signal, &action, nullptr);
}

std::string scores(const RunResult& result, std::optional<double> loss, std::optional<double> metric) {
  return (loss ? fmt::format(", validation loss {:.4f}", *loss) : "") +
         (metric ? fmt::format(", {} {:.4f}", result.metric_name, *metric) : "");
}

std::string summary_of(const RunOptions& run, const RunResult& result) {
  if (result.steps == 0) return "Stopped after 0 steps. The same command again starts the run.\n";
  const std::string steps = fmt::format("{} step{}", result.steps, result.steps == 1 ? "" : "s");
  std::string text = result.stopped_early ? "Stopped after " + steps
                     : result.first_step == result.steps
                         ? "No step was trained, as the run had finished its " + steps
                         : "Trained " + steps;
  text +=
      fmt::format(": {}loss {:.4f}{}", result.reward ? fmt::format("reward {:.4f}, ", *result.reward) : "",
                  result.loss, scores(result, result.validation_loss, result.validation_metric));
  if (result.test_loss) text += fmt::format(", test loss {:.4f}", *result.test_loss);
  if (result.out_of_patience) text += fmt::format(". It ended early, as --patience {} ran out", run.patience);
  if (result.best && !result.stopped_early && has_best_step(run.out)) {
    text +=
        fmt::format(". The best was step {}{}{}, in {}", result.best->step,
                    result.best->step == 0 ? " (before training)" : "",
                    scores(result, result.best->loss, result.best->metric), best_folder(run.out).string());
  }
  text += fmt::format(". Saved to {}\n",
                      (result.saved_to.empty() ? run.out / "checkpoints" : result.saved_to).string());
  return text;
}

}  // namespace

bool should_stop() {
  static std::once_flag installed;
  std::call_once(installed, [] {
    for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU}) stop_on(signal);
    std::signal(SIGPIPE, SIG_IGN);  // losing the log's reader must not lose the run
  });
  return stop_requested != 0 || cut_file_message();
}

int report_run(Invocation& call, const RunOptions& run, const RunResult& result) {
  const int status = result.stopped_early ? kStoppedEarly : kDone;
  if (call.device().ranks->rank() == 0) print(run.dry_run ? result.report : summary_of(run, result));
  if (const std::optional<std::string> cut = cut_file_message(); cut && result.stopped_early)
    fail("{}", *cut);
  return status;
}

}  // namespace lathe::cli
