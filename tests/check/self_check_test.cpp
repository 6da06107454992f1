// The self-check has to notice a faulty kernel, and name the fast path that holds it.
#include "check/self_check.h"

#include <gmock/gmock.h>

#include <cmath>
#include <cstdlib>

#include "lathe/error.h"
#include "ops/ops.h"
#include "support/watched_backend.h"

namespace lathe {
namespace {

using Fault = std::function<void(const Op&, std::span<const Tensor>)>;
using Task = Trial::Task;

const std::vector<FastPath> kPaths{{"innocent", "LATHE_TEST_OFF", "innocent"},
                                   {"guilty", "LATHE_TEST_OFF", "guilty"}};

// The CPU's kernels, with `fault` after each launch unless the guilty path is turned off.
class FaultyBackend final : public WatchedBackend {
 public:
  FaultyBackend(Backend& inner, const Fault& fault) : WatchedBackend(inner) {
    const char* off = std::getenv("LATHE_TEST_OFF");
    if (!off || std::string_view(off) != "guilty") fault_ = fault;
  }

  void launch(const Op& op, std::span<const Tensor> operands, const Launch& how) override {
    WatchedBackend::launch(op, operands, how);
    if (fault_) fault_(op, operands);
  }

 private:
  Fault fault_;
};

TrialResult run_with(const Fault& fault, const Trial& trial, const std::vector<FastPath>& paths = kPaths) {
  const DeviceContext cpu(on_cpu());
  const OpenDevice open = [&](DType type) {
    return std::make_unique<DeviceContext>(DeviceOptions{.compute_dtype = type, .threads = 1},
                                           std::make_unique<FaultyBackend>(*cpu.backend, fault));
  };
  return run_trial(trial, open, paths);
}

// Multiplies one operand of one kind of op.
template <class Kind>
Fault scaling(Tensor Args<Kind>::*operand, float factor) {
  return [=](const Op& op, std::span<const Tensor> operands) {
    if (!op.is<Kind>()) return;
    const Tensor tensor = by_name<Kind>(operands).*operand;
    for (int64_t i = 0; i < tensor.rows; ++i) {
      for (float& value : std::span(tensor.row(i), tensor.cols)) value *= factor;
    }
  };
}

void expect_blamed(const TrialResult& result) {
  EXPECT_FALSE(result.passed()) << result.trial.name();
  EXPECT_EQ(result.culprit.value_or(FastPath{}).name, "guilty") << result.trial.name();
  EXPECT_EQ(std::getenv("LATHE_TEST_OFF"), nullptr);
}

TEST(SelfCheck, ASoundBackendPasses) {
  for (const Task task : {Task::train, Task::sample}) {
    const TrialResult result = run_with({}, {task});
    EXPECT_TRUE(result.passed()) << result.error << result.failure;
    EXPECT_FALSE(result.culprit);
  }
}

TEST(SelfCheck, FindsAGradientThatIsAThousandthOff) {
  expect_blamed(
      run_with(scaling<AttentionBackwardOp>(&Args<AttentionBackwardOp>::d_qkv, 1.001f), {Task::train}));
}

TEST(SelfCheck, FindsAFaultInFp8DespiteItsWideLimit) {
  expect_blamed(run_with(scaling<AttentionBackwardOp>(&Args<AttentionBackwardOp>::d_qkv, 0.5f),
                         {Task::train, DType::e4m3}));
}

TEST(SelfCheck, FindsAFaultyOptimizer) {
  expect_blamed(run_with(scaling<AdamWOp>(&Args<AdamWOp>::weights, 0.99f), {Task::train}));
}

TEST(SelfCheck, FindsAFaultThatOnlyDecodingMeets) {
  for (const float factor : {1.01f, NAN}) {
    const Fault fault = scaling<CachedAttentionOp>(&Args<CachedAttentionOp>::y, factor);
    expect_blamed(run_with(fault, {Task::sample}));
  }
}

TEST(SelfCheck, FindsASamplerThatReportsTheWrongToken) {
  const Fault fault = [](const Op& op, std::span<const Tensor> operands) {
    if (op.is<SampleOp>()) {
      const Tensor tokens = by_name<SampleOp>(operands).tokens;
      std::fill_n(tokens.row<int32_t>(0), tokens.rows, 7);
    }
  };
  expect_blamed(run_with(fault, {Task::sample}));
}

TEST(SelfCheck, ReportsAnErrorThatNoFastPathExplains) {
  const Fault fault = [](const Op&, std::span<const Tensor>) { throw Error("an illegal address"); };
  const TrialResult result = run_with(fault, {Task::train}, {kPaths.front()});
  EXPECT_EQ(result.failure, "an illegal address");
  EXPECT_FALSE(result.passed() || result.culprit);
}

TEST(SelfCheck, EachOfTheCpusSettingsChangesItsKernels) {
  const DeviceContext usual(on_cpu());
  std::string before = usual.backend->description();
  for (const FastPath& path : fast_paths_of(*usual.backend)) {
    EXPECT_THAT(before, testing::HasSubstr(path.name));
    ::setenv(path.variable.c_str(), path.value.c_str(), 1);
    before = DeviceContext(on_cpu()).backend->description();
    ::unsetenv(path.variable.c_str());
    EXPECT_THAT(before, testing::Not(testing::HasSubstr(path.name + ",")));
  }
  EXPECT_THAT(before, testing::HasSubstr("portable"));
}

}  // namespace
}  // namespace lathe
