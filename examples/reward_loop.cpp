// Teaches a model to write digits by policy gradients: it samples, scores the samples and trains, in a loop.
// Usage: reward_loop MODEL OUT
#include <lathe/lathe.h>

#include <algorithm>
#include <cstdio>
#include <numeric>

namespace api = lathe::api;

namespace {

constexpr int kRounds = 30, kSamples = 16, kTokens = 8;
constexpr double kDriftPenalty =
    0.002;  // for each nat by which a sample is likelier than it was at the start

double reward_of(const api::Model& model, const api::Sample& sample) {
  const auto digits = std::count_if(sample.ids.begin(), sample.ids.end(), [&](int32_t id) {
    return model.decode({id}).find_first_of("0123456789") != std::string::npos;
  });
  return static_cast<double>(digits) / kTokens;
}

double sum_of_last(const std::vector<float>& values, size_t count) {
  return std::accumulate(values.rbegin(), values.rbegin() + static_cast<std::ptrdiff_t>(count), 0.0);
}

void train(const char* name, const char* out) {
  const api::Trainer trainer(name, {.lr = 1e-2, .max_length = 128});
  const api::Model policy = trainer.model();  // the trainer's own weights
  const api::Model reference(name);
  const api::Tokens prompt = policy.encode_prompt("Say something.");

  for (uint64_t round = 1; round <= kRounds; ++round) {
    const std::vector<api::Sample> samples = policy.generate(
        {prompt}, {.n = kSamples, .max_new_tokens = kTokens, .temperature = 1, .seed = round});
    std::vector<api::Tokens> texts(kSamples, prompt);
    for (int i = 0; i < kSamples; ++i)
      texts[i].insert(texts[i].end(), samples[i].ids.begin(), samples[i].ids.end());
    const std::vector<std::vector<float>> at_start = reference.score(texts);

    std::vector<api::Example> examples;
    double mean_reward = 0, baseline = 0;
    for (int i = 0; i < kSamples; ++i) {
      const size_t length = samples[i].ids.size();
      const double reward = reward_of(policy, samples[i]);
      const double drift = sum_of_last(samples[i].logprobs, length) - sum_of_last(at_start[i], length);
      examples.push_back({prompt, samples[i].ids, reward - kDriftPenalty * drift});
      mean_reward += reward / kSamples;
      baseline += examples.back().weight / kSamples;
    }
    // Samples that beat the others become likelier, and the rest less likely.
    for (api::Example& example : examples) example.weight -= baseline;
    trainer.step(examples);
    std::printf("round %2d  reward %.3f\n", static_cast<int>(round), mean_reward);
  }
  trainer.save(out);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc != 3) throw lathe::InputError("usage: reward_loop MODEL OUT");
    train(argv[1], argv[2]);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
