#include "train/log/run_log.h"

#include <algorithm>
#include <chrono>
#include <cinttypes>
#include <fstream>

#include "core/fault.h"
#include "core/json.h"
#include "core/os/append_file.h"
#include "core/progress.h"
#include "core/random.h"
#include "formats/tensorboard.h"
#include "train/log/loss_curve.h"

namespace lathe {
namespace {

namespace fs = std::filesystem;

double now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

bool is_kept(const Json& row, LogPosition keep) {
  if (!row.is_object() || !row.contains("step") || !row["step"].is_number_integer()) return false;
  const auto step = row["step"].get<int64_t>();
  const bool is_validation = row.contains("val_loss") || row.contains("test_loss");
  return step < keep.step || (step == keep.step && (keep.validated || !is_validation));
}

void warn_if_it_fails(const std::function<void()>& write) {
  if (const std::string fault = fault_of(write); !fault.empty()) warn(fault + " The run goes on.");
}

// How this run's event files end. A folder outside `out` may hold those of other runs too.
std::string event_file_suffix(const Path& out, const Path& folder) {
  const std::string home = (fs::weakly_canonical(out) / "").string();
  if ((fs::weakly_canonical(folder) / "").string().starts_with(home)) return ".lathe";
  return fmt::format(".lathe-{:016x}", hash_text(home));
}

struct EventFileName {
  Path path;
  int64_t start = 0;  // when the run began
};

// Empties the run's event files, and names one that sorts after them. A TensorBoard that is watching the
// folder moves on to that one, but would be stuck if the file it has open were removed.
EventFileName replace_event_files(const Path& out, const Path& folder, bool resumes) {
  warn_if_it_fails([&] {
    make_folder(out);
    make_folder(folder);
  });
  std::error_code ignored;
  const std::string suffix = event_file_suffix(out, folder);
  auto start = static_cast<int64_t>(now());
  int64_t launch = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename().string();
    int64_t began = 0, number = 0;
    if (!name.ends_with(suffix) ||
        std::sscanf(name.c_str(), "events.out.tfevents.%12" SCNd64 ".%9" SCNd64, &began, &number) != 2)
      continue;
    if (resumes) start = began;
    launch = std::max(launch, number + 1);
    fs::resize_file(entry.path(), 0, ignored);
  }
  return {folder / fmt::format("events.out.tfevents.{}.{:06}{}", start, launch, suffix), start};
}

}  // namespace

struct RunLog::State {
  State(const Path& out, const EventFileName& name, bool resumes)
      : metrics_path(out / "metrics.jsonl"),
        curve_path(out / "loss.svg"),
        metrics(metrics_path, resumes),
        events(name.path, static_cast<double>(name.start)) {}

  void show(const Json& row, double time) {
    const auto step = row.at("step").get<int64_t>();
    std::vector<std::pair<std::string, float>> scalars;
    for (const auto& member : row.items()) {
      if (member.key() == "step" || !member.value().is_number()) continue;
      const auto value = member.value().get<double>();
      if (!std::isfinite(value)) continue;  // as its null will be after a resume
      scalars.emplace_back(member.key(), static_cast<float>(value));
      if (member.key() == "loss") training.add(step, value);
      if (member.key() == "val_loss") validation.add(step, value);
    }
    events.add(step, time, scalars);
  }

  // Rows do not say when they were written, so their times are `time` plus the seconds of the steps so far.
  void keep_rows(LogPosition keep, double time) {
    constexpr size_t kBlockBytes = 1 << 20;
    AtomicFile kept(metrics_path);
    std::ifstream earlier;
    if (fs::is_regular_file(metrics_path)) earlier.open(metrics_path);
    std::string block;
    for (std::string line; std::getline(earlier, line);) {
      const Json row = parse_json_or_null(line);
      if (!is_kept(row, keep)) continue;
      if (row.contains("seconds") && row["seconds"].is_number()) time += row["seconds"].get<double>();
      show(row, time);
      block += line + "\n";
      if (block.size() >= kBlockBytes) kept.write(std::exchange(block, {}));
    }
    kept.write(block);
    kept.commit();
  }

  void flush() {
    metrics.flush();
    events.flush();
  }

  Path metrics_path, curve_path;
  AppendFile metrics;
  EventFile events;
  LossSeries training, validation;
};

RunLog::RunLog(const Path& out, const Path& tensorboard_folder, LogPosition keep) {
  const bool resumes = keep.step > 0 || keep.validated;
  const EventFileName name =
      replace_event_files(out, tensorboard_folder.empty() ? out : tensorboard_folder, resumes);
  state_ = std::make_unique<State>(out, name, resumes);
  if (resumes) warn_if_it_fails([&] { state_->keep_rows(keep, static_cast<double>(name.start)); });
  state_->flush();
}

RunLog::~RunLog() = default;

void RunLog::write(const Json& row) {
  state_->metrics.add(to_line(row) + "\n");
  state_->show(row, now());
  state_->flush();
}

void RunLog::draw_curve(std::optional<int64_t> best_step) {
  state_->flush();
  warn_if_it_fails([&] {
    write_file(state_->curve_path, loss_curve_svg(state_->training, state_->validation, best_step));
  });
}

}  // namespace lathe
