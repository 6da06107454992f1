#pragma once

#include <rapidcheck.h>

#include <map>
#include <string>
#include <vector>

#include "generate/generator.h"
#include "generate/scorer.h"
#include "support/models.h"

namespace lathe {

// For a property test, whatever the size of its case.
inline int64_t pick_between(int64_t least, int64_t most) {
  return *rc::gen::resize(100, rc::gen::inRange(least, most + 1));
}

template <class T, class... More>
T pick_one(T first, More... more) {
  return *rc::gen::resize(100, rc::gen::element(first, static_cast<T>(more)...));
}

// Its weights have the seed that a draft model's get, so a draft of the same shape agrees with it.
struct TinySession {
  explicit TinySession(Model given) : model(std::move(given)) {}

  Generator generator(const DecodeOptions& options) {
    return {session, model, plan_decoding(model, device, options)};
  }

  DeviceContext device{on_cpu(1)};
  Model model;
  Session session = model.make_session(device);
};

inline TinySession& tiny_llama() {
  static TinySession setup(tiny_model("llama"));
  return setup;
}

// All that a request's callbacks were told.
struct Received {
  RequestId submit(Generator& generator, Request request) {
    request.on_prompt = [this](const PromptResult& result) { prompts.push_back(result); };
    request.on_token = [this](const Sample& sample, std::string_view chunk) {
      samples[sample.number] = sample;
      chunks[sample.number].emplace_back(chunk);
      finished += sample.finish != Finish::running;
    };
    request.on_error = [this](const std::exception_ptr& error) {
      try {
        std::rethrow_exception(error);
      } catch (const std::exception& thrown) {
        errors.emplace_back(thrown.what());
      }
    };
    return generator.submit(std::move(request));
  }

  std::vector<PromptResult> prompts;
  std::map<int64_t, Sample> samples;
  std::map<int64_t, std::vector<std::string>> chunks;
  std::vector<std::string> errors;
  int64_t finished = 0;
};

inline Request request_of(int64_t prompt_tokens, uint64_t key, int64_t new_tokens, int64_t samples = 1) {
  return {.prompt = random_ids(prompt_tokens, key),
          .index = static_cast<int64_t>(key),
          .samples = samples,
          .sampling = {.max_new_tokens = new_tokens, .temperature = 1, .ignore_eos = true}};
}

inline Received answer_alone(TinySession& setup, const Request& request) {
  Generator generator = setup.generator({.length = 400});
  Received answer;
  answer.submit(generator, request);
  generator.run();
  return answer;
}

}  // namespace lathe
