#include "core/threads.h"

#include <sched.h>

#include <ctime>
#include <thread>

#include "support/files.h"

namespace lathe {
namespace {

TEST(Threads, EveryTaskRunsOnceWithMoreThreadsThanCpus) {
  ThreadPool pool(16);
  std::vector<int> runs(37);
  for (int loop = 0; loop < 2000; ++loop) pool.for_each(37, [&](int64_t i, int) { ++runs[i]; });
  EXPECT_THAT(runs, testing::Each(2000));
}

TEST(Threads, TheEarliestFailureReachesTheCaller) {
  ThreadPool pool(4);
  const auto task = [](int64_t i, int) {
    if (i % 10 == 3) throw InputError("task " + std::to_string(i) + ".");
  };
  EXPECT_THAT([&] { pool.for_each(100, task); }, refuses_with("task 3."));
}

TEST(Threads, LocalRanksShareTheCpus) {
  const int alone = default_thread_count();
  ::setenv("OMPI_COMM_WORLD_LOCAL_SIZE", "4", 1);
  EXPECT_EQ(default_thread_count(), std::max(alone / 4, 1));
  ::unsetenv("OMPI_COMM_WORLD_LOCAL_SIZE");
}

TEST(Threads, TheDefaultFollowsTheAffinity) {
  std::thread([] {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(::sched_getcpu(), &one);
    ASSERT_EQ(::sched_setaffinity(0, sizeof one, &one), 0);
    EXPECT_EQ(default_thread_count(), 1);
  }).join();
}

TEST(Threads, ThoseThatWaitGoToSleep) {
  for (const int threads : {2, 16}) {
    ThreadPool pool(threads);
    const std::clock_t start = std::clock();
    pool.for_each(threads, [](int64_t i, int) {
      std::this_thread::sleep_for(std::chrono::milliseconds(i == 1 ? 100 : 1));
    });
    // CPU time, which a busy machine does not stretch. One spinning thread would use all 100 ms.
    EXPECT_LT(std::clock() - start, CLOCKS_PER_SEC / 20);
  }
}

}  // namespace
}  // namespace lathe
