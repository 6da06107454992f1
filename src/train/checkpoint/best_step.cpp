#include "train/checkpoint/best_step.h"

#include <algorithm>
#include <cmath>
#include <tuple>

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

FileGroup present_best_files(const Path& out) {
  return best_files(out, /*adapter=*/!is_present(best_folder(out) / "model.safetensors"));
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

int64_t best_step_in(const Path& out) {
  if (!has_best_step(out)) return -1;
  const Json record = parse_json_or_null(read_small_file(best_folder(out) / kBestRecord));
  return record.contains("step") && record["step"].is_number_integer() ? record["step"].get<int64_t>() : -1;
}

void remove_best_step(const Path& out) {
  if (!has_best_step(out)) return;
  note(fmt::format("removing {}, the best step of an earlier run", best_folder(out).string()));
  publish(present_best_files(out), [](const Path&) {});
  std::error_code not_empty;
  std::filesystem::remove(best_folder(out), not_empty);
}

void copy_best_step(const Path& from, const Path& to) {
  FileGroup files = present_best_files(from);
  files.folder = best_folder(to);
  publish(files, [&](const Path& staging) {
    for (const Path& name : files.names) {
      if (!is_present(best_folder(from) / name)) continue;
      make_folder((staging / name).parent_path());
      write_file(staging / name, MappedFile(best_folder(from) / name).bytes());
    }
  });
}

void move_best_step(const Path& from, const Path& to) {
  note(fmt::format("the best step so far is set aside in {}", best_folder(to).string()));
  finish_publishing(present_best_files(from));
  make_folder(to);
  std::error_code error;
  std::filesystem::rename(best_folder(from), best_folder(to), error);
  if (error) fail("{}: cannot be moved to {}: {}.", best_folder(from).string(), to.string(), error.message());
}

bool has_blown_up(double first_loss, double loss) {
  return !std::isfinite(loss) || loss > first_loss + std::max(1.0, first_loss / 2);
}

BestStep::BestStep(const Path& out, const TrainingData& data, bool adapter, Ranks& ranks)
    : out_(out),
      adapter_(adapter),
      metric_(data.metric),
      measure_(data.validation_identity() + (metric_ ? " " + metric_->name + metric_->variant : "")) {
  if (!data.validates() || !ranks.any(ranks.rank() == 0 && has_best_step(out))) return;
  if (ranks.rank() == 0) finish_publishing(best_files(out, adapter));
  if (const std::optional<Record> record = read_record(out, ranks)) {
    first_ = record->first;
    best_ = record->best;
    return;
  }
  warn(fmt::format("{} was not chosen by this validation data and metric, and will be replaced",
                   best_folder(out).string()));
}

std::optional<BestStep::Record> BestStep::read_record(const Path& run, Ranks& ranks) const {
  const bool reads = ranks.rank() == 0 && has_best_step(run);
  const std::string text = ranks.all_gather(reads ? read_small_file(best_folder(run) / kBestRecord) : "")[0];
  try {
    const Json record = parse_json_or_null(text);
    if (record.at("version").get<int64_t>() != kBestVersion ||
        record.at("measure").get<std::string>() != measure_)
      return {};
    return Record{validation_in(record.at("first")), validation_in(record)};
  } catch (const Json::exception&) {
    return {};
  }
}

void BestStep::inherit(const Path& source, int64_t step, Ranks& ranks) {
  const std::optional<Record> record = read_record(source, ranks);
  if (!record) return;
  inherited_first_ = record->first;
  if (record->best.step > step) {
    return note(fmt::format("{} holds step {}, so the best step is chosen anew from step {} on",
                            best_folder(source).string(), record->best.step, step));
  }
  if (ranks.rank() == 0) copy_best_step(source, out_);
  first_ = record->first;
  best_ = record->best;
}

bool BestStep::is_better(const Validation& a, const Validation& b) const {
  using Costs = std::tuple<bool, double, double>;
  const auto costs = [&](const Validation& v) {
    const double metric = metric_ && v.metric ? (metric_->higher_is_better ? -*v.metric : *v.metric) : 0;
    if (!std::isfinite(metric + v.loss)) return Costs(true, INFINITY, INFINITY);
    // A ruined model may still score well by chance.
    return Costs(first_ && has_blown_up(first_->loss, v.loss), metric, v.loss);
  };
  return costs(a) < costs(b);
}

void BestStep::write(const Validation& found, const std::function<void(const Path&)>& write_weights) const {
  Json record = json_of(found);
  record.update({{"first", json_of(first_.value_or(inherited_first_.value_or(found)))},
                 {"measure", measure_},
                 {"version", kBestVersion}});
  publish(best_files(out_, adapter_), [&](const Path& folder) {
    write_weights(folder);
    account_for_displaced_files(result_files(best_folder(out_), adapter_), folder, /*overwrite=*/false);
    write_json(folder / kBestRecord, record);
  });
}

void BestStep::record(const Validation& found, bool is_written) {
  if (!first_) first_ = inherited_first_.value_or(found);
  if (is_written) best_ = found;
}

}  // namespace lathe
