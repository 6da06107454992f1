#include "backends/devices.h"

#include <gmock/gmock.h>

#include "core/error.h"

namespace lathe {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Backends, AutoTakesAGpuOnlyIfThereIsOne) {
  ThreadPool threads(1);
  EXPECT_EQ(open_backend("auto", threads)->name(), list_gpus().empty() ? "cpu" : "cuda");
}

TEST(Backends, AskingForAMissingGpuSaysWhatIsMissing) {
  if (!list_gpus().empty()) GTEST_SKIP() << "this machine has a GPU";
  ThreadPool threads(1);
  EXPECT_THAT([&] { open_backend("cuda", threads); },
              ThrowsMessage<InputError>(testing::AllOf(
                  HasSubstr(backend_names().back() == "cuda" ? "NVIDIA driver" : "no CUDA backend"),
                  HasSubstr("--device cpu"))));
}

TEST(Backends, RefusesAnUnknownDevice) {
  ThreadPool threads(1);
  EXPECT_THAT([&] { open_backend("gpu", threads); },
              ThrowsMessage<InputError>(HasSubstr("auto, cpu or cuda")));
}

}  // namespace
}  // namespace lathe
