#include "api/page_pool.h"

#include <algorithm>

#include "api/options.h"

namespace lathe::api {
namespace {

// Rows of logits in one run: enough to hide the head's trip from memory.
constexpr int64_t kLogitRows = 128;

DecodePlan plan_for(const Engine& engine, const CacheSize& size) {
  const int64_t sequences = in_range("sequences", size.sequences, 1, 65536),
                length = length_for(engine.model, size.length, "length");
  // A plan has a row of logits for each of its sequences.
  return engine.plan_beside_weights({.sequences = std::max(sequences, kLogitRows),
                                     .length = length,
                                     .pages = sequences * ceil_div(length, kPageTokens)},
                                    "Give the cache a lower length.");
}

}  // namespace

PagePool::PagePool(std::shared_ptr<Engine> engine, const CacheSize& size)
    : engine_(std::move(engine)), decoder_(engine_->device, engine_->store, plan_for(*engine_, size)) {}

void PagePool::sweep() {
  std::erase_if(sequences_, [](const auto& sequence) { return sequence.use_count() == 1; });
}

std::shared_ptr<HeldSequence> PagePool::add(const HeldSequence* parent) {
  if (sequences_.size() == sequences_.capacity()) sweep();
  return sequences_.emplace_back(std::make_shared<HeldSequence>(
      parent ? *parent : HeldSequence{.written = KvCache::Sequence(decoder_.cache())}));
}

// The longest unused goes first, and of those the youngest.
bool PagePool::evict_for(const HeldSequence& needy) {
  HeldSequence* victim = nullptr;
  for (const auto& sequence : sequences_) {
    if (sequence.get() == &needy || sequence->written.pages().empty()) continue;
    if (!victim || sequence->last_use <= victim->last_use) victim = sequence.get();
  }
  if (victim) victim->written.truncate(0);
  return victim != nullptr;
}

void PagePool::run_some(std::span<const Job> jobs) {
  RowCounts left = decoder_.capacity();
  std::vector<lathe::Extension> extensions;
  std::vector<std::span<float>> destinations;
  const int64_t vocabulary = engine_->model.architecture.vocabulary();
  for (const Job& job : jobs) {
    if (left.tokens == 0 || left.sequences == 0 || left.scored == 0) break;
    const std::span<const TokenId> tokens = job.sequence->tokens;
    KvCache::Sequence& written = job.sequence->written;
    written.reuse_pages(tokens.first(job.first_scored));
    const int64_t begin = written.length(), first_scored = std::max(begin, job.first_scored);
    const int64_t end = std::min({std::ssize(tokens), begin + left.tokens, first_scored + left.scored});
    bool has_room = written.reserve(end - begin);
    // Only the first job of a run takes pages from others, so none that is about to run loses its own.
    while (!has_room && extensions.empty()) {
      if (!evict_for(*job.sequence)) fail("the cache has too few pages for a sequence of {} tokens", end);
      has_room = written.reserve(end - begin);
    }
    if (!has_room) break;
    const int64_t scored = std::max<int64_t>(end - first_scored, 0);
    extensions.push_back({&written, tokens.subspan(begin, end - begin), scored});
    destinations.emplace_back(job.logits + (first_scored - job.first_scored) * vocabulary,
                              scored * vocabulary);
    left.tokens -= end - begin;
    left.scored -= scored;
    --left.sequences;
  }
  const Tensor logits = decoder_.extend(extensions);
  const float* from = logits.row(0);
  for (const std::span<float> to : destinations) {
    if (!to.empty()) engine_->device.backend->download(to.data(), from, std::ssize(std::as_bytes(to)));
    from += to.size();
  }
}

void PagePool::write(std::vector<Job> jobs, const Poll& poll) {
  sweep();
  decoder_.cache();  // which notices new weights
  for (const auto& sequence : sequences_) {
    if (sequence->written.is_stale()) sequence->written.truncate(0);
  }
  ++calls_;
  for (const Job& job : jobs) {
    job.sequence->last_use = calls_;
    job.sequence->written.truncate(job.first_scored);
  }
  while (!jobs.empty()) {
    run_some(jobs);
    std::erase_if(jobs, [](const Job& job) {
      return job.sequence->written.length() == std::ssize(job.sequence->tokens);
    });
    // A job that loses its pages starts again, and writes the same logits to the same place.
    if (poll && !jobs.empty()) poll();
  }
}

}  // namespace lathe::api
