#include "lathe/training.h"

#include "api/job.h"
#include "api/options.h"
#include "api/shared_session.h"
#include "checkpoints/load.h"
#include "checkpoints/result_files.h"
#include "core/interruption.h"
#include "train/checkpoint/checkpoint.h"
#include "train/jobs/tuned_model.h"
#include "train/loop.h"

namespace lathe::api {
namespace {

// A step may have any number of examples. This only bounds those in one micro-batch.
constexpr int64_t kExamplesAtOnce = 256;

lathe::Example joined(const Example& example, const lathe::Model& model, int64_t max_length, size_t index) {
  const std::string where = fmt::format("example {}", index);
  if (example.prompt.empty() || example.completion.empty())
    fail_input("{} has an empty prompt or completion. Give each at least one token.", where);
  in_range(where + ": weight", example.weight, -1e9, 1e9);
  lathe::Example whole{example.prompt, std::vector<bool>(example.prompt.size(), false)};
  whole.ids.insert(whole.ids.end(), example.completion.begin(), example.completion.end());
  whole.trained.resize(whole.ids.size(), true);
  model.check_ids(whole.ids, where);
  if (std::ssize(whole.ids) > max_length)
    fail_input("{} has {} tokens, and max_length is {}. Raise that.", where, whole.ids.size(), max_length);
  return whole;
}

}  // namespace

Finetuned finetune(const std::string& model, const Finetuning& run, const Training& training,
                   const Hardware& hardware, const Poll& poll) {
  OptionTable table(OptionsOf::finetune);
  FinetuneOptions& o = set_job_options(table, model, training, run);
  return run_job(
      o.run, [&](DeviceContext& device) { return lathe::finetune(device, o); }, hardware, poll);
}

Pretrained pretrain(const Pretraining& run, const Hardware& hardware, const Poll& poll) {
  PretrainOptions o = pretrain_options(run);
  return run_job(
      o.run, [&](DeviceContext& device) { return lathe::pretrain(device, o); }, hardware, poll);
}

struct Trainer::State {
  FinetuneOptions options;
  AdapterExtras extras;
  std::shared_ptr<SharedSession> shared;
  std::optional<lathe::Trainer> trainer;
  int64_t steps = 0;
};

Trainer::Trainer(const std::string& model, const Training& training, const Hardware& hardware,
                 const Poll& poll)
    : state_(std::make_shared<State>()) {
  FinetuneOptions& o = state_->options = trainer_options(model, training);
  o.run.train.batch = kExamplesAtOnce;
  const InterruptionScope downloads(poll);
  std::optional<TrainPlan> plan;
  state_->shared =
      std::make_shared<SharedSession>(hardware, o.run.train.seed, [&](const DeviceContext& device) {
        lathe::Model loaded = open_for_tuning(o, state_->extras);
        load_weights(loaded);
        o.sources.max_length = length_for(loaded, o.sources.max_length, "max_length");
        make_trainable(loaded, o, state_->extras);
        plan = plan_training(loaded.graph(), device, o.run.train, o.sources.max_length - 1, false);
        require_fit(*plan, device);
        return loaded;
      });
  state_->trainer.emplace(state_->shared->session, std::move(*plan), o.run.train);
}

Model Trainer::model() const { return Model(state_->shared); }

Step Trainer::step(const std::vector<Example>& examples, std::optional<double> lr, const Poll& poll) const {
  const FinetuneOptions& options = state_->options;
  const double rate = in_range("lr", lr, 0, 1e9).value_or(*options.run.train.learning_rate);
  if (examples.empty()) fail_input("a step needs at least one example.");
  std::vector<lathe::Example> whole;
  std::vector<double> weights;
  for (size_t i = 0; i < examples.size(); ++i) {
    whole.push_back(joined(examples[i], state_->shared->model, options.sources.max_length, i));
    weights.push_back(examples[i].weight);
  }

  const SharedSession::Lock lock(*state_->shared, poll);
  const StepResult result =
      run_one_step(*state_->trainer, batch_of_examples(whole, std::move(weights)), ++state_->steps, rate);
  return {result.loss, result.gradient_norm};
}

void Trainer::save(const std::filesystem::path& folder, bool overwrite) const {
  if (has_checkpoint(folder))
    fail_input(
        "{}: holds the checkpoints of a run, which would not match these weights. Choose another folder.",
        folder.string());
  check_output({.out = folder, .overwrite = overwrite}, state_->options.method != Method::full);
  SharedSession& shared = *state_->shared;
  const SharedSession::Lock lock(shared);
  publish_result(result_files(folder, shared.model.adapter != AdapterKind::none), [&](const Path& staging) {
    save_result(state_->options, shared.model, state_->extras, read_weights(shared.session.store()), staging);
  });
}

}  // namespace lathe::api
