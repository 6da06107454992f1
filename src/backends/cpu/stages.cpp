#include "backends/cpu/stages.h"

#include "core/tensor.h"

namespace lathe::cpu {
namespace {

// Looking at every queue takes each from its owner's cache. That pays only if a stage is late by about as
// long as a task of a small model takes.
constexpr double kStealAfterSeconds = 4e-6;

// Adds to a counter that ends at `total`. If that completes it, clears it for the next stage.
bool completes(std::atomic<int64_t>& counter, int64_t tasks, int64_t total) {
  if (tasks == total) return true;
  if (counter.fetch_add(tasks, std::memory_order_acq_rel) + tasks < total) return false;
  counter.store(0, std::memory_order_relaxed);
  return true;
}

}  // namespace

StageRunner::StageRunner(ThreadPool& threads, WorkStealing& scheduler)
    : threads_(threads), scheduler_(scheduler), groups_(ceil_div(threads.size(), WorkStealing::kGroup)) {}

void StageRunner::begin(std::span<const Stage> stages) {
  stages_ = stages;
  loops_.clear();
  WorkStealing::Loop loop;
  for (const Stage& stage : stages) loops_.push_back(loop = loop.followed_by(stage.tasks, stage.batch));
  scheduler_.reset();
  for (Counter& group : groups_) group.value.store(0, std::memory_order_relaxed);
  root_.value.store(0, std::memory_order_relaxed);
  current_.store(0, std::memory_order_relaxed);
}

void StageRunner::work(int thread) {
  const auto end = static_cast<int32_t>(stages_.size());
  try {
    for (int32_t stage = current_.load(std::memory_order_acquire); stage < end;
         stage = threads_.await_change(current_, stage)) {
      run_tasks(stage, thread, true);
      if (groups_.size() > 1 && !threads_.spin_for_change(current_, stage, kStealAfterSeconds))
        run_tasks(stage, thread, false);
    }
  } catch (...) {
    start(end);  // the failed task is never counted, so nobody else starts a stage
    throw;
  }
}

void StageRunner::run_tasks(int32_t stage, int thread, bool group_only) {
  const WorkStealing::Loop& loop = loops_[stage];
  int64_t finished = 0;
  for (WorkStealing::Range range = scheduler_.take(loop, thread, group_only); range.begin < range.end;
       range = scheduler_.take(loop, thread, group_only)) {
    stages_[stage].run(range.begin, range.end, thread);
    if (group_only) {
      finished += range.end - range.begin;
    } else {
      const int64_t owner = int64_t{range.begin} * threads_.size() / loop.count;
      count_finished(stage, owner / WorkStealing::kGroup, range.end - range.begin);
    }
  }
  if (finished > 0) count_finished(stage, thread / WorkStealing::kGroup, finished);
}

void StageRunner::count_finished(int32_t stage, int64_t group, int64_t tasks) {
  const int64_t count = loops_[stage].count, threads = threads_.size();
  const auto first_of = [&](int64_t index) {
    return ThreadPool::share_start(count, std::min(index * WorkStealing::kGroup, threads), threads);
  };
  const int64_t in_group = first_of(group + 1) - first_of(group);
  if (!completes(groups_[group].value, tasks, in_group) || !completes(root_.value, in_group, count)) return;
  if (stages_[stage].finish) stages_[stage].finish();
  start(stage + 1);
}

void StageRunner::start(int32_t stage) {
  current_ = stage;
  current_.notify_all();
}

}  // namespace lathe::cpu
