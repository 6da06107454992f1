#include "train/run.h"

#include <cmath>

#include "checkpoints/result_files.h"
#include "checkpoints/save.h"
#include "core/error.h"
#include "core/os/folders.h"
#include "train/checkpoint/room.h"
#include "train/objectives/reference.h"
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
    check_result_folder(out, has_adapter, may_replace || is_half_published(result_files(out, has_adapter)));
}

// A resumed run makes the choices that it made before, if they still fit, so that it rounds as before.
TrainPlan plan_for(const ResumePoint& resume, const Model& model, const DeviceContext& device,
                   const TrainingData& data, const TrainOptions& options, const Graph* reference) {
  const std::optional<ObjectiveSetup>& objective = data.objective;
  const PlanBeside beside = objective && objective->beside ? objective->beside
                            : data.metric                  ? data.metric->plan
                                                           : nullptr;
  const ObjectiveNeeds needs = objective ? objective->needs : ObjectiveNeeds();
  const auto plan_with = [&](const TrainOptions& settings) {
    return plan_training(model.graph(), device, settings, data.longest,
                         objective || data.validates() || !data.test.empty(), {}, beside, needs, reference);
  };
  if (!resume.checkpoint || resume.checkpoint->state.step == 0) return plan_with(options);
  const PlanChoices& before = resume.checkpoint->plan;
  if (before.dtype != name_of(device.compute_dtype))
    warn(fmt::format("the run began in {}, and goes on in {}", before.dtype, name_of(device.compute_dtype)));
  if (std::ssize(resume.checkpoint->checksums) != device.ranks->size() ||
      before.parallelism != device.mesh.parallelism())
    return plan_with(options);
  TrainOptions same = options;
  if (same.max_tokens == 0)
    same.max_tokens = std::max({before.max_tokens, data.longest, needs.longest_group});
  same.recompute = options.recompute.value_or(before.recompute);
  same.zero = options.zero.value_or(before.zero);
  same.cache_budget = before.cache_budget;
  TrainPlan plan = plan_with(same);
  return plan.fits() ? std::move(plan) : plan_with(options);
}

// Twenty times in a run, and at least once an epoch.
int64_t usual_validation_interval(const Schedule& schedule) {
  const double steps = static_cast<double>(schedule.steps());
  return std::max<int64_t>(std::llround(steps / std::max(20.0, schedule.epochs())), 1);
}

void check_validation(const RunOptions& options, const TrainingData& data, bool adapter) {
  if (!data.validates() && (options.train.validate_every > 0 || options.patience > 0)) {
    fail_input("{} needs something to validate on. Add --val-data or --val-split.",
               options.train.validate_every > 0 ? "--val-every" : "--patience");
  }
  if (data.validates() && !options.dry_run && !has_best_step(options.out))
    check_result_folder(best_folder(options.out), adapter, options.overwrite);
}

// The run would replace or remove such a folder, and could then not resume.
void check_start(const Path& start, const Path& out) {
  if (!out.empty() && (is_within(start, best_folder(out)) || is_within(start, out / "checkpoints")))
    fail_input("{}: belongs to the run in --out, which this one would replace. Choose another --out.",
               start.string());
}

}  // namespace

std::string TrainingData::validation_identity() const {
  return objective ? objective->validation_identity : identity_of(validation);
}

void check_input_model(const Path& model, const Path& out) {
  check_start(model, out);
  if (is_same_folder(model, out))
    fail_input("{}: the run reads this model, and its result would replace it. Choose another --out.",
               model.string());
}

void check_output(const RunOptions& options, bool adapter) {
  if (options.dry_run) return;
  if (options.out.empty()) fail_input("name a folder for the result with --out.");
  check_result_folder(options.out, adapter,
                      options.overwrite || has_checkpoint(options.out) ||
                          is_half_published(result_files(options.out, adapter)));
}

RunResult train(DeviceContext& device, const Model& model, const TrainingData& data, const RunOptions& given,
                const std::string& data_summary, const SaveResult& save, const Settings& method) {
  Ranks& ranks = *device.ranks;
  const Schedule schedule(given.train, data.size);
  const bool adapter = model.adapter != AdapterKind::none;
  check_validation(given, data, adapter);
  if (data.metric && data.metric->score) refuse_pipeline(device, "--val-metric", "it needs every layer");
  for (const Path& start : {Path(model.name), given.first_adapter}) check_start(start, given.out);
  RunOptions options = given;
  if (options.patience > 0 && options.train.validate_every == 0)
    options.train.validate_every = usual_validation_interval(schedule);
  Settings settings = settings_of(model, data, options);
  settings.insert(settings.end(), method.begin(), method.end());
  require_agreement(settings, data, device);
  model.check_layout(RankLayout::of(device.mesh),
                     Workload::training);  // now with its adapter and its block formats

  std::optional<FolderLock> lock;
  const auto take_lock = [&] {
    if (ranks.rank() > 0 || lock) return;
    if (!lock.emplace(options.out, kSecondsForLock).is_held())
      fail_input("{}: another run is writing there. Wait for it, or choose another --out.",
                 options.out.string());
  };
  std::error_code ignored;
  const bool found_folder = fs::exists(options.out, ignored);
  if (!options.dry_run) {
    if (found_folder) take_lock();
    check_for_new_result(options.out, options.overwrite || has_checkpoint(options.out));
  }
  ResumePoint resume = find_resume_point(options, settings, model.graph(), schedule.steps(), ranks);
  const std::optional<Graph> reference = data.objective && data.objective->needs_reference
                                             ? std::optional(reference_graph(model))
                                             : std::nullopt;
  TrainPlan plan = plan_for(resume, model, device, data, options.train, reference ? &*reference : nullptr);
  const std::string summary = data_summary + describe(device, model, schedule, plan, options.train);
  require_fit(plan, device);
  if (options.dry_run) return {.report = summary + "\n" + plan.memory.table()};
  note(summary);

  make_folder(options.out);
  take_lock();
  if (!found_folder) check_for_new_result(options.out, options.overwrite);
  if (ranks.rank() == 0) {
    remove_unfinished_files(options.out);
    for (const int64_t step : steps_in(options.out)) remove_unfinished_files(step_folder(options.out, step));
    for (const Path& folder : {options.out, best_folder(options.out)}) {
      if (const FileGroup files = result_files(folder, adapter); !is_half_published(files))
        finish_publishing(files);
    }
    check_room(options, model.parameter_count(true), adapter, data.validates(), ranks.size());
  }
  ranks.barrier();
  if (!resume.is_own) clear_earlier_run(options.out, options.overwrite, ranks);
  if (resume.branches)
    resume.best_from = set_later_steps_aside(options.out, resume.checkpoint->state.step, ranks);
  Session session(device, plan.parameters(), make_source(model.tensors, options.train.seed, device.threads),
                  plan.program.options.sharding.stage);
  const bool replaces_base = ranks.any(is_same_folder(model.name, options.out) ||
                                       is_same_folder(options.first_adapter, options.out));
  TrainingRun run({model, session, data, schedule, options, settings, save, replaces_base}, std::move(plan));
  try {
    return run.run(resume);
  } catch (const std::exception& error) {
    // Messages on their way to or from other ranks use the session's memory, so they have to end first.
    ranks.announce_failure(error.what(), dynamic_cast<const InputError*>(&error) != nullptr);
    throw;
  }
}

}  // namespace lathe
