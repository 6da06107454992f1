#include "generate/scheduler/scheduler.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace lathe {
namespace {

// After this many steps with nothing running, the oldest group may preempt any other, and keeps one job
// running until it ends.
constexpr int64_t kMostStalledSteps = 64;

}  // namespace

RequestId Scheduler::group_of(const SampleJob& job) const {
  if (!interactive_) return 0;
  return job.request->group > 0 ? job.request->group : job.request->id;
}

bool Scheduler::is_overdue(const Group& group) const {
  return &group == &groups_.begin()->second && stalled_steps_ >= kMostStalledSteps;
}

void Scheduler::add(SampleJob job) {
  if (interactive_) {
    // A long chat whose earlier turns are cached counts as a short request.
    job.sequence.reuse_pages(std::span(job.tokens).first(job.first_scored()));
    job.release();
  }
  Group& group = groups_[group_of(job)];
  group.waiting.push_back(std::move(job));
}

void Scheduler::cancel(RequestId first, RequestId last) {
  const auto is_meant = [&](const SampleJob& job) {
    return job.request->id >= first && job.request->id <= last;
  };
  for (auto& [id, group] : groups_) {
    group.waiting.remove_if(is_meant);
    for (SampleJob& job : group.running) {
      if (!is_meant(job)) continue;
      job.request->is_cancelled = true;
      job.release();
    }
  }
}

void Scheduler::drop_ended() {
  free_slots_ = decoder_.capacity().sequences;
  for (auto& [id, group] : groups_) {
    group.running.remove_if([](const SampleJob& job) { return job.has_ended(); });
    group.slots = 0;
    for (const SampleJob& job : group.running) group.slots += job.copies;
    free_slots_ -= group.slots;
  }
  std::erase_if(groups_, [](const auto& entry) {
    return entry.second.running.empty() && entry.second.waiting.empty();
  });
}

void Scheduler::report(GeneratorLoad& load) const {
  for (const auto& [id, group] : groups_) {
    for (const SampleJob& job : group.running) load.running += job.has_ended() ? 0 : job.copies;
    for (const SampleJob& job : group.waiting) load.waiting += job.copies;
  }
  load.reused_tokens = reused_tokens_;
  load.preemptions = preemptions_;
}

std::vector<SampleJob*> Scheduler::fork(SampleJob& job) {
  std::vector<SampleJob*> jobs{&job};
  const int64_t copies = std::exchange(job.copies, 1);
  if (copies == 1) return jobs;
  Jobs& running = groups_.at(group_of(job)).running;
  const auto after = std::next(
      std::find_if(running.begin(), running.end(), [&](const SampleJob& other) { return &other == &job; }));
  for (int64_t copy = 1; copy < copies; ++copy) {
    jobs.push_back(&*running.insert(after, job));
    jobs.back()->sample.number += copy;
  }
  return jobs;
}

// Its full pages stay in the prefix cache, so it loses little unless their room is needed.
void Scheduler::preempt(Group& group, Jobs::iterator job) {
  job->release();
  group.slots -= job->copies;
  free_slots_ += job->copies;
  group.waiting.splice(group.waiting.begin(), group.running, job);
}

// The group with the most samples. Of equals, one that has not begun to answer, and then the youngest.
Scheduler::Group& Scheduler::group_to_shrink() {
  const auto rank = [&](const Group& group) {
    const size_t jobs = group.running.size();
    return std::tuple(jobs > 0, jobs > 1 || !is_overdue(group), group.slots,
                      jobs > 0 && group.running.back().sample.ids.empty());
  };
  Group* chosen = &groups_.begin()->second;
  for (auto& [id, group] : groups_) {
    if (rank(group) >= rank(*chosen)) chosen = &group;
  }
  return *chosen;
}

void Scheduler::reserve_running() {
  decoder_.cache();  // notices new weights
  for (auto& [id, group] : groups_) {
    Jobs& running = group.running;
    if (std::any_of(running.begin(), running.end(),
                    [](const SampleJob& job) { return job.sequence.is_stale(); })) {
      while (!running.empty()) preempt(group, std::prev(running.end()));
    }
  }
  for (auto& [id, group] : groups_) {
    for (auto job = group.running.begin(); job != group.running.end();) {
      if (job->sequence.reserve(job->unwritten(), 1)) {
        ++job;
        continue;
      }
      Group& victim = group_to_shrink();
      const bool is_itself = &victim.running.back() == &*job;
      preempt(victim, std::prev(victim.running.end()));
      ++preemptions_;
      if (is_itself) break;
    }
  }
}

std::vector<SampleJob*> Scheduler::schedule() {
  drop_ended();
  if (groups_.empty()) return {};
  const auto& [id, oldest] = *groups_.begin();
  if (std::exchange(oldest_, id) != id) stalled_steps_ = 0;
  reserve_running();
  admit();
  stalled_steps_ += oldest.running.empty();
  return split_budget();
}

}  // namespace lathe
