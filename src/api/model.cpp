#include "lathe/model.h"

#include <algorithm>

#include "api/engine.h"
#include "api/options.h"
#include "checkpoints/load.h"
#include "core/interruption.h"
#include "core/json.h"
#include "data/examples/prompts.h"
#include "text/utf8.h"

namespace lathe::api {
namespace {

void check_utf8(std::string_view text) {
  if (find_invalid_utf8(text)) fail_input("the text is not valid UTF-8. Convert it first.");
}

// The most positions that one of `sequences` takes, where its last `unused` tokens take none.
int64_t check_all(const lathe::Model& model, const std::vector<Tokens>& sequences, const char* kind,
                  int64_t unused) {
  int64_t longest = 0;
  for (size_t i = 0; i < sequences.size(); ++i) {
    const std::string where = fmt::format("{} {}", kind, i);
    if (sequences[i].empty()) fail_input("{} is empty. Give it at least one token.", where);
    model.check_ids(sequences[i], where);
    model.check_length(std::ssize(sequences[i]) - unused, where);
    longest = std::max(longest, std::ssize(sequences[i]) - unused);
  }
  return longest;
}

}  // namespace

Model::Model(const std::string& name, const Loading& loading, const Hardware& hardware, const Poll& poll) {
  const ModelChoice choice = model_choice(name, loading);
  const InterruptionScope downloads(poll);
  DecodePlan smallest;
  engine_ = std::make_shared<Engine>(hardware, 0, [&](const DeviceContext& device) {
    lathe::Model model = load_with_adapter(choice);
    smallest = plan_decoding(model, device, {.sequences = 1, .length = 1});
    require_fit(smallest.memory, *device.backend, "Try quantize, or a smaller model.");
    return model;
  });
  // Now, so that later plans see the memory that is left.
  engine_->store.provide_for(smallest.program);
  engine_->store.refresh();
}

Model::Model(std::shared_ptr<Engine> engine) : engine_(std::move(engine)) {}

int64_t Model::vocabulary() const { return engine_->model.architecture.vocabulary(); }

Tokens Model::encode(std::string_view text, bool add_special) const {
  check_utf8(text);
  return engine_->model.required_text().tokenizer->encode(text, add_special).ids;
}

Tokens Model::encode_prompt(const std::string& prompt) const {
  check_utf8(prompt);
  return lathe::encode_prompt(prompt, engine_->model.required_text());
}

Tokens Model::encode_chat(const std::vector<Message>& messages) const {
  Json list = Json::array();
  for (const Message& message : messages) {
    check_utf8(message.content);
    list.push_back({{"role", message.role}, {"content", message.content}});
  }
  return lathe::encode_chat(list, engine_->model.required_text());
}

std::string Model::decode(const Tokens& ids) const {
  engine_->model.check_ids(ids, "the list to decode");
  return engine_->model.required_text().tokenizer->decode(ids);
}

std::vector<Sample> Model::generate(const std::vector<Tokens>& prompts, const Sampling& sampling,
                                    const Poll& poll) const {
  const lathe::Model& model = engine_->model;
  Request request;
  request.sampling = sampling_options(sampling);
  request.samples = sampling.n;
  request.starts_text = model.text.chat.has_value();
  if (!sampling.stop.empty()) model.required_text();
  const int64_t longest = check_all(model, prompts, "prompt", 0);
  std::vector<Sample> samples(prompts.size() * sampling.n);
  if (samples.empty()) return samples;

  const Engine::Lock lock(*engine_, poll);
  Generator& generator =
      engine_->generator(std::ssize(samples), longest + sampling.max_new_tokens - 1, sampling.batch);
  try {
    for (int64_t index = 0; index < std::ssize(prompts); ++index) {
      request.prompt = prompts[index];
      request.index = index;
      request.on_token = [&, index](const lathe::Sample& s, std::string_view) {
        if (s.finish == Finish::running) return;
        samples[index * sampling.n + s.number] = {
            index, s.number, s.ids, s.log_probs, s.text, s.finish == Finish::stop ? "stop" : "length"};
      };
      generator.submit(request);
    }
    while (generator.step()) {
      if (poll) poll();
    }
  } catch (...) {
    engine_->drop_generator();
    throw;
  }
  return samples;
}

std::vector<std::vector<float>> Model::score(const std::vector<Tokens>& sequences, const Poll& poll) const {
  const int64_t longest = check_all(engine_->model, sequences, "sequence", 1);
  const Engine::Lock lock(*engine_, poll);
  Scorer& scorer = engine_->scorer(longest);
  std::vector<std::vector<float>> log_probs;
  // Enough at a time to pack well, and little enough to stop soon when asked.
  const int64_t chunk_tokens = 2 * engine_->device.backend->full_speed_tokens();
  for (size_t first = 0, end = 0; first < sequences.size(); first = end) {
    for (int64_t tokens = 0; end < sequences.size() && tokens < chunk_tokens; ++end)
      tokens += std::ssize(sequences[end]);
    for (std::vector<float>& row : scorer.score(std::span(sequences).subspan(first, end - first)))
      log_probs.push_back(std::move(row));
    if (poll) poll();
  }
  return log_probs;
}

}  // namespace lathe::api
