#include "train/run.h"

#include <ctime>

#include "checkpoints/save.h"
#include "core/error.h"
#include "core/os/folders.h"
#include "train/training_run.h"

namespace lathe {
namespace {

namespace fs = std::filesystem;

// The ranks of a launch that was killed may take a moment to go.
constexpr double kSecondsForLock = 10;

std::string describe(const DeviceContext& device, const Model& model, const Schedule& schedule,
                     const TrainPlan& plan, const TrainOptions& options) {
  return fmt::format(
      "model: {}, {} parameters, {} trained\ndevice: {}\nrun: steps {}, batch {}, epochs {:.3g}, peak "
      "learning rate {:g}\nplan: {}, {} of memory",
      model.name, format_count(model.parameter_count()), format_count(model.parameter_count(true)),
      device.description(), format_count(schedule.steps()), options.batch, schedule.epochs(),
      options.learning_rate.value(), plan.summary(), format_bytes(plan.memory.total()));
}

// Another run may have finished in that folder while this one read its data or waited for the lock.
void check_for_new_result(const Path& out, bool may_replace) {
  std::error_code ignored;
  const bool has_adapter = fs::exists(out / "adapter_model.safetensors", ignored);
  if (has_adapter || fs::exists(out / "model.safetensors", ignored))
    check_result_folder(out, has_adapter, may_replace);
}

// A resumed run makes the choices that it made before, if they still fit, so that it rounds as before.
TrainPlan plan_for(const ResumePoint& resume, const Model& model, const DeviceContext& device,
                   const TrainingData& data, const TrainOptions& options) {
  const auto plan_with = [&](const TrainOptions& settings) {
    return plan_training(model.graph(), device, settings, data.longest,
                         !data.validation.empty() || !data.test.empty(), {},
                         data.metric ? data.metric->plan : nullptr);
  };
  if (!resume.checkpoint || resume.checkpoint->state.step == 0) return plan_with(options);
  const PlanChoices& before = resume.checkpoint->plan;
  if (before.dtype != name_of(device.compute_dtype))
    warn(fmt::format("the run began in {}, and goes on in {}", before.dtype, name_of(device.compute_dtype)));
  if (std::ssize(resume.checkpoint->checksums) != device.ranks->size()) return plan_with(options);
  TrainOptions same = options;
  if (same.max_tokens == 0) same.max_tokens = std::max(before.max_tokens, data.longest);
  same.recompute = options.recompute.value_or(before.recompute);
  same.zero = options.zero.value_or(before.zero);
  TrainPlan plan = plan_with(same);
  return plan.fits() ? std::move(plan) : plan_with(options);
}

BatchSource dataset_source(const TrainingData& data, const Schedule& schedule) {
  return {[&](int64_t step) {
    const std::vector<SampleIndex> samples = schedule.examples_of(step);
    return StepBatch{std::ssize(samples), [&data, samples](int64_t index) { return data.at(samples[index]); },
                     data.is_uneven};
  }};
}

}  // namespace

void check_output(const RunOptions& options, bool adapter) {
  if (options.dry_run) return;
  if (options.out.empty()) fail_input("name a folder for the result with --out.");
  check_result_folder(options.out, adapter, options.overwrite || has_checkpoint(options.out));
}

int64_t start_time(const RunOptions&, Ranks& ranks) {
  return static_cast<int64_t>(ranks.min(static_cast<double>(std::time(nullptr))));
}

RunResult train(DeviceContext& device, const Model& model, const TrainingData& data,
                const RunOptions& options, const std::string& data_summary, const SaveResult& save,
                const Settings& method) {
  Ranks& ranks = *device.ranks;
  const Schedule schedule(options.train, data.size);
  if (data.validation.empty() && options.train.validate_every > 0)
    fail_input("--val-every needs something to validate on. Add --val-data or --val-split.");
  Settings settings = settings_of(model, data, options);
  settings.insert(settings.end(), method.begin(), method.end());
  require_agreement(settings, data, device);

  std::optional<FolderLock> lock;
  const auto take_lock = [&] {
    if (ranks.rank() > 0 || lock) return;
    if (!lock.emplace(options.out, kSecondsForLock).is_held())
      fail_input("{}: another run is writing there. Wait for it, or choose another --out.",
                 options.out.string());
  };
  std::error_code ignored;
  const bool found_folder = fs::exists(options.out, ignored);
  ResumePoint resume;
  if (!options.dry_run) {
    if (found_folder) take_lock();
    check_for_new_result(options.out, options.overwrite || has_checkpoint(options.out));
    resume = find_resume_point(options, settings, model.graph(), ranks);
  }
  TrainPlan plan = plan_for(resume, model, device, data, options.train);
  const std::string summary = data_summary + describe(device, model, schedule, plan, options.train);
  require_fit(plan, device);
  if (options.dry_run) return {.report = summary + "\n" + plan.memory.table()};
  note(summary);

  make_folder(options.out);
  take_lock();
  if (!found_folder) check_for_new_result(options.out, options.overwrite);
  ranks.barrier();
  if (ranks.rank() == 0) remove_unfinished_files(options.out);
  if (!resume.is_own) remove_checkpoints(options.out);
  Session session = model.make_session(device, options.train.seed, plan.program.options.sharding.stage);
  const BatchSource source = dataset_source(data, schedule);
  const bool replaces_base = ranks.any(is_same_folder(model.name, options.out));
  TrainingRun run({session, source, data, schedule, options, settings, replaces_base}, std::move(plan));
  try {
    return run.run(resume, save);
  } catch (const std::exception& error) {
    // Messages on their way to or from other ranks use the session's memory, so they have to end first.
    ranks.announce_failure(error.what(), dynamic_cast<const InputError*>(&error) != nullptr);
    throw;
  }
}

}  // namespace lathe
