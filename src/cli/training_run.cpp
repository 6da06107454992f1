#include "cli/training_run.h"

#include <fmt/format.h>

#include <csignal>
#include <mutex>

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

}  // namespace

bool should_stop() {
  static std::once_flag installed;
  std::call_once(installed, [] {
    for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGUSR1}) stop_on(signal);
    std::signal(SIGPIPE, SIG_IGN);  // losing the log's reader must not lose the run
  });
  return stop_requested != 0;
}

int report_run(Invocation& call, const RunOptions& run, const RunResult& result) {
  const int status = result.stopped_early ? kStoppedEarly : kDone;
  if (call.device().ranks->rank() > 0) return status;
  const auto also = [](const char* name, std::optional<double> loss) {
    return loss ? fmt::format(", {} loss {:.4f}", name, *loss) : "";
  };
  if (!run.dry_run && result.steps == 0) {
    print("Stopped after 0 steps. The same command again starts the run.\n");
    return status;
  }
  print(run.dry_run ? result.report
                    : fmt::format("{} {} step{}: loss {:.4f}{}{}. Saved to {}\n",
                                  result.stopped_early ? "Stopped after" : "Trained", result.steps,
                                  result.steps == 1 ? "" : "s", result.loss,
                                  also("validation", result.validation_loss), also("test", result.test_loss),
                                  run.out.string()));
  return status;
}

}  // namespace lathe::cli
