// The calls that run a whole training job, as lathe/_native/__init__.pyi declares them.
#include <nanobind/stl/map.h>

#include "arguments.h"
#include "keywords.h"

namespace lathe::python {
namespace {

nb::tuple as_tuple(const api::Finetuned& done) {
  return nb::make_tuple(done.steps, done.loss, done.val_loss, done.test_loss, done.stopped_early, done.report,
                        done.val_metric, done.best_step, done.best_val_loss, done.best_val_metric,
                        done.out_of_patience, done.got_worse);
}

template <auto Job, api::OptionsOf Part>
nb::tuple tune_from(const std::string& model, const nb::dict& options) {
  api::Finetuning run;
  api::Hardware hardware;
  run.options = read_keywords(options, Part, &hardware);
  return as_tuple(without_gil([&] { return Job(model, run, {}, hardware, signal_poll()); }));
}

nb::tuple pretrain_from(const nb::dict& options) {
  api::Pretraining run;
  api::Hardware hardware;
  run.options = read_keywords(options, api::OptionsOf::pretrain, &hardware);
  return as_tuple(without_gil([&] { return api::pretrain(run, hardware, signal_poll()); }));
}

// `call` is RewardRunner.__call__ of lathe/_rewards.py.
std::vector<std::optional<double>> call_reward(nb::handle call, size_t index, api::RewardBatch& batch) {
  using Texts = std::map<std::string, std::string>;
  const nb::gil_scoped_acquire gil;
  nb::list samples;
  for (const api::Rollout& sample : batch.samples)
    samples.append(nb::make_tuple(sample.row, sample.text, sample.ids));
  const nb::object result = call(index, samples, batch.steps_done, batch.steps, batch.timeout);
  if (nb::isinstance<nb::str>(result)) throw Error(nb::cast<std::string>(result));
  batch.metrics = nb::cast<std::map<std::string, double>>(result[1]);
  for (size_t i = 0; i < batch.samples.size(); ++i) {
    for (const auto& [name, text] : nb::cast<Texts>(result[2][i])) batch.samples[i].notes[name] = text;
  }
  return nb::cast<std::vector<std::optional<double>>>(result[0]);
}

nb::tuple grpo_from(const std::string& model, const nb::dict& options, const std::vector<std::string>& names,
                    nb::handle call) {
  api::Finetuning run;
  api::Hardware hardware;
  run.options = read_keywords(options, api::OptionsOf::grpo, &hardware);
  std::vector<api::Reward> rewards;
  rewards.reserve(names.size());
  for (size_t index = 0; index < names.size(); ++index) {
    rewards.push_back(
        {.name = names[index],
         .score = [call, index](api::RewardBatch& batch) { return call_reward(call, index, batch); },
         .on_calling_thread = true});
  }
  return as_tuple(without_gil([&] { return api::grpo(model, run, rewards, {}, hardware, signal_poll()); }));
}

const Bindings kJobs([](nb::module_& module) {
  module.def("finetune", tune_from<api::finetune, api::OptionsOf::finetune>);
  module.def("pretrain", pretrain_from);
  module.def("dpo", tune_from<api::dpo, api::OptionsOf::dpo>);
  module.def("kto", tune_from<api::kto, api::OptionsOf::kto>);
  module.def("grpo", grpo_from);
  module.def("distill", tune_from<api::distill, api::OptionsOf::distill>);
});

}  // namespace
}  // namespace lathe::python
