#include "core/os/prefault.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <future>
#include <thread>
#include <vector>

namespace lathe {
namespace {

using namespace std::chrono_literals;

constexpr int64_t kMappedBytes = 9 << 20;

void* map_pages() {
  return ::mmap(nullptr, kMappedBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

bool is_resident(void* memory) {
  std::vector<unsigned char> pages(kMappedBytes / ::sysconf(_SC_PAGESIZE));
  EXPECT_EQ(::mincore(memory, kMappedBytes, pages.data()), 0);
  return std::ranges::all_of(pages, [](unsigned char page) { return (page & 1) != 0; });
}

TEST(Prefault, GivesEveryPageAndKeepsTheContents) {
  const std::shared_ptr<void> memory(map_pages(), [](void* pages) { ::munmap(pages, kMappedBytes); });
  constexpr int kPopulateWrite = 23;
  if (::madvise(memory.get(), 1, kPopulateWrite) != 0) GTEST_SKIP() << "needs Linux 5.14";
  auto* bytes = static_cast<char*>(memory.get());
  bytes[kMappedBytes / 2] = 7;
  ASSERT_FALSE(is_resident(bytes));
  prefault_in_background(memory, kMappedBytes);
  for (int waits = 0; waits < 6000 && !is_resident(bytes); ++waits) std::this_thread::sleep_for(5ms);
  EXPECT_TRUE(is_resident(bytes));
  EXPECT_EQ(bytes[kMappedBytes / 2], 7);
  EXPECT_EQ(bytes[kMappedBytes - 1], 0);
}

TEST(Prefault, LetsTheMemoryBeReleased) {
  const auto released = std::make_shared<std::promise<void>>();
  prefault_in_background({map_pages(),
                          [released](void* pages) {
                            ::munmap(pages, kMappedBytes);
                            released->set_value();
                          }},
                         kMappedBytes);
  EXPECT_EQ(released->get_future().wait_for(30s), std::future_status::ready);
}

}  // namespace
}  // namespace lathe
