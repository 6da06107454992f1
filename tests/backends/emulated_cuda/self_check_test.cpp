#include "check/self_check.h"

#include <gmock/gmock.h>

namespace lathe {
namespace {

std::unique_ptr<DeviceContext> open_gpu(DType type) {
  return std::make_unique<DeviceContext>(
      DeviceOptions{.device = "cuda", .compute_dtype = type, .threads = 1});
}

TEST(CudaSelfCheck, TrainingAndSamplingAgree) {
  for (const DType type : {DType::f32, DType::bf16, DType::f16, DType::e4m3}) {
    for (const Trial& trial : trials_in(type, type == DType::bf16)) {
      const TrialResult result = run_trial(trial, open_gpu, {});
      EXPECT_TRUE(result.passed()) << trial.name() << ": " << result.error << result.failure;
    }
  }
}

TEST(CudaSelfCheck, EachSettingThatItOffersIsAccepted) {
  const std::vector<FastPath> paths = fast_paths_of(*open_gpu(DType::bf16)->backend);
  EXPECT_GE(paths.size(), 5u);
  for (const FastPath& path : paths) {
    ::setenv(path.variable.c_str(), path.value.c_str(), 1);
    EXPECT_NO_THROW(open_gpu(DType::bf16)) << path.value;
    ::unsetenv(path.variable.c_str());
  }
  EXPECT_THAT(cuda_versions(), testing::HasSubstr("cuDNN 9."));
}

}  // namespace
}  // namespace lathe
