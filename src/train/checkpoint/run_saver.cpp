#include "train/checkpoint/run_saver.h"

#include <thread>

#include "checkpoints/hf/hf.h"
#include "checkpoints/result_files.h"
#include "core/error.h"
#include "core/fault.h"
#include "core/os/folders.h"
#include "core/random.h"
#include "runtime/parameters/resharder.h"

namespace lathe {
namespace {

// A disk that is full for a moment must not cost even a short run.
constexpr double kLeastWait = 3;

}  // namespace

RunSaver::RunSaver(const Model& model, ParameterStore& store, const Optimizer& optimizer, const Mesh& mesh,
                   const RunOptions& options, const SaveResult& save, Checkpoint blank)
    : model_(model),
      store_(store),
      optimizer_(optimizer),
      mesh_(mesh),
      ranks_(mesh.all()),
      options_(options),
      save_(save),
      blank_(std::move(blank)),
      timer_(options.checkpoints.minutes) {}

bool RunSaver::is_due(double share_done) {
  const double now = clock_.seconds(), end = now / share_done;
  if (timer_.lacks_cost() && timer_.is_due(now, end)) {
    timer_.expect_cost(estimate_cost());
    note_longer_interval(SaveTimer::kUsualSeconds);
  }
  return timer_.is_due(now, end);
}

// Times a sample of this rank's shard, if that is large enough to be slow.
double RunSaver::estimate_cost() const {
  constexpr int64_t kSampleBytes = 32 << 20;
  const int64_t bytes = 12 * model_.parameter_count(/*trained_only=*/true) / ranks_.size();
  if (bytes < 4 * kSampleBytes) return 0;
  std::vector<uint64_t> sample(kSampleBytes / 8);  // random, as some file systems compress
  for (size_t i = 0; i < sample.size(); ++i) sample[i] = random_bits(0, i);
  const Path file = options_.out / fmt::format("sample.0-{}{}", ranks_.rank(), kUnfinishedEnding);
  const Stopwatch clock;
  const std::string fault = fault_of([&] {
    write_file(file, {reinterpret_cast<const char*>(sample.data()), kSampleBytes});
  });
  const double seconds = fault.empty() ? clock.seconds() : 0;
  std::error_code ignored;
  std::filesystem::remove(file, ignored);
  return seconds * static_cast<double>(bytes) / kSampleBytes;
}

void RunSaver::note_longer_interval(double before) const {
  if (timer_.interval() <= 1.5 * before || options_.checkpoints.every > 0) return;
  note(fmt::format("checkpoints are slow to write here, so they are {} apart. --save-minutes sets that",
                   format_duration(timer_.interval())));
}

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
      publish_result(result_files(folder, model_.adapter != AdapterKind::none), write, options_.overwrite);
    });
  });
}

std::string RunSaver::write_weights(const std::function<void(const Writer&)>& place) {
  std::string fault;
  Resharder(store_, mesh_).on_first_rank([&](const ParameterReader& read) {
    fault = fault_of([&] { place([&](const Path& folder) { save_(read, folder); }); });
  });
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
  std::string fault = lathe::save_checkpoint(options_.out, std::move(checkpoint), store_, optimizer_, mesh_,
                                             options_.checkpoints.keep, add_files);
  if (!fault.empty()) {
    timer_.failed(start, clock_.seconds());
    return fault;
  }
  timer_.saved(start, clock_.seconds());
  saved_step = state.step;
  note_longer_interval(interval);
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
