#include "train/checkpoint/run_saver.h"

#include <thread>

#include "checkpoints/hf/hf.h"
#include "checkpoints/result_files.h"
#include "core/error.h"
#include "core/fault.h"

namespace lathe {
namespace {

// A disk that is full for a moment must not cost even a short run.
constexpr double kLeastWait = 3;

}  // namespace

RunSaver::RunSaver(const Model& model, ParameterStore& store, const Optimizer& optimizer, Ranks& ranks,
                   const RunOptions& options, const SaveResult& save, Checkpoint blank)
    : model_(model),
      store_(store),
      optimizer_(optimizer),
      ranks_(ranks),
      options_(options),
      save_(save),
      blank_(std::move(blank)),
      timer_(options.checkpoints.minutes) {}

std::string RunSaver::save_checkpoint(const RunState& state, bool is_ending) {
  if (saved_step == state.step) return "";
  return keep_trying("the checkpoint", is_ending ? seconds_worth_waiting() : 0,
                     [&] { return write_checkpoint(state); });
}

std::string RunSaver::save_best(const BestStep& best, const Validation& found) {
  return keep_trying("the best step", kLeastWait,
                     [&] { return write_weights([&](const Writer& write) { best.write(found, write); }); });
}

std::string RunSaver::save_result(const Path& folder) {
  return keep_trying("the result", seconds_worth_waiting(), [&] {
    return write_weights([&](const Writer& write) {
      publish_result(result_files(folder, model_.adapter != AdapterKind::none), write);
    });
  });
}

std::string RunSaver::write_weights(const std::function<void(const Writer&)>& place) {
  std::string fault;
  store_.on_first_rank(
      [&] { fault = fault_of([&] { place([&](const Path& folder) { save_(store_, folder); }); }); });
  return ranks_.all_gather(fault).front();
}

// With these files a checkpoint loads by itself. An adapter is small, so it is there whole, for PEFT too.
std::string RunSaver::write_checkpoint(const RunState& state) {
  const auto add_files = [&](const Path& folder) {
    return write_weights([&](const Writer& write) {
      if (model_.adapter != AdapterKind::none) return write(folder);
      make_folder(folder / kCheckpointModelFiles);
      save_beside_weights(model_, DType::f32, folder / kCheckpointModelFiles);
    });
  };
  Checkpoint checkpoint = blank_;
  checkpoint.state = state;
  const double start = clock_.seconds(), interval = timer_.interval();
  std::string fault = lathe::save_checkpoint(options_.out, std::move(checkpoint), store_, optimizer_, ranks_,
                                             options_.checkpoints.keep, add_files);
  if (!fault.empty()) {
    timer_.failed(start, clock_.seconds());
    return fault;
  }
  timer_.saved(start, clock_.seconds());
  saved_step = state.step;
  if (timer_.interval() > 1.5 * interval && options_.checkpoints.every == 0) {
    note(fmt::format("a checkpoint took {}, so they are saved every {} unless --save-minutes is given",
                     format_duration(clock_.seconds() - start), format_duration(timer_.interval())));
  }
  return "";
}

// As long as the work at stake took, so that someone has time to make room.
double RunSaver::seconds_worth_waiting() const {
  return std::clamp(timer_.unsaved_seconds(clock_.seconds()), kLeastWait, SaveTimer::kUsualSeconds);
}

std::string RunSaver::keep_trying(const char* what, double seconds,
                                  const std::function<std::string()>& attempt) {
  constexpr double kFirstPause = 0.1, kLongestPause = 20;
  const Stopwatch clock;
  for (double pause = kFirstPause;; pause = std::min({2 * pause, kLongestPause, ranks_.timeout() / 2})) {
    const std::string fault = attempt();
    if (fault.empty()) return "";
    if (ranks_.any(clock.seconds() >= seconds)) return fmt::format("{} was not saved: {}", what, fault);
    if (pause == kFirstPause)
      warn(fmt::format("{} was not saved: {} Trying again for {}.", what, fault, format_duration(seconds)));
    std::this_thread::sleep_for(std::chrono::duration<double>(pause));
  }
}

}  // namespace lathe
