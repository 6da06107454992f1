#include "train/jobs/finetune.h"

#include "checkpoints/load.h"
#include "core/error.h"
#include "core/random.h"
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

}  // namespace

RunResult finetune(DeviceContext& device, FinetuneOptions options) {
  if (options.model.empty() && options.start.adapter.empty())
    fail_input("--model is required, unless --adapter names its base.");
  const bool adapts = options.method != Method::full;
  check_method(options.method, options.quantize);
  check_output(options.run, adapts);
  options.run.started = start_time(options.run, *device.ranks);
  options.run.first_adapter = options.start.adapter;

  // The data is read before the weights are fetched, so that a fault in it shows at once.
  AdapterExtras extras;
  Model model = open_for_tuning(options, extras);
  const FinetuningData loaded = load_finetuning_data(options.sources, model, options.run, device.threads);

  load_weights(model);
  const bool lora = options.method == Method::lora;
  if (adapts) warn_of_untrained_tokens(model, *loaded.examples, extras, lora);
  make_trainable(model, options, extras);

  Settings method = job_settings(options, extras);
  if (lora)
    method.push_back({"[the list of --lora-targets]", std::to_string(hash_of_trained_names(model.graph()))});
  const auto save = [&](const ParameterStore& store, const Path& folder) {
    save_result(options, model, extras, store, folder);
  };
  return train(device, model, loaded.data, options.run, loaded.summary, save, method);
}

}  // namespace lathe
