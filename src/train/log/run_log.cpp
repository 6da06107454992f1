#include "train/log/run_log.h"

#include <algorithm>
#include <chrono>
#include <cinttypes>
#include <fstream>

#include "core/error.h"
#include "core/json.h"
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

// How this run's event files end. A folder outside `out` may hold those of other runs too.
std::string event_file_suffix(const Path& out, const Path& folder) {
  const std::string home = (fs::canonical(out) / "").string();
  if ((fs::canonical(folder) / "").string().starts_with(home)) return ".lathe";
  return fmt::format(".lathe-{:016x}", hash_text(home));
}

struct EventFileName {
  Path path;
  int64_t start = 0;  // when the run began
};

// Empties the run's event files, and names one that sorts after them. A TensorBoard that is watching the
// folder moves on to that one, but would be stuck if the file it has open were removed.
EventFileName replace_event_files(const Path& out, const Path& folder, bool resumes) {
  make_folder(out);
  make_folder(folder);
  const std::string suffix = event_file_suffix(out, folder);
  auto start = static_cast<int64_t>(now());
  int64_t launch = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename().string();
    int64_t began = 0, number = 0;
    if (!name.ends_with(suffix) ||
        std::sscanf(name.c_str(), "events.out.tfevents.%12" SCNd64 ".%9" SCNd64, &began, &number) != 2)
      continue;
    if (resumes) start = began;
    launch = std::max(launch, number + 1);
    fs::resize_file(entry.path(), 0);
  }
  return {folder / fmt::format("events.out.tfevents.{}.{:06}{}", start, launch, suffix), start};
}

}  // namespace

struct RunLog::State {
  State(const Path& out, const EventFileName& name)
      : metrics_path(out / "metrics.jsonl"),
        curve_path(out / "loss.svg"),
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
    std::ifstream earlier(metrics_path);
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

  Path metrics_path, curve_path;
  std::ofstream metrics;
  EventFile events;
  LossSeries training, validation;
};

RunLog::RunLog(const Path& out, const Path& tensorboard_folder, LogPosition keep) {
  const bool resumes = keep.step > 0 || keep.validated;
  const EventFileName name =
      replace_event_files(out, tensorboard_folder.empty() ? out : tensorboard_folder, resumes);
  state_ = std::make_unique<State>(out, name);
  if (resumes) state_->keep_rows(keep, static_cast<double>(name.start));
  state_->events.flush();
  state_->metrics.open(state_->metrics_path, resumes ? std::ios::app : std::ios::trunc);
  if (!state_->metrics)
    fail_input("{}: cannot write there. Choose another --out.", state_->metrics_path.string());
}

RunLog::~RunLog() = default;

void RunLog::write(const Json& row) {
  if (!(state_->metrics << to_line(row) << std::endl))
    fail("{}: cannot write. Is the disk full?", state_->metrics_path.string());
  state_->show(row, now());
  state_->events.flush();
}

void RunLog::draw_curve() {
  write_file(state_->curve_path, loss_curve_svg(state_->training, state_->validation));
}

}  // namespace lathe
