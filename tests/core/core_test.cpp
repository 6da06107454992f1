#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>
#include <sched.h>

#include <cmath>
#include <numeric>
#include <set>

#include "core/dtype.h"
#include "core/json.h"
#include "core/limits.h"
#include "core/os/terminal.h"
#include "core/progress.h"
#include "core/random.h"
#include "core/threads.h"
#include "support/files.h"

namespace lathe {
namespace {

TEST(DType, EverySixteenBitValueSurvivesWidening) {
  for (uint32_t bits = 0; bits < 0x10000; ++bits) {
    const float half = f16_to_float(bits), brain = bf16_to_float(bits);
    ASSERT_TRUE(std::isnan(half) ? std::isnan(round_to(DType::f16, half)) : float_to_f16(half) == bits);
    ASSERT_TRUE(std::isnan(brain) ? std::isnan(round_to(DType::bf16, brain)) : float_to_bf16(brain) == bits);
  }
}

TEST(DType, TiesRoundToEven) {
  EXPECT_EQ(round_to(DType::bf16, 257), 256);
  EXPECT_EQ(round_to(DType::bf16, 259), 260);
  EXPECT_EQ(round_to(DType::f16, 2049), 2048);
  EXPECT_EQ(round_to(DType::f16, 2051), 2052);
  EXPECT_EQ(round_to(DType::f16, 0x1p-25f), 0);
  EXPECT_EQ(round_to(DType::f16, 65519), 65504);
  EXPECT_EQ(round_to(DType::f16, 65520), INFINITY);
}

RC_GTEST_PROP(Random, AShuffleIsAPermutation, (uint64_t key)) {
  const int64_t size = *rc::gen::inRange(1, 600);
  std::set<int64_t> seen;
  for (int64_t i = 0; i < size; ++i) seen.insert(shuffled(i, size, key));
  RC_ASSERT(std::ssize(seen) == size);
  RC_ASSERT(*seen.begin() == 0);
  RC_ASSERT(*seen.rbegin() == size - 1);
}

TEST(Random, NormalNumbersHaveTheirDeviationHoweverTheyAreSplit) {
  std::vector<float> whole(100000), tail(1001);
  fill_normal(whole.data(), 0, std::ssize(whole), 7, 0.5f);
  fill_normal(tail.data(), 500, std::ssize(tail), 7, 0.5f);
  EXPECT_TRUE(std::equal(tail.begin(), tail.end(), whole.begin() + 500));
  EXPECT_NEAR(std::accumulate(whole.begin(), whole.end(), 0.0) / 1e5, 0, 0.005);
  EXPECT_NEAR(std::inner_product(whole.begin(), whole.end(), whole.begin(), 0.0) / 1e5, 0.25, 0.005);
}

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

TEST(Files, AnUncommittedWriteLeavesTheOldFileAndNothingElse) {
  const TempFolder folder;
  const Path path = folder.write("weights", "old");
  AtomicFile(path).write("new");
  EXPECT_EQ(read_file(path), "old");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);
}

TEST(Json, ErrorsGiveFileAndLine) {
  EXPECT_THAT([] { parse_json("{\n\"a\": 1,\n}", "f.json", 10); }, refuses_with("f.json:12"));
  EXPECT_THAT([] { parse_json(std::string(100000, '['), "f.json"); }, refuses_with("nested"));
}

TEST(Json, ParsesAsTheLibraryDoes) {
  for (const int keys : {0, 3, 16, 17, 90}) {
    std::string text = R"([null, true, -1, 18446744073709551615, 1.5, "\u00e9", [[]], {"z": {})";
    for (int i = 0; i < keys; ++i) text += fmt::format(R"(, "{}": [{}])", random_bits(keys, i) % 12, i);
    text += "}]";
    EXPECT_EQ(parse_json(text, "f.json").dump(), Json::parse(text).dump());
  }
  EXPECT_THAT([] { parse_json("[\n1e999]", "f.json"); }, refuses_with("f.json:2", "overflow"));
  EXPECT_THAT([] { parse_json("", "f.json"); }, refuses_with("f.json:1"));
}

TEST(Json, TheNumberOfValuesIsLimited) {
  EXPECT_THAT([] { parse_json("[" + std::string(kMostJsonValues, ','), "f.json"); },
              refuses_with("f.json:1", "more than 16000000 values"));
}

TEST(Terminal, OnlyControlCharactersAreSpeltOut) {
  EXPECT_EQ(escape_controls("é\u00a0\u20ac\t\n\\\xc2"), "é\u00a0\u20ac\t\n\\\xc2");
  EXPECT_EQ(escape_controls("\x1b[m\r\x7f\xc2\xc2\x9b"), "\\u001b[m\\u000d\\u007f\xc2\\u009b");
}

TEST(Progress, FormatsFigures) {
  EXPECT_EQ(format_count(1234567), "1,234,567");
  EXPECT_EQ(format_count(-123), "-123");
  EXPECT_EQ(format_bytes(3 << 29), "1.50 GiB");
  EXPECT_EQ(format_duration(3725), "1:02:05");
}

}  // namespace
}  // namespace lathe
