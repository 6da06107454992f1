#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "generate/decoder.h"
#include "generate/sampling/sample_text.h"
#include "generate/sampling/sampler.h"
#include "generate/sampling/sampling.h"

namespace lathe {

enum class Finish : uint8_t { running, stop, length };

struct Sample {
  int64_t number = 0;            // among its request's samples
  std::vector<TokenId> ids;      // as sampled, a stop token included
  std::vector<float> log_probs;  // one for each id
  std::string text;              // without the stop token or stop string
  Finish finish = Finish::running;
  std::optional<TokenId> stop_token;
  std::optional<std::string> stop_string;
  std::vector<TopLogprob> top_logprobs;  // at the position of the last id
};

struct Request {
  std::vector<TokenId> prompt;
  int64_t index = 0;  // with the seed, the sample's number and the position, it decides each sampled token
  int64_t samples = 1;
  Sampling sampling;
  bool starts_text = false;  // the sample is a text of its own, such as an answer, and not a continuation
  // Called after each token, with the text that it completed.
  std::function<void(const Sample& sample, std::string_view chunk)> on_token;
  int32_t adapter = 0;  // of the plan; 0 is the model itself
  const Model* model =
      nullptr;  // whose vocabulary and stop tokens that adapter has; default: the generator's
};

using RequestId = int64_t;

struct GeneratorLoad {
  int64_t running = 0, waiting = 0;  // samples
  int64_t pages = 0, held_pages = 0;
  int64_t window_pages = 0, held_window_pages = 0;
  int64_t states = 0, held_states = 0;
  // Since the start:
  int64_t computed_tokens = 0;
  int64_t reused_tokens = 0;  // found in the prefix cache
  int64_t preemptions = 0;
};

// Continuous batching over many prompts. Each step decodes every running sequence and fills the rest of the
// token budget with prompts. When pages run out, the youngest sequences are preempted and recomputed later;
// none fails. All are recomputed if the weights change between two steps, so each token is sampled under the
// current ones.
class Generator {
 public:
  Generator(Session& session, const Model& model, DecodePlan plan);

  // Throws InputError if the prompt is empty or longer than the plan allows.
  RequestId submit(Request request);
  // Frees the request's pages at once, and it is not called back again. A callback may call this, and the
  // request may have finished.
  void cancel(RequestId id) { cancel(id, id); }
  // Those submitted from `first` to `last`, in one pass.
  void cancel(RequestId first, RequestId last);
  // False if there was nothing to do.
  bool step();
  void run() {
    while (step()) {
    }
  }

  GeneratorLoad load();
  // See KvCache::claim_memory().
  void claim_memory() { decoder_.cache().claim_memory(); }

 private:
  struct Job {
    RequestId id;
    std::shared_ptr<const Request> request;
    SamplingParams params;
    int64_t copies;  // samples that have not forked from it yet, itself included
    Sample sample;
    std::vector<TokenId> tokens;  // the prompt and the sample
    KvCache::Sequence sequence;
    SampleText text;
    bool cancelled = false;

    int64_t unwritten() const { return std::ssize(tokens) - sequence.length(); }
  };

  void drop_ended();
  void preempt_youngest();
  void reserve_running();
  bool is_being_written(const Job& next) const;
  void admit();
  void advance(int32_t adapter);
  void accept(Job& job, const SampledToken& sampled);

  const Model& model_;
  Decoder decoder_;
  Sampler sampler_;
  std::deque<Job> waiting_, running_;  // oldest first
  RequestId submitted_ = 0;
  GeneratorLoad totals_;
};

}  // namespace lathe
