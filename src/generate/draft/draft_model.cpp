#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "core/error.h"
#include "core/progress.h"
#include "generate/decode_batch.h"
#include "generate/draft/drafter.h"

namespace lathe {
namespace {

// How often a token is accepted, by fifths of its probability under the draft model, and before it is known.
constexpr std::array kAcceptedByProbability{0.25, 0.4, 0.6, 0.75, 0.92};
constexpr double kProbabilityPriorWeight = 4;
constexpr double kAcceptedOverall = 0.72, kOverallPriorWeight = 12;
// The draft model has to prefill the prompt too. It does so only once the answer is long enough to repay
// that.
constexpr int64_t kFreePrefillTokens = 128, kPrefillTokensPerAnswerToken = 16;

// It samples with the target's settings and random numbers, so the two agree wherever their distributions
// nearly do.
class ModelDrafter final : public Drafter {
 public:
  ModelDrafter(DeviceContext& device, const Model& target, DraftPlan plan, const CacheCapacity& cache)
      : model_(std::move(plan.model)),
        vocabulary_(model_->architecture.vocabulary()),
        session_(model_->make_session(device)),
        decoder_(session_, DecodePlan{std::move(plan.program), cache}),
        sampler_(device, decoder_.capacity().sequences, decoder_.longest_sequence(), vocabulary_),
        size_ratio_(static_cast<double>(model_->parameter_count()) /
                    static_cast<double>(target.parameter_count())) {}

  void propose(std::span<Draft> drafts, const std::optional<DraftCost>& cost) override;

  void reset() override {
    decoder_.cache().forget_prefixes();
    time_ratio_ = size_ratio_;
  }

 private:
  // A draft that is still growing.
  struct Chain {
    Draft* draft;
    std::vector<TokenId> tokens;  // the job's, then the draft's
    double chance = 1;            // that all of the draft is accepted

    SampleJob& job() const { return *draft->job; }
    int64_t unwritten() const { return std::ssize(tokens) - job().draft.cache->length(); }
  };

  bool start(Chain& chain, bool must_pay);
  Constraint* constraint_of(SampleJob& job) const;
  int64_t sample_next(std::vector<Chain>& chains, std::vector<SampledToken>& sampled);
  bool extend(Chain& chain, const SampledToken& sampled, double least_chance) const;

  std::shared_ptr<const Model> model_;
  const int64_t vocabulary_;
  Session session_;
  Decoder decoder_;
  Sampler sampler_;
  const double size_ratio_;
  double time_ratio_ = size_ratio_;  // of a step of this model to one of the target
};

// Rolls the draft model's cache back to what the job really sampled. False if the job gets no draft.
bool ModelDrafter::start(Chain& chain, bool must_pay) {
  SampleJob& job = chain.job();
  if (job.length() + chain.draft->most_tokens > decoder_.longest_sequence()) return false;
  KvCache::Sequence& cache = job.draft.cache ? *job.draft.cache : job.draft.cache.emplace(decoder_.cache());
  const std::span<const TokenId> known = std::span(job.tokens).first(job.tokens.size() - 1);
  const std::vector<TokenId>& held = cache.tokens();
  cache.truncate(std::mismatch(held.begin(), held.end(), known.begin(), known.end()).first - held.begin());
  cache.reuse_pages(known);
  if (must_pay && job.length() - cache.length() >
                      kFreePrefillTokens + kPrefillTokensPerAnswerToken * std::ssize(job.sample.ids))
    return false;
  // The target may have tokens that this model lacks, such as those that an adapter added.
  if (*std::max_element(job.tokens.begin() + cache.length(), job.tokens.end()) >= vocabulary_) return false;
  chain.tokens = job.tokens;
  return true;
}

// A constraint's masks are as wide as the target's vocabulary.
Constraint* ModelDrafter::constraint_of(SampleJob& job) const {
  return job.request->model->architecture.vocabulary() == vocabulary_ ? &job.constraint : nullptr;
}

// One run. It drops the chains that got no token, such as those with more prompt to prefill, and returns the
// number of tokens that it computed.
int64_t ModelDrafter::sample_next(std::vector<Chain>& chains, std::vector<SampledToken>& sampled) {
  DecodeBatch batch(decoder_.capacity());
  for (Chain& chain : chains) batch.add(*chain.job().draft.cache, chain.tokens, std::ssize(chain.tokens) - 1);
  const Tensor logits = batch.extensions().empty() ? Tensor{} : decoder_.extend(batch.extensions());
  std::vector<Chain> kept;
  int64_t row = 0;
  for (Chain& chain : chains) {
    if (chain.unwritten() > 0) continue;
    SampleJob& job = chain.job();
    SamplingParams params = job.params_at(std::ssize(chain.tokens), row++);
    params.top_k = static_cast<int32_t>(std::min<int64_t>(params.top_k, vocabulary_));
    try {
      sampler_.add(params, chain.tokens, std::ssize(job.request->prompt), constraint_of(job));
    } catch (const InputError&) {
      continue;  // the constraint is at a dead end, which the target may never reach
    }
    kept.push_back(std::move(chain));
  }
  chains = std::move(kept);
  sampled = sampler_.sample(logits);
  return batch.tokens();
}

// Adds the token to the draft if it is worth verifying. False if the draft ends here.
bool ModelDrafter::extend(Chain& chain, const SampledToken& sampled, double least_chance) const {
  SampleJob& job = chain.job();
  const ActiveRequest& request = *job.request;
  const LogProbKind kind = request.params.temperature > 0 ? LogProbKind::filtered : LogProbKind::raw;
  const double probability = std::exp(sampled.log_probs[static_cast<size_t>(kind)]);
  if (std::isnan(probability) || sampled.token >= request.model->architecture.vocabulary()) return false;
  const size_t classes = kAcceptedByProbability.size(),
               confidence = std::min(static_cast<size_t>(std::min(probability, 1.0) * classes), classes - 1);
  job.draft.guesses.push_back({sampled.token, confidence});
  chain.chance *= job.draft.by_confidence[confidence].estimate(kAcceptedByProbability[confidence],
                                                               kProbabilityPriorWeight);
  if (chain.chance < least_chance || request.is_stop_token(sampled.token) ||
      !job.constraint.accept(sampled.token))
    return false;
  chain.tokens.push_back(sampled.token);
  chain.draft->tokens.push_back(sampled.token);
  return std::ssize(chain.draft->tokens) < chain.draft->most_tokens;
}

void ModelDrafter::propose(std::span<Draft> drafts, const std::optional<DraftCost>& cost) {
  if (cost && cost->step_seconds == 0) return;
  std::vector<Chain> chains;
  for (Draft& draft : drafts) {
    draft.job->draft.learn(draft.job->tokens);
    if (draft.most_tokens > 0) chains.push_back({&draft});
  }
  // In units of one sequence's token without a draft. A run is made while it raises the gain for each unit.
  const auto sequences = static_cast<double>(drafts.size());
  const double row_cost = cost ? cost->row : 0;
  double gain = sequences, spent = sequences;
  const auto next_cost = [&] {
    return time_ratio_ * sequences + row_cost * static_cast<double>(chains.size());
  };
  const auto pays = [&] {
    double expected = 0;
    for (const Chain& chain : chains)
      expected += chain.chance * chain.job().draft.overall.estimate(kAcceptedOverall, kOverallPriorWeight);
    return !chains.empty() && (!cost || expected * spent > next_cost() * gain);
  };
  if (!pays()) {
    // Estimates that stopped the drafts drift back, so that they are tried again.
    for (const Chain& chain : chains) chain.job().draft.overall.fade();
    time_ratio_ += 0.02 * (size_ratio_ - time_ratio_);
    return;
  }
  std::vector<Chain> started;
  for (Chain& chain : chains) {
    if (start(chain, cost.has_value())) started.push_back(std::move(chain));
  }
  chains = std::move(started);
  // A long prefill takes only what the others leave of the run.
  std::stable_sort(chains.begin(), chains.end(),
                   [](const Chain& a, const Chain& b) { return a.unwritten() < b.unwritten(); });

  for (std::vector<SampledToken> sampled; pays();) {
    spent += next_cost();
    const Stopwatch clock;
    const int64_t computed = sample_next(chains, sampled);
    if (cost && !chains.empty() && computed <= 2 * std::ssize(chains))
      time_ratio_ += 0.1 * (std::min(clock.seconds() / cost->step_seconds, 2 * time_ratio_) - time_ratio_);
    std::vector<Chain> growing;
    for (size_t i = 0; i < chains.size(); ++i) {
      const bool goes_on = extend(chains[i], sampled[i], row_cost);
      gain += chains[i].chance;
      if (goes_on) growing.push_back(std::move(chains[i]));
    }
    chains = std::move(growing);
  }
  for (const Draft& draft : drafts) draft.job->constraint.rollback(std::ssize(draft.tokens));
}

}  // namespace

std::unique_ptr<Drafter> make_model_drafter(DeviceContext& device, const Model& target, DraftPlan plan,
                                            const CacheCapacity& cache) {
  return std::make_unique<ModelDrafter>(device, target, std::move(plan), cache);
}

}  // namespace lathe
