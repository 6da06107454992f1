#include "backends/cpu/work_stealing.h"

#include <gtest/gtest.h>

#include <stdexcept>
#include <utility>

#include "backends/cpu/backend.h"
#include "backends/cpu/context.h"
#include "core/random.h"

namespace lathe {
namespace {

TEST(WorkStealing, SchedulesEveryIndexOnceAndKeepsBatchesApart) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    uint64_t counter = 0;
    const auto below = [&](int limit) { return static_cast<int>(random_bits(seed, counter++) % limit); };
    const int threads = 1 + below(20), present = 1 + below(threads);
    cpu::WorkStealing scheduler(threads);
    scheduler.reset();
    cpu::WorkStealing::Loop loop;
    for (int round = 0; round < 3; ++round) {
      const cpu::WorkStealing::Loop earlier = std::exchange(loop, loop.followed_by(below(90), 1 + below(8)));
      std::vector<int> taken(loop.count);
      for (auto range = scheduler.take(loop, 0); range.begin < range.end;
           range = scheduler.take(loop, below(present))) {
        EXPECT_EQ(range.begin / loop.batch, (range.end - 1) / loop.batch);
        for (int i = range.begin; i < range.end; ++i) ++taken.at(i);
        const auto late = scheduler.take(earlier, below(threads));
        EXPECT_EQ(late.begin, late.end) << "a thread that lags behind got a task, with seed " << seed;
      }
      EXPECT_EQ(taken, std::vector<int>(loop.count, 1)) << "seed " << seed;
    }
  }
}

TEST(Stages, EachStartsOnceTheOneBeforeHasFinished) {
  for (const int threads : {1, 2, 3, 20}) {
    ThreadPool pool(threads);
    cpu::Context c(pool, cpu::chosen_instruction_set());
    // A task adds one to its element, and the serial work checks and clears them all.
    std::vector<int> runs(70);
    int finished = 0;
    std::vector<cpu::Stage> stages;
    for (int s = 0; s < 60; ++s) {
      const auto tasks = static_cast<int64_t>(1 + random_bits(threads, s) % runs.size());
      const auto run = [&, s](int64_t begin, int64_t end, int) {
        for (int64_t i = begin; i < end; ++i) runs[i] += finished == s ? 1 : 100;
      };
      stages.push_back({tasks, run, 1 + s % 4, [&, tasks] {
                          for (int64_t i = 0; i < std::ssize(runs); ++i)
                            EXPECT_EQ(std::exchange(runs[i], 0), i < tasks ? 1 : 0);
                          ++finished;
                        }});
    }
    for (int region = 0; region < 20; ++region) {
      c.run(stages);
      EXPECT_EQ(std::exchange(finished, 0), 60);
    }
  }
}

TEST(Stages, AFailureEndsTheRegionAndTheNextOneRuns) {
  ThreadPool pool(12);
  cpu::Context c(pool, cpu::chosen_instruction_set());
  std::atomic<int64_t> later = 0;
  const cpu::Stage failing{30, [](int64_t begin, int64_t, int) {
                             if (begin == 17) throw std::runtime_error("task 17");
                           }};
  const cpu::Stage counting{30, [&](int64_t begin, int64_t end, int) { later += end - begin; }};
  EXPECT_THROW(c.run(std::vector{failing, counting}), std::runtime_error);
  EXPECT_EQ(later, 0);
  c.run(std::vector{counting, counting});
  EXPECT_EQ(later, 60);
}

}  // namespace
}  // namespace lathe
