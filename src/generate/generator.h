#pragma once

#include <exception>
#include <list>
#include <memory>
#include <span>
#include <vector>

#include "generate/decoder.h"
#include "generate/draft/drafter.h"
#include "generate/request.h"
#include "generate/scheduler/scheduler.h"

namespace lathe {

// Continuous batching over many prompts. Each step decodes every running sequence and fills the rest of the
// token budget with prompts. When pages run out, sequences are preempted and recomputed later; none fails.
// All are recomputed if the weights change between two steps, so each token is sampled under the current
// ones.
class Generator {
 public:
  Generator(Session& session, const Model& model, DecodePlan plan);
  Generator(const Generator&) = delete;
  Generator& operator=(const Generator&) = delete;

  // Throws InputError if the prompt is empty or longer than the plan allows. Unless the plan is interactive,
  // it waits for the request's grammar to be compiled.
  RequestId submit(Request request);
  // Frees the request's pages at once, and it is not called back again. A callback may call this, and the
  // request may have finished.
  void cancel(RequestId id) { cancel(id, id); }
  // Those submitted from `first` to `last`, in one pass.
  void cancel(RequestId first, RequestId last);
  // Runs the model once for each adapter that has work. False if there was nothing to do. If a request
  // without on_error fails, this finishes the step for the others, and then throws.
  bool step();
  void run() {
    while (step()) {
    }
  }

  // On tensor ranks, requests are submitted and stepped within its on_first_rank().
  Lockstep& lockstep() { return decoder_.lockstep(); }

  GeneratorLoad load();
  // See KvCache::claim_memory().
  void claim_memory() { decoder_.cache().claim_memory(); }
  // Empties the prefix cache, and forgets what drafting has learned.
  void forget_prefixes();

 private:
  // The tokens that one sample gets in a step: one, and another for each token of its draft that was right.
  struct Outcome {
    SampleJob* job;
    int64_t row;  // of the logits for its first token
    std::span<const TokenId> draft;
    std::vector<SampledToken> tokens;
    std::vector<std::vector<TopLogprob>> top_logprobs;
    std::exception_ptr error;  // what came after those tokens
  };

  // generator.cpp
  void schedule_compiled();
  void fail_request(const SampleJob& job, const std::exception_ptr& error);

  // step.cpp
  void advance(std::span<SampleJob* const> jobs);
  void propose(std::span<Draft> drafts);
  void score_prompt(SampleJob& job, int64_t first_position, const Tensor& logits);
  void verify(std::span<Outcome> outcomes, const Tensor& logits);
  void deliver(Outcome& outcome);

  const Model& model_;
  Backend& backend_;
  const bool interactive_;
  const DraftOptions draft_options_;
  std::unique_ptr<Drafter> drafter_;  // may be null
  DraftCostModel draft_costs_;
  Decoder decoder_;
  Sampler sampler_;
  // Jobs hold pages of the caches above, so they come after them.
  Scheduler scheduler_;
  std::list<SampleJob> compiling_;  // their grammars are not ready
  RequestId submitted_ = 0;
  GeneratorLoad totals_;
  std::exception_ptr unhandled_;  // the first error of this step that no on_error took
};

}  // namespace lathe
