#include "train/jobs/tuning_job.h"

#include "checkpoints/load.h"
#include "core/error.h"
#include "core/random.h"
#include "graph/passes/adapt.h"
#include "graph/passes/passes.h"
#include "train/jobs/fields.h"
#include "train/jobs/tuned_model.h"
#include "train/jobs/untrained_tokens.h"

namespace lathe {
namespace {

uint64_t hash_of_trained_names(const Graph& graph) {
  uint64_t hash = 0;
  for (const Parameter& parameter : graph.parameters) {
    for (const Piece& piece : parameter.pieces)
      hash = parameter.trained ? random_bits(hash, hash_text(piece.name)) : hash;
  }
  return hash;
}

// An objective compares log-probabilities with those of a reference or a sampler, which dropout would blur.
void prepare_for_objective(Model& model, FinetuneOptions& options) {
  remove_dropout(model.graph());
  if (options.method == Method::lora && options.given.contains("--lora-dropout"))
    set_lora_dropout(model.graph(), static_cast<float>(options.lora.dropout));
  TrainOptions& train = options.run.train;
  if (!train.warmup && !train.warmup_samples && !train.warmup_fraction) train.warmup = 0;
}

}  // namespace

FinetuneOptions post_training_defaults() {
  FinetuneOptions options;
  options.run.train.decay = Decay::linear;
  return options;
}

RunResult run_tuning_job(DeviceContext& device, FinetuneOptions options, const TuningJob& job) {
  if (options.model.empty() && options.start.adapter.empty())
    fail_input("--model is required, unless --adapter names its base.");
  const bool adapts = options.method != Method::full;
  check_method(options.method, options.quantize);
  check_output(options.run, adapts);
  options.run.started = start_time(options.run, *device.ranks);
  options.run.first_adapter = options.start.adapter;

  // The data is read before the weights are fetched, so that a fault in it shows at once.
  AdapterExtras extras;
  const bool has_rate = options.run.train.learning_rate.has_value();
  Model model = open_for_tuning(options, extras);
  model.check_layout(RankLayout::of(device.mesh), Workload::training);
  // The graph gets its adapter only after the weights are fetched.
  if (device.mesh.tensor().size() > 1 &&
      (options.method == Method::adapter || options.method == Method::adapter_v2))
    fail_input("LLaMA-Adapter cannot run with --tensor-parallel. Use --method lora, or --zero 3.");
  if (!has_rate) options.run.train.learning_rate = job.default_rate(options.method);
  const JobData loaded = job.load(model, options);

  load_weights(model);
  const bool lora = options.method == Method::lora;
  if (adapts && loaded.examples) warn_of_untrained_tokens(model, *loaded.examples, extras, lora);
  if (loaded.data.objective || job.add_teacher) prepare_for_objective(model, options);
  // The trainer has to score a sample with the frequencies that it was decoded with.
  if (loaded.trains_on_samples) fix_rope_frequencies(model.graph(), loaded.data.longest);
  make_trainable(model, options, extras);

  Settings method = job_settings(options, extras);
  method.insert(method.end(), loaded.settings.begin(), loaded.settings.end());
  if (lora)
    method.push_back({"[the list of --lora-targets]", std::to_string(hash_of_trained_names(model.graph()))});
  const auto save = [&](const ParameterReader& read, const Path& folder) {
    save_result(options, model, extras, read, folder);
  };
  const std::optional<Model> taught = job.add_teacher ? std::optional(job.add_teacher(model)) : std::nullopt;
  return train(device, taught ? *taught : model, loaded.data, options.run, loaded.summary, save, method);
}

}  // namespace lathe
