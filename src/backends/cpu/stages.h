#pragma once

#include <atomic>
#include <functional>
#include <span>
#include <vector>

#include "backends/cpu/work_stealing.h"
#include "core/threads.h"

namespace lathe::cpu {

// A parallel loop as a value, so that many can run in one parallel region. Its tasks may start no loop.
struct Stage {
  int64_t tasks = 0;
  std::function<void(int64_t begin, int64_t end, int thread)> run;
  int64_t batch = 1;  // as in WorkStealing::Loop
  // Optional serial work, for the thread that finishes the last task, before the next stage starts.
  std::function<void()> finish;
};

// Takes the threads of one parallel region through stages in order. Between stages is a combining-tree
// barrier that counts tasks and not threads, so it needs no particular thread: each group of threads has a
// counter, and only the thread that completes a group's tasks goes to the root.
class StageRunner {
 public:
  StageRunner(ThreadPool& threads, WorkStealing& scheduler);

  // Each stage must have a task.
  void begin(std::span<const Stage> stages);
  // For each thread of the region. Returns once all stages are done, or a task has thrown.
  void work(int thread);

 private:
  struct alignas(64) Counter {
    std::atomic<int64_t> value = 0;
  };

  void run_tasks(int32_t stage, int thread, bool group_only);
  void count_finished(int32_t stage, int64_t group, int64_t tasks);
  void start(int32_t stage);

  ThreadPool& threads_;
  WorkStealing& scheduler_;
  std::span<const Stage> stages_;
  std::vector<WorkStealing::Loop> loops_;
  std::vector<Counter> groups_;
  Counter root_;
  alignas(64) std::atomic<int32_t> current_ = 0;
};

}  // namespace lathe::cpu
