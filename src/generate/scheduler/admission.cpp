// Which waiting jobs start, and which running jobs make room for them.
#include <algorithm>
#include <utility>

#include "generate/scheduler/scheduler.h"
#include "ops/nn/attention.h"

namespace lathe {
namespace {

// Of groups with nothing running, in a step. Later ones need more room, and each try costs a prefix look-up.
constexpr int kMostFailedAdmissions = 8;

// Whether `job` is so much larger than `next` that it should wait for it. The shorter job always wins, so two
// cannot take turns at preempting each other.
bool should_yield_to(const SampleJob& job, const SampleJob& next, int64_t step_tokens, int64_t cache_pages) {
  if (job.length() <= next.length()) return false;
  const bool has_long_prefill = job.unwritten() > 2 * (next.length() - next.cached) + step_tokens;
  const int64_t pages = ceil_div(job.length(), kPageTokens);
  const bool fills_cache = pages >= 4 * ceil_div(next.length(), kPageTokens) && 8 * pages >= cache_pages;
  return has_long_prefill || fills_cache;
}

}  // namespace

// Whether a running job is about to fill the very page that `next` needs first. Another group's long prompt
// is not worth the wait, because it gets little of each step.
bool Scheduler::is_being_written(const Group& group, const SampleJob& next) const {
  const int64_t end = next.sequence.length() + kPageTokens;
  if (end > next.first_scored()) return false;
  for (const auto& [id, other] : groups_) {
    for (const SampleJob& job : other.running) {
      if (job.sequence.adapter() == next.sequence.adapter() && job.sequence.length() < end &&
          end <= job.length() && (&other == &group || job.unwritten() <= 2 * next.unwritten()) &&
          std::equal(job.tokens.begin(), job.tokens.begin() + end, next.tokens.begin()))
        return true;
    }
  }
  return false;
}

// The jobs that `next` may preempt, in order. They are the samples that other groups have beyond this one's,
// and, if this group has nothing running, much larger jobs.
std::vector<Scheduler::Victim> Scheduler::victims_for(const Group& group, const SampleJob& next) {
  std::vector<Victim> victims;
  const int64_t step_tokens = decoder_.capacity().tokens, pages = decoder_.cache().total_pages();
  for (auto& [id, other] : groups_) {
    if (&other == &group) continue;
    int64_t slots = other.slots;
    for (auto job = other.running.end(); job != other.running.begin();) {
      --job;
      if (job == other.running.begin() && is_overdue(other)) break;
      const bool yields =
          group.slots == 0 && (is_overdue(group) || should_yield_to(*job, next, step_tokens, pages));
      if (!yields && slots - job->copies <= group.slots) continue;
      victims.push_back({&other, job, slots});
      slots -= job->copies;
    }
  }
  // Of equals, the youngest goes first.
  std::reverse(victims.begin(), victims.end());
  std::stable_sort(victims.begin(), victims.end(),
                   [](const Victim& a, const Victim& b) { return a.slots > b.slots; });
  if (group.slots > 0 && !victims.empty()) victims.resize(1);
  return victims;
}

bool Scheduler::has_pages_without(const std::vector<Victim>& victims, const SampleJob& next) {
  const KvCache& cache = decoder_.cache();
  const int64_t needed = ceil_div(next.length(), kPageTokens) - std::ssize(next.sequence.pages());
  if (needed <= cache.free_pages()) return true;
  // A page comes free only if all of its holders are victims.
  std::vector<int32_t> released(cache.total_pages());
  int64_t pages = cache.free_pages();
  for (const Victim& victim : victims) {
    for (const int32_t page : victim.job->sequence.pages())
      pages += ++released[page] == cache.pages().holders(page);
  }
  return needed <= pages;
}

// A prompt that is still being prefilled holds a slot for each of its samples, and loses nothing with one.
SampleJob* Scheduler::job_with_spare_copy(const Group& taker) {
  SampleJob* chosen = nullptr;
  int64_t most = taker.slots + 1;
  for (auto& [id, group] : groups_) {
    for (SampleJob& job : group.running) {
      if (job.copies == 1 || group.slots <= most) continue;
      chosen = &job;
      most = group.slots;
    }
  }
  return chosen;
}

void Scheduler::postpone_copy(SampleJob& job) {
  Group& group = groups_.at(group_of(job));
  --group.slots;
  ++free_slots_;
  const int64_t number = job.sample.number + --job.copies;
  const bool continues_next = !group.waiting.empty() && group.waiting.front().request == job.request &&
                              group.waiting.front().sample.ids.empty() &&
                              group.waiting.front().sample.number == number + 1;
  if (!continues_next) {
    group.waiting.push_front(job);
    group.waiting.front().release();
    group.waiting.front().copies = 0;
  }
  group.waiting.front().sample.number = number;
  ++group.waiting.front().copies;
}

// Gets `next` a slot, and pages for all of its tokens. No victim is preempted if that could not be enough.
bool Scheduler::make_room(const Group& group, SampleJob& next, std::vector<Victim> victims) {
  if (!has_pages_without(victims, next)) return false;
  for (auto victim = victims.begin();; ++victim) {
    if (next.sequence.reserve(next.unwritten(), 1)) {
      if (SampleJob* job = free_slots_ == 0 ? job_with_spare_copy(group) : nullptr) postpone_copy(*job);
      if (free_slots_ > 0) return true;
    }
    if (victim == victims.end()) return false;
    preempt(*victim->group, victim->job);
    ++preemptions_;
  }
}

// Leaves `held_back` slots for groups that have none. False if a job found no room.
bool Scheduler::admit_from(Group& group, int64_t held_back) {
  int64_t budget = decoder_.capacity().tokens;
  for (const SampleJob& job : group.running) budget -= job.unwritten();
  // A prompt is admitted only when it can start, by which time an earlier one may have written its prefix.
  while (!group.waiting.empty() && budget > 0) {
    if (group.slots > 0 && held_back > 0 && free_slots_ <= held_back) break;
    SampleJob& next = group.waiting.front();
    std::vector<Victim> victims = victims_for(group, next);
    if (free_slots_ == 0 && victims.empty() && !job_with_spare_copy(group)) return false;
    next.sequence.reuse_pages(std::span(next.tokens).first(next.first_scored()));
    const bool waits = is_being_written(group, next);
    if (waits || !make_room(group, next, std::move(victims))) {
      next.release();
      return waits;
    }
    reused_tokens_ += next.sequence.length();
    if (!std::exchange(next.request->was_admitted, true))
      next.request->result.cached_tokens = next.sequence.length();
    const int64_t copies = std::min(
        {next.copies, std::max<int64_t>(free_slots_ - held_back, 1), decoder_.cache().free_forks() + 1});
    group.slots += copies;
    free_slots_ -= copies;
    budget -= next.unwritten();
    const auto admitted = group.waiting.begin();
    const bool has_more = copies < next.copies;
    if (has_more) {
      SampleJob& rest = *group.waiting.insert(std::next(admitted), next);
      rest.release();
      rest.copies -= copies;
      rest.sample.number += copies;
      next.copies = copies;
    }
    group.running.splice(group.running.end(), group.waiting, admitted);
    if (has_more) break;
  }
  return true;
}

// The oldest group with nothing running goes first. Then come those with the fewest slots, and of those the
// ones with the least to compute.
void Scheduler::admit() {
  struct Entry {
    Group* group;
    int64_t slots, tokens;
  };
  std::vector<Entry> queue;
  int64_t idle = 0;
  for (auto& [id, group] : groups_) {
    if (group.waiting.empty()) continue;
    const SampleJob& next = group.waiting.front();
    const bool is_first = group.slots == 0 && idle++ == 0;
    queue.push_back({&group, group.slots, is_first ? 0 : next.length() - next.cached});
  }
  std::stable_sort(queue.begin(), queue.end(), [](const Entry& a, const Entry& b) {
    return std::pair(a.slots, a.tokens) < std::pair(b.slots, b.tokens);
  });
  int failures = 0;
  for (const Entry& entry : queue) {
    idle -= entry.slots == 0;
    if (entry.slots > 0 || failures < kMostFailedAdmissions) failures += !admit_from(*entry.group, idle);
  }
}

}  // namespace lathe
