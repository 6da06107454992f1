#include "train/checkpoint/best_step.h"

#include <cmath>

#include "checkpoints/result_files.h"
#include "core/error.h"
#include "core/json.h"
#include "core/limits.h"
#include "core/progress.h"
#include "formats/repository_files.h"

namespace lathe {
namespace {

constexpr const char* kBestRecord = "best.json";
constexpr int64_t kBestVersion = 1;

FileGroup best_files(const Path& out, bool adapter) {
  FileGroup files = result_files(best_folder(out), adapter);
  files.names.emplace_back(kBestRecord);
  return files;
}

Json json_of(const Validation& validation) {
  Json json{{"step", validation.step}, {"val_loss", validation.loss}};
  if (validation.metric) json["val_metric"] = *validation.metric;
  return json;
}

Validation validation_in(const Json& json) {
  const auto number = [&](const char* key) {
    return json.at(key).is_null() ? NAN : json.at(key).get<double>();
  };
  return {json.at("step").get<int64_t>(), number("val_loss"),
          json.contains("val_metric") ? std::optional(number("val_metric")) : std::nullopt};
}

}  // namespace

Path best_folder(const Path& out) { return out / "best"; }

bool has_best_step(const Path& out) { return is_present(best_folder(out) / kBestRecord); }

void remove_best_step(const Path& out) {
  if (!has_best_step(out)) return;
  note(fmt::format("removing {}, the best step of an earlier run", best_folder(out).string()));
  publish(best_files(out, !is_present(best_folder(out) / "model.safetensors")), [](const Path&) {});
  std::error_code not_empty;
  std::filesystem::remove(best_folder(out), not_empty);
}

BestStep::BestStep(const Path& out, const TrainingData& data, bool adapter, Ranks& ranks)
    : out_(out),
      adapter_(adapter),
      metric_(data.metric),
      measure_(identity_of(data.validation) + (metric_ ? " " + metric_->name : "")) {
  const Path file = best_folder(out) / kBestRecord;
  const std::string text =
      ranks.all_gather(ranks.rank() == 0 && is_present(file) ? read_small_file(file) : "")[0];
  if (text.empty() || data.validation.empty()) return;
  if (ranks.rank() == 0) finish_publishing(best_files(out, adapter));
  try {
    const Json record = parse_json_or_null(text);
    if (record.at("version").get<int64_t>() == kBestVersion &&
        record.at("measure").get<std::string>() == measure_) {
      first_ = validation_in(record.at("first"));
      best_ = validation_in(record);
      return;
    }
  } catch (const Json::exception&) {
    first_.reset();
  }
  warn(fmt::format("{} was not chosen by this validation data and metric, and will be replaced",
                   best_folder(out).string()));
}

bool BestStep::is_better(const Validation& a, const Validation& b) const {
  const auto costs = [&](const Validation& v) {
    const double metric = metric_ && v.metric ? (metric_->higher_is_better ? -*v.metric : *v.metric) : 0;
    return std::isnan(metric + v.loss) ? std::pair<double, double>(INFINITY, INFINITY)
                                       : std::pair(metric, v.loss);
  };
  return costs(a) < costs(b);
}

void BestStep::write(const Validation& found, const std::function<void(const Path&)>& write_weights) const {
  Json record = json_of(found);
  record.update(
      {{"first", json_of(first_.value_or(found))}, {"measure", measure_}, {"version", kBestVersion}});
  publish(best_files(out_, adapter_), [&](const Path& folder) {
    write_weights(folder);
    write_json(folder / kBestRecord, record);
  });
}

void BestStep::record(const Validation& found, bool is_written) {
  if (!first_) first_ = found;
  if (is_written) best_ = found;
}

}  // namespace lathe
