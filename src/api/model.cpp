#include "lathe/model.h"

#include <algorithm>

#include "api/options.h"
#include "api/shared_session.h"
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
  shared_ = std::make_shared<SharedSession>(hardware, 0, [&](const DeviceContext& device) {
    lathe::Model model = load_with_adapter(choice);
    smallest = plan_decoding(model, device, {.sequences = 1, .length = 1});
    require_fit(smallest.memory, *device.backend, "Try quantize, or a smaller model.");
    return model;
  });
  // Now, so that later plans see the memory that is left.
  shared_->session.store().provide_for(smallest.program);
  shared_->session.store().refresh();
}

Model::Model(std::shared_ptr<SharedSession> shared) : shared_(std::move(shared)) {}

int64_t Model::vocabulary() const { return shared_->model.architecture.vocabulary(); }

Tokens Model::encode(std::string_view text, bool add_special) const {
  check_utf8(text);
  return shared_->model.required_text().tokenizer->encode(text, add_special).ids;
}

Tokens Model::encode_prompt(const std::string& prompt) const {
  check_utf8(prompt);
  return lathe::encode_prompt(prompt, shared_->model.required_text());
}

Tokens Model::encode_chat(const std::vector<Message>& messages) const {
  Json list = Json::array();
  for (const Message& message : messages) {
    check_utf8(message.content);
    list.push_back({{"role", message.role}, {"content", message.content}});
  }
  return lathe::encode_chat(list, shared_->model.required_text());
}

std::string Model::decode(const Tokens& ids) const {
  shared_->model.check_ids(ids, "the list to decode");
  return shared_->model.required_text().tokenizer->decode(ids);
}

std::vector<Sample> Model::generate(const std::vector<Tokens>& prompts, const Sampling& sampling,
                                    const Poll& poll) const {
  const lathe::Model& model = shared_->model;
  const Generation wanted = generation_options(sampling);
  Request request;
  request.sampling = wanted.sampling;
  request.samples = wanted.samples;
  request.starts_text = model.text.chat.has_value();
  if (!wanted.sampling.stop.empty()) model.required_text();
  const int64_t longest = check_all(model, prompts, "prompt", 0);
  std::vector<Sample> samples(prompts.size() * wanted.samples);
  if (samples.empty()) return samples;

  const SharedSession::Lock lock(*shared_, poll);
  Generator& generator = shared_->programs.generator(
      std::ssize(samples), longest + wanted.sampling.max_new_tokens - 1, wanted.batch, wanted.draft);
  try {
    for (int64_t index = 0; index < std::ssize(prompts); ++index) {
      request.prompt = prompts[index];
      request.index = index;
      request.on_token = [&, index](const lathe::Sample& s, std::string_view) {
        if (s.finish == Finish::running) return;
        samples[index * wanted.samples + s.number] = {
            index, s.number, s.ids, s.log_probs, s.text, s.finish == Finish::stop ? "stop" : "length"};
      };
      generator.submit(request);
    }
    while (generator.step()) {
      if (poll) poll();
    }
  } catch (...) {
    shared_->programs.drop_generator();
    throw;
  }
  return samples;
}

std::vector<std::vector<float>> Model::score(const std::vector<Tokens>& sequences, const Poll& poll) const {
  const int64_t longest = check_all(shared_->model, sequences, "sequence", 1);
  const SharedSession::Lock lock(*shared_, poll);
  Scorer& scorer = shared_->programs.scorer(longest);
  std::vector<std::vector<float>> log_probs;
  // Small chunks, to stop soon when `poll` throws.
  const int64_t chunk_tokens = 2 * shared_->device.backend->full_speed_tokens();
  scorer.score_in_chunks(sequences, chunk_tokens, [&](size_t, std::vector<std::vector<float>> chunk) {
    for (std::vector<float>& row : chunk) log_probs.push_back(std::move(row));
    if (poll) poll();
  });
  return log_probs;
}

}  // namespace lathe::api
