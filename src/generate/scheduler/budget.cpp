// Chunked prefill: how the tokens of a step are divided among the running jobs.
#include <algorithm>
#include <utility>

#include "generate/scheduler/scheduler.h"

namespace lathe {
namespace {

// The oldest prompt gets one part in this many of every step, so shorter ones cannot starve it.
constexpr int64_t kOldestPromptParts = 8;
// Enough to tell a batch of prompts from a single one, without a walk over all of them in each step.
constexpr int64_t kMostCountedPrompts = 256;

}  // namespace

int64_t Scheduler::tokens_to_prefill(const Group& group) {
  int64_t tokens = 0, counted = 0;
  for (const SampleJob& job : group.running) tokens += job.unwritten() - job.chunk;
  for (auto job = group.waiting.begin(); job != group.waiting.end() && counted++ < kMostCountedPrompts; ++job)
    tokens += job->length() - job->cached;
  return tokens;
}

// Lengthens the chunks of the group's prompts, in order. True if one now reaches its end.
bool Scheduler::grant(Group& group, Budget& budget) {
  bool completes = false;
  for (SampleJob& job : group.running) {
    if (budget.tokens == 0) break;
    if (job.chunk == job.unwritten()) continue;
    const int64_t begin = job.sequence.length(), rows = std::max<int64_t>(job.logit_rows(job.chunk), 1);
    const int64_t end = std::min({job.length(), begin + job.chunk + budget.tokens,
                                  std::max(begin, job.first_scored()) + rows + budget.rows});
    int64_t count = job.sequence.next_stop(end, job.length()) - begin;
    // Window pages are the only room that a running job may lack here, and it has them for one token.
    while (count > job.chunk && !job.sequence.reserve(count)) count /= 2;
    if (count <= job.chunk) continue;
    budget.tokens -= count - job.chunk;
    budget.rows -= std::max<int64_t>(job.logit_rows(count), 1) - rows;
    job.chunk = count;
    completes |= count == job.unwritten();
  }
  return completes;
}

// Every job that decodes gets its token. The rest goes to prompts, first to the group with the least left.
std::vector<SampleJob*> Scheduler::split_budget() {
  Budget budget{decoder_.capacity().tokens, decoder_.capacity().scored};
  struct Prefill {
    Group* group;
    int64_t tokens;
    const SampleJob* first;
  };
  std::vector<Prefill> prefills;
  for (auto& [id, group] : groups_) {
    const SampleJob* first = nullptr;
    for (SampleJob& job : group.running) {
      job.chunk = job.unwritten() == 1;
      budget.tokens -= job.chunk;
      --budget.rows;
      if (!first && job.chunk == 0) first = &job;
    }
    if (first) prefills.push_back({&group, tokens_to_prefill(group), first});
  }

  bool completes = false;
  if (prefills.size() > 1) {
    const Budget share{ceil_div(budget.tokens, kOldestPromptParts), budget.rows / kOldestPromptParts};
    Budget left = share;
    completes = grant(*prefills.front().group, left);
    budget.tokens -= share.tokens - left.tokens;
    budget.rows -= share.rows - left.rows;
    std::stable_sort(prefills.begin(), prefills.end(),
                     [](const Prefill& a, const Prefill& b) { return a.tokens < b.tokens; });
  }
  for (const Prefill& prefill : prefills) {
    // A first token comes only when the whole step ends, so a prompt that cannot finish must not prolong it.
    if (completes && prefill.first->unwritten() - prefill.first->chunk > budget.tokens) continue;
    completes |= grant(*prefill.group, budget);
  }

  std::vector<SampleJob*> jobs;
  for (auto& [id, group] : groups_) {
    for (SampleJob& job : group.running) {
      if (job.chunk > 0) jobs.push_back(&job);
    }
  }
  return jobs;
}

}  // namespace lathe
