#include "generate/sequence_pool.h"

#include <algorithm>

#include "core/error.h"
#include "generate/decode_batch.h"
#include "ops/nn/attention.h"

namespace lathe {
namespace {

// Rows of logits in one run: enough to amortise reading the head's weights.
constexpr int64_t kLogitRows = 128;

DecodePlan plan_pool(Session& session, const Model& model, int64_t sequences, int64_t length) {
  // A plan has a row of logits for each of its sequences.
  return plan_decoding_in(session, model,
                          {.sequences = std::max(sequences, kLogitRows), .length = length, .held = sequences},
                          "Give the cache a lower length.");
}

}  // namespace

SequencePool::SequencePool(Session& session, const Model& model, int64_t sequences, int64_t length)
    : backend_(session.backend()),
      vocabulary_(model.architecture.vocabulary()),
      decoder_(session, plan_pool(session, model, sequences, length)) {}

void SequencePool::free_dropped() {
  std::erase_if(sequences_, [](const auto& sequence) { return sequence.use_count() == 1; });
}

std::shared_ptr<PooledSequence> SequencePool::add(const PooledSequence* parent) {
  if (sequences_.size() == sequences_.capacity()) free_dropped();
  return sequences_.emplace_back(std::make_shared<PooledSequence>(
      parent ? *parent : PooledSequence{.cached = KvCache::Sequence(decoder_.cache())}));
}

// The least recently used goes first, and of those the youngest.
bool SequencePool::evict_other_than(const PooledSequence& kept) {
  PooledSequence* victim = nullptr;
  for (const auto& sequence : sequences_) {
    if (sequence.get() == &kept || sequence->cached.pages().empty()) continue;
    if (!victim || sequence->last_use <= victim->last_use) victim = sequence.get();
  }
  if (victim) victim->cached.truncate(0);
  return victim != nullptr;
}

void SequencePool::run_once(std::span<const Job> jobs) {
  DecodeBatch batch(decoder_.capacity());
  std::vector<std::span<float>> destinations;
  for (const Job& job : jobs) {
    if (batch.is_full()) break;
    PooledSequence& sequence = *job.sequence;
    sequence.cached.reuse_pages(std::span(sequence.tokens).first(job.first_scored));
    // Only the first job of a run evicts, so no sequence in the batch loses its pages.
    const auto evict = [&] { return destinations.empty() && evict_other_than(sequence); };
    if (!batch.add(sequence.cached, sequence.tokens, job.first_scored, evict)) break;
    const int64_t rows_done = std::max<int64_t>(sequence.cached.length() - job.first_scored, 0);
    destinations.emplace_back(job.logits + rows_done * vocabulary_,
                              batch.extensions().back().wants_logits * vocabulary_);
  }
  if (destinations.empty())
    fail("the cache has too few pages for a sequence of {} tokens", jobs.front().sequence->tokens.size());
  const float* from = decoder_.extend(batch.extensions()).row(0);
  for (const std::span<float> to : destinations) {
    if (!to.empty()) backend_.download(to.data(), from, std::ssize(std::as_bytes(to)));
    from += to.size();
  }
}

void SequencePool::run_all(std::vector<Job> jobs, const std::function<void()>& poll) {
  free_dropped();
  decoder_.cache();  // notices new weights
  for (const auto& sequence : sequences_) {
    if (sequence->cached.is_stale()) sequence->cached.truncate(0);
  }
  ++calls_;
  for (const Job& job : jobs) {
    job.sequence->last_use = calls_;
    job.sequence->cached.truncate(job.first_scored);
  }
  // An evicted job starts again, and writes the same logits to the same address.
  while (!jobs.empty()) {
    run_once(jobs);
    std::erase_if(jobs, [](const Job& job) {
      return job.sequence->cached.length() == std::ssize(job.sequence->tokens);
    });
    if (poll && !jobs.empty()) poll();
  }
}

void SequencePool::extend(std::span<const Append> appends, float* logits, const std::function<void()>& poll) {
  std::vector<int64_t> old_lengths;
  try {
    std::vector<Job> jobs;
    for (const Append& append : appends) {
      std::vector<TokenId>& tokens = append.sequence->tokens;
      old_lengths.push_back(std::ssize(tokens));
      tokens.insert(tokens.end(), append.tokens.begin(), append.tokens.end());
      if (append.rows > 0) jobs.push_back({append.sequence, std::ssize(tokens) - append.rows, logits});
      logits += append.rows * vocabulary_;
    }
    run_all(std::move(jobs), poll);
  } catch (...) {
    for (size_t i = 0; i < old_lengths.size(); ++i) appends[i].sequence->truncate(old_lengths[i]);
    throw;
  }
}

}  // namespace lathe
