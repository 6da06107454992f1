#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "eval/task.h"
#include "runtime/cache/cache_plan.h"
#include "runtime/session.h"

// Runs a task on a session's weights. The ranks share out the rows, and every rank makes the same calls.
namespace lathe {

constexpr int64_t kRowsAtOnce = 64;

struct TaskPlan {
  Program program;
  CacheCapacity least, most;  // of the KV cache: that it can run with, and that it can use
};

// For `batch` rows at a time on each rank. `like` gives the compute dtype, the token budget, and the layout
// and sharding of the weights, so that a plan beside a training program needs no other copy of them.
TaskPlan plan_task(const Task& task, const Graph& graph, CompileOptions like, const Backend& backend,
                   int64_t batch);

struct RowResult {
  double loss = 0, tokens = 0;  // sums over the row's trained tokens
  std::string prediction;
  bool is_correct = false;
  bool is_cut = false;                   // at the most new tokens
  std::vector<double> log_probs;         // by choice
  bool is_correct_by_character = false;  // when each log-probability is divided by its choice's length
};

struct TaskCallbacks {
  std::function<bool()> stop;  // asked between runs of the model; it must give every rank the same answer
  std::function<void(int64_t rows_done)> progress;
};

// A result for each row, on every rank. Nothing if it was told to stop.
std::optional<std::vector<RowResult>> run_task(Session& session, const Model& model, const Task& task,
                                               Program program, const CacheCapacity& cache,
                                               const TaskCallbacks& callbacks);

}  // namespace lathe
