// The C++ interface, as lathe/_native/__init__.pyi declares it.
#include "arguments.h"
#include "keywords.h"

namespace lathe::python {
namespace {

using WithoutGil = nb::call_guard<GilRelease>;
using LogitsArray = nb::ndarray<nb::array_api, float, nb::ndim<2>, nb::c_contig>;

void load(api::Model* self, const std::string& name, const nb::dict& options) {
  api::Loading loading;
  api::Hardware hardware;
  loading.options = read_keywords(options, api::OptionsOf::loading, &hardware);
  without_gil([&] { new (self) api::Model(name, loading, hardware, signal_poll()); });
}

api::Tokens encode_chat(const api::Model& model, const std::vector<std::vector<std::string>>& turns) {
  std::vector<api::Message> messages;
  messages.reserve(turns.size());
  for (const std::vector<std::string>& turn : turns) messages.push_back({turn.at(0), turn.at(1)});
  return model.encode_chat(messages);
}

nb::list generate(const api::Model& model, const nb::list& prompts, const nb::dict& options) {
  api::Sampling sampling;
  sampling.options = read_keywords(options, api::OptionsOf::sampling);
  const std::vector<api::Tokens> ids = each_as_tokens(prompts);
  nb::list rows;
  for (const api::Sample& s : without_gil([&] { return model.generate(ids, sampling, signal_poll()); }))
    rows.append(nb::make_tuple(s.index, s.sample, ids[s.index], s.ids, s.text, s.logprobs, s.finish_reason));
  return rows;
}

std::vector<std::vector<float>> score(const api::Model& model, const nb::list& sequences) {
  const std::vector<api::Tokens> ids = each_as_tokens(sequences);
  return without_gil([&] { return model.score(ids, signal_poll()); });
}

void open_cache(api::Cache* self, const api::Model& model, const nb::dict& options) {
  api::CacheSize size;
  const auto read = [&](const std::string& name, int64_t& field) {
    const nb::object value = options[name.c_str()];
    if (!value.is_none() && !nb::try_cast(value, field)) refuse_type(name + " cannot be", value);
  };
  read("sequences", size.sequences);
  read("length", size.length);
  without_gil([&] { new (self) api::Cache(model, size); });
}

LogitsArray extend(const api::Cache& cache, const nb::list& pairs, bool all) {
  std::vector<api::Extension> extensions;
  for (const nb::handle pair : pairs)
    extensions.push_back({nb::cast<api::Sequence&>(pair[0]), tokens_of(pair[1])});
  auto* logits = new api::Logits(without_gil([&] {
    return cache.extend(extensions, all ? api::LogitsOf::all : api::LogitsOf::last, signal_poll());
  }));
  const nb::capsule owner(logits, [](void* owned) noexcept { delete static_cast<api::Logits*>(owned); });
  return {logits->values.data(),
          {static_cast<size_t>(logits->rows), static_cast<size_t>(logits->vocabulary)},
          owner};
}

void open_trainer(api::Trainer* self, const std::string& model, const nb::dict& options) {
  api::Training training;
  api::Hardware hardware;
  training.options = read_keywords(options, api::OptionsOf::trainer, &hardware);
  without_gil([&] { new (self) api::Trainer(model, training, hardware, signal_poll()); });
}

nb::tuple step(const api::Trainer& trainer, const nb::list& rows, std::optional<double> lr) {
  std::vector<api::Example> examples;
  for (const nb::handle row : rows)
    examples.push_back({tokens_of(row[0]), tokens_of(row[1]), nb::cast<double>(row[2])});
  const api::Step done = without_gil([&] { return trainer.step(examples, lr, signal_poll()); });
  return nb::make_tuple(done.loss, done.grad_norm);
}

nb::dict as_dict(const std::map<std::string, api::Estimate>& estimates) {
  nb::dict tuples;
  for (const auto& [name, e] : estimates) tuples[name.c_str()] = nb::make_tuple(e.value, e.low, e.high);
  return tuples;
}

nb::tuple evaluate_from(const std::string& model, const nb::dict& options) {
  api::Evaluation run;
  api::Hardware hardware;
  run.options = read_keywords(options, api::OptionsOf::evaluate, &hardware);
  const api::Evaluated done =
      without_gil([&] { return api::evaluate(model, run, {}, hardware, signal_poll()); });
  return nb::make_tuple(done.rows, as_dict(done.metrics), as_dict(done.base), as_dict(done.difference));
}

// Whatever may wait for a model releases the GIL, as the thread that has the model needs it to poll.
const Bindings kApi([](nb::module_& module) {
  nb::class_<api::Model>(module, "Model")
      .def("__init__", load)
      .def("vocabulary", &api::Model::vocabulary)
      .def(
          "encode",
          [](const api::Model& model, const std::string& text, bool add_special) {
            return model.encode(text, add_special);
          },
          WithoutGil())
      .def("encode_prompt", &api::Model::encode_prompt, WithoutGil())
      .def("encode_chat", encode_chat, WithoutGil())
      .def("decode", [](const api::Model& model, nb::handle ids) { return model.decode(tokens_of(ids)); })
      .def("generate", generate)
      .def("score", score);
  nb::class_<api::Sequence>(module, "Sequence")
      .def("tokens", &api::Sequence::tokens, WithoutGil())
      .def("length", &api::Sequence::length, WithoutGil())
      .def("fork", &api::Sequence::fork, WithoutGil())
      .def("truncate", &api::Sequence::truncate, WithoutGil());
  nb::class_<api::Cache>(module, "Cache")
      .def("__init__", open_cache)
      .def("sequence", &api::Cache::sequence, WithoutGil())
      .def("extend", extend);
  nb::class_<api::Trainer>(module, "Trainer")
      .def("__init__", open_trainer)
      .def("model", &api::Trainer::model)
      .def("step", step, nb::arg("rows"), nb::arg("lr").none())
      .def("save", &api::Trainer::save, WithoutGil());
  module.def("evaluate", evaluate_from);
});

}  // namespace
}  // namespace lathe::python
