#include "backends/cpu/ops/attention/backward_schedule.h"

#include <functional>

namespace lathe::cpu {
namespace {

class BackwardScheduler {
 public:
  BackwardScheduler(const AttentionOp& op, const std::vector<Span>& tiles) : op_(op), tiles_(tiles) {}

  // Cuts each sequence into chunks of so many tiles. Round r pairs each chunk of queries with the keys that
  // lie r chunks before it, so no two of its tasks share a gradient, and there are no partial sums to reduce.
  BackwardSchedule by_diagonals(int64_t chunk) const {
    BackwardSchedule schedule;
    each_group([&](int64_t first, int64_t end) {
      for (int64_t query = first; query < end; query += chunk) {
        for (int64_t key = query, round = 0; key >= first; key -= chunk, ++round) {
          add(schedule, round,
              {.first_query = query,
               .end_query = std::min(query + chunk, end),
               .first_key = key,
               .end_key = std::min(key + chunk, end),
               .starts_sums = round == 0});
        }
      }
    });
    return schedule;
  }

  // One round, with a task for each of a tile's three gradients. Each computes the scores again.
  BackwardSchedule by_gradients() const {
    BackwardSchedule schedule{.packs_first = true};
    each_group([&](int64_t first, int64_t end) {
      for (int64_t tile = first; tile < end; ++tile) {
        add(schedule, 0, {0, tile, tile + 1, first, tile + 1, 0, true, true, false, false});
        add(schedule, 0, {0, tile, end, tile, tile + 1, 0, true, false, true, false});
        add(schedule, 0, {0, tile, end, tile, tile + 1, 0, true, false, false, true});
      }
    });
    return schedule;
  }

 private:
  // Calls f(first, end) for the tiles of each sequence, together with those that continue it.
  template <class Function>
  void each_group(Function f) const {
    for (int64_t first = 0, end = 1; first < std::ssize(tiles_); first = end++) {
      while (end < std::ssize(tiles_) && tiles_[end].position > 0) ++end;
      f(first, end);
    }
  }

  void add(BackwardSchedule& schedule, int64_t round, BackwardTask task) const {
    for (int64_t query = task.first_query; query < task.end_query; ++query) {
      for (int64_t key = task.first_key; key < task.end_key; ++key)
        task.pairs += sees(op_, tiles_[query], tiles_[key]) ? 1 : 0;
    }
    if (task.pairs == 0) return;
    if (round >= std::ssize(schedule.rounds)) schedule.rounds.resize(round + 1);
    for (task.head = 0; task.head < op_.heads.key_value; ++task.head) schedule.rounds[round].push_back(task);
  }

  const AttentionOp& op_;
  const std::vector<Span>& tiles_;
};

int64_t matmuls_of(const BackwardTask& task) {
  return task.pairs * (1 + (task.queries || task.keys) + task.queries + task.keys + task.values);
}

// Sorts each round, and returns a lower bound on the time, in matmuls of two tiles.
int64_t sort_and_estimate(BackwardSchedule& schedule, int threads) {
  int64_t time = 0;
  for (std::vector<BackwardTask>& round : schedule.rounds) {
    std::ranges::sort(round, std::greater(), matmuls_of);
    int64_t total = 0;
    for (const BackwardTask& task : round) total += matmuls_of(task);
    if (!round.empty()) time += std::max(ceil_div(total, threads), matmuls_of(round.front()));
  }
  return time;
}

}  // namespace

BackwardSchedule schedule_backward(const AttentionOp& op, const std::vector<Span>& tiles, int threads) {
  // A chunk of keys pays for reading a span of queries from memory, and its gradients stay in L2.
  constexpr int64_t kMostTiles = 8, kTasksPerThread = 8;
  const int64_t chunk = std::clamp<int64_t>(
      std::ssize(tiles) * op.heads.key_value / (kTasksPerThread * threads), 1, kMostTiles);
  const BackwardScheduler scheduler(op, tiles);
  BackwardSchedule diagonals = scheduler.by_diagonals(chunk);
  const int64_t time = sort_and_estimate(diagonals, threads);
  if (chunk > 1) return diagonals;
  // Short diagonals leave many threads idle. Eight matmuls for each pair may then be faster than five.
  BackwardSchedule gradients = scheduler.by_gradients();
  return sort_and_estimate(gradients, threads) < time ? gradients : diagonals;
}

}  // namespace lathe::cpu
