// What the backend asks of the runtime, which only the emulation can count.
#include <gmock/gmock.h>

#include <cstdlib>
#include <numeric>

#include "backends/conformance.h"
#include "backends/cuda/backend.h"
#include "backends/devices.h"
#include "backends/emulated_cuda/threads.h"
#include "backends/reference/backend.h"
#include "backends/small_decoder.h"
#include "core/error.h"
#include "ops/nn/attention.h"

namespace lathe {
namespace {

using emulation::counters;
using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;

class CudaHost : public testing::Test {
 protected:
  ~CudaHost() override {
    unsetenv("LATHE_CUDA_DISABLE");
    emulation::cudnn_declines = false;
    emulation::gpus = {};
  }

  static SmallDecoder rotary(Backend& backend, Purpose purpose) {
    return {backend, DType::bf16, DecoderStyle::rotary, purpose};
  }

  // The name of the backend that --device auto takes, and then its warnings.
  static std::string open_auto() {
    ThreadPool threads(1);
    testing::internal::CaptureStderr();
    const std::string name = open_backend("auto", threads, false)->name();
    return name + testing::internal::GetCapturedStderr();
  }

  const std::unique_ptr<Backend> backend_ = cuda::open(false);
};

TEST_F(CudaHost, TrainingAtNewLengthsNeitherAllocatesNorWaitsNorPlans) {
  counters = {};
  SmallDecoder model = rotary(*backend_, Purpose::train);
  model.train({20, 10});
  EXPECT_EQ(counters.plans, 2) << "one forward and one backward, for all blocks";
  counters = {};
  model.train({5, 4, 20});
  model.train({29});
  EXPECT_GT(counters.kernels, 0);
  EXPECT_EQ(counters.allocations + counters.waits + counters.plans + counters.heuristics, 0);
}

TEST_F(CudaHost, ADecodingStepIsOneCudaGraphOfFewKernels) {
  SmallDecoder model = rotary(*backend_, Purpose::decode);
  model.extend({3});
  counters = {};
  for (int step = 0; step < 3; ++step) model.extend({1});
  // Each block has four matvecs, attention and the combining of its splits. Around them are the embedding,
  // the RoPE table, the last norm, the gathering of rows and the logits.
  EXPECT_EQ(counters.kernels, 6 * SmallDecoder::kBlocks + 5);
  EXPECT_EQ(counters.overlapped_kernels, counters.kernels - 1);
  EXPECT_EQ(counters.replays, 3);
  EXPECT_EQ(counters.allocations + counters.waits, 0);
}

TEST_F(CudaHost, QuantizedStepsAreFusedAlikeAndFollowTheReference) {
  const std::unique_ptr<Backend> reference = reference::open();
  for (const DType type : {DType::int8, DType::int4}) {
    SmallDecoder model(*backend_, DType::bf16, DecoderStyle::rotary, Purpose::decode, 64, type);
    SmallDecoder expected(*reference, DType::bf16, DecoderStyle::rotary, Purpose::decode, 64, type);
    // Dequantized to memory, dequantized in registers for the tensor cores, and as matvecs.
    for (const std::vector<int32_t>& counts : {std::vector{30, 4}, std::vector(9, 1), {1, 1, 1}, {1}}) {
      counters = {};
      model.extend(counts);
      expected.extend(counts);
      expect_close(model.output(), expected.output(), 8 * 0x1p-8);
    }
    EXPECT_EQ(counters.kernels, 6 * SmallDecoder::kBlocks + 5);
  }
}

TEST_F(CudaHost, StepsOnBlockFormatsFollowTheReference) {
  const std::unique_ptr<Backend> reference = reference::open();
  SmallDecoder model(*backend_, DType::bf16, DecoderStyle::low_rank, Purpose::decode, 64, DType::blocks);
  SmallDecoder expected(*reference, DType::bf16, DecoderStyle::low_rank, Purpose::decode, 64, DType::blocks);
  // Unpacked to memory, and in registers.
  for (const std::vector<int32_t>& counts : {std::vector{30, 4}, {1, 1, 1}, {1}}) {
    model.extend(counts);
    expected.extend(counts);
    expect_close(model.output(), expected.output(), 8 * 0x1p-8);
  }
}

TEST_F(CudaHost, DequantizingAWeightInChunksChangesNothing) {
  const auto gradients = [](size_t memory_bytes, DType type) {
    emulation::gpus.memory_bytes = memory_bytes;
    const std::unique_ptr<Backend> backend = cuda::open(false);
    SmallDecoder model(*backend, DType::bf16, DecoderStyle::adapted, Purpose::train, 160, type);
    counters = {};
    model.train({35});
    return std::pair{model.gradients(), counters.kernels};
  };
  for (const DType type : {DType::int4, DType::blocks}) {
    const auto whole = gradients(size_t{8} << 30, type), in_chunks = gradients(1 << 20, type);
    EXPECT_TRUE(in_chunks.first == whole.first);
    EXPECT_GT(in_chunks.second, whole.second);
  }
}

TEST_F(CudaHost, Fp8AtNewLengthsNeitherAllocatesNorWaitsNorPlans) {
  SmallDecoder model(*backend_, DType::e4m3, DecoderStyle::rotary, Purpose::train, 64);
  model.train({20, 10});
  counters = {};
  model.train({5, 4, 20});
  EXPECT_EQ(counters.allocations + counters.waits + counters.plans + counters.heuristics, 0);
}

TEST_F(CudaHost, Fp8IsRefusedBelowCapability89) {
  emulation::gpus.architecture = 89;
  EXPECT_EQ(cuda::open(false)->activation_type(DType::e4m3), DType::bf16);
  emulation::gpus.architecture = 86;
  EXPECT_THAT([] { cuda::open(false)->activation_type(DType::e4m3); },
              testing::ThrowsMessage<InputError>(
                  AllOf(HasSubstr("8.9"), HasSubstr("sm_86"), HasSubstr("--dtype bf16"))));
}

TEST_F(CudaHost, FastPathsCanBeLeftOut) {
  const auto step_without = [](const char* paths) {
    setenv("LATHE_CUDA_DISABLE", paths, 1);
    const std::unique_ptr<Backend> backend = cuda::open(false);
    SmallDecoder model = rotary(*backend, Purpose::decode);
    counters = {};
    model.extend({1});
    return model.output();
  };
  const std::vector<float> fused = step_without("");
  EXPECT_EQ(step_without("fusion,overlap"), fused);
  EXPECT_EQ(counters.overlapped_kernels, 0);
  EXPECT_GT(counters.kernels, 10 * SmallDecoder::kBlocks);
  EXPECT_EQ(step_without("graphs"), fused);
  EXPECT_EQ(counters.replays, 0);
  EXPECT_THAT([&] { step_without("graph"); }, testing::ThrowsMessage<InputError>(HasSubstr("'graph'")));
}

TEST_F(CudaHost, WarnsAndFallsBackWhenCudnnDeclines) {
  const auto losses = [](Backend& backend) {
    SmallDecoder model = rotary(backend, Purpose::train);
    model.train({9, 4});
    return model.output();
  };
  const std::vector<float> expected = losses(*backend_);
  emulation::cudnn_declines = true;
  testing::internal::CaptureStderr();
  const std::vector<float> actual = losses(*cuda::open(false));
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("because the emulated cuDNN declined"));
  expect_close(actual, expected, 0x1p-8);
}

TEST_F(CudaHost, DeclinesVersionsOfCudnnThatAreOldOrFaulty) {
  const auto warnings_with = [](size_t version) {
    emulation::gpus.cudnn_version = version;
    counters = {};
    testing::internal::CaptureStderr();
    rotary(*cuda::open(false), Purpose::train).train({3});
    return testing::internal::GetCapturedStderr();
  };
  EXPECT_THAT(warnings_with(90501), HasSubstr("cuDNN 9.5.1 is older than 9.6"));
  EXPECT_THAT(warnings_with(91000), HasSubstr("cuDNN 9.10.0 has known bugs"));
  EXPECT_THAT(warnings_with(91001), HasSubstr("Install 9.10.2"));
  EXPECT_EQ(counters.plans, 0);
  EXPECT_EQ(warnings_with(91002), "");
  EXPECT_EQ(counters.plans, 2);
}

TEST_F(CudaHost, AutoSaysWhyAFailingDriverLeavesItTheCpu) {
  for (const auto& [error, remedy] :
       {std::pair{803, "Reboot"}, {804, "cuda-compat"}, {999, "nvidia_uvm"}, {3, "nvidia-smi"}}) {
    emulation::gpus.status = static_cast<cudaError_t>(error);
    EXPECT_THAT(open_auto(), AllOf(StartsWith("cpu"), HasSubstr(std::to_string(error)), HasSubstr(remedy)));
  }
  emulation::gpus.status = cudaErrorNoDevice;
  EXPECT_EQ(open_auto(), "cpu");
  emulation::gpus.status = cudaErrorInsufficientDriver;
  EXPECT_THAT(open_auto(), AllOf(StartsWith("cpu"), HasSubstr("Update the driver")));
  emulation::gpus.driver_version = 0;
  EXPECT_EQ(open_auto(), "cpu");
}

TEST_F(CudaHost, AutoSaysWhenTheBuildIsForOtherGpus) {
  emulation::gpus.architecture = 86;
  EXPECT_EQ(open_auto(), "cuda") << "machine code for sm_80 runs on it";
  emulation::gpus.architecture_list = {900};
  EXPECT_THAT(open_auto(), AllOf(StartsWith("cpu"), HasSubstr("no kernels"), HasSubstr("ARCHITECTURES=86")));
  emulation::gpus.architecture = 120;
  EXPECT_THAT(open_auto(), AllOf(StartsWith("cuda"), HasSubstr("PTX"), HasSubstr("ARCHITECTURES=120")));
  EXPECT_EQ(open_auto(), "cuda") << "once is enough";
}

TEST_F(CudaHost, DecodingOverlapsKernelsWithOneCarveoutIfTheDriverCan) {
  const auto step_with = [](int driver) {
    emulation::gpus.driver_version = driver;
    const std::unique_ptr<Backend> backend = cuda::open(false);
    SmallDecoder model = rotary(*backend, Purpose::decode);
    counters = {};
    model.extend({1});
    return model.output();
  };
  const std::vector<float> expected = step_with(12020);
  EXPECT_EQ(counters.overlapped_kernels, 0);
  EXPECT_EQ(step_with(12030), expected);
  EXPECT_EQ(counters.overlapped_kernels, counters.kernels - 1);
  EXPECT_EQ(step_with(12080), expected);
  EXPECT_THAT(counters.carveouts, testing::ElementsAre(CUDART_VERSION >= 12080 ? 100 : 0));
  counters = {};
  rotary(*backend_, Purpose::decode).extend({9});
  EXPECT_THAT(counters.carveouts, testing::ElementsAre(0)) << "prefill leaves it to the driver";
}

TEST_F(CudaHost, CudnnsBackwardWorkspaceDoesNotGrowWithTheQueryGroup) {
  constexpr int64_t kTokens = 16384;
  const Heads heads{28, 4, 128};  // Qwen2.5-7B's
  char present = 0;
  const Tensor qkv = Tensor::dense(&present, kTokens, heads.total_width(), DType::bf16),
               y = Tensor::dense(&present, kTokens, heads.query_width(), DType::bf16),
               offsets = Tensor::dense(&present, 9, 1, DType::i32);
  const auto operands = as_list<AttentionBackwardOp, Tensor>({qkv, offsets, {}, y, {}, y, qkv});
  const int64_t bytes = backend_->workspace_bytes(AttentionBackwardOp{{heads, 1}}, operands, {2048});
  // Three gradients in f32 for every query head are the least that cuDNN takes.
  const int64_t least = 3 * y.size() * 4;
  EXPECT_THAT(bytes, AllOf(testing::Ge(least), testing::Le(least * 5 / 4)));
}

// The model has 51 tokens. The conformance suite compares its losses, gradients and logits with the
// reference.
TEST_F(CudaHost, AnOddVocabularyKeepsLargeMatmulsAligned) {
  counters = {};
  rotary(*backend_, Purpose::train).train({20, 10});
  EXPECT_EQ(counters.unaligned_matmuls, 0);
  SmallDecoder model = rotary(*backend_, Purpose::decode);
  model.extend(std::vector(9, 1));
  EXPECT_EQ(counters.unaligned_matmuls, 0);
  EXPECT_EQ(model.output().size(), 9 * 51u);
}

TEST_F(CudaHost, LoraAddsOneKernelToEachMatvecAndFollowsTheReference) {
  const std::unique_ptr<Backend> reference = reference::open();
  for (const auto& [dtype, quantized] : {std::pair<DType, std::optional<DType>>{DType::f32, {}},
                                         {DType::bf16, {}},
                                         {DType::bf16, DType::int4}}) {
    SmallDecoder model(*backend_, dtype, DecoderStyle::low_rank, Purpose::decode, 64, quantized);
    SmallDecoder expected(*reference, dtype, DecoderStyle::low_rank, Purpose::decode, 64, quantized);
    for (const int sequences : {4, 1}) {
      model.poison_arena();
      counters = {};
      model.extend(std::vector(sequences, 1));
      expected.extend(std::vector(sequences, 1));
      expect_close(model.output(), expected.output(), 8 * (dtype == DType::f32 ? 16 * 0x1p-23 : 0x1p-8));
    }
    EXPECT_EQ(counters.kernels, (6 + 4) * SmallDecoder::kBlocks + 5);
    EXPECT_EQ(counters.overlapped_kernels, counters.kernels - 1);
  }
}

TEST_F(CudaHost, TransfersLongerThanThePinnedRingArriveWhole) {
  std::vector<int32_t> sent(11'000'003), received(sent.size());
  std::iota(sent.begin(), sent.end(), 0);
  const int64_t bytes = 4 * std::ssize(sent);
  const Backend::Memory memory = backend_->allocate(bytes);
  backend_->upload(memory.get(), sent.data(), 12);
  backend_->upload(static_cast<char*>(memory.get()) + 12, &sent[3], bytes - 12);
  backend_->download(received.data(), memory.get(), bytes);
  EXPECT_TRUE(received == sent);
}

TEST_F(CudaHost, TimesRiseAcrossCalls) {
  backend_->mark_time();
  backend_->mark_time();
  const std::vector<double> first = backend_->take_times();
  backend_->mark_time();
  ASSERT_EQ(first.size(), 2u);
  EXPECT_LE(first[0], first[1]);
  EXPECT_THAT(backend_->take_times(), testing::ElementsAre(testing::Gt(first[1])));
}

TEST_F(CudaHost, RunningOutOfMemoryNamesTheSize) {
  EXPECT_THAT([&] { backend_->allocate(int64_t{100} << 30); },
              testing::ThrowsMessage<Error>(HasSubstr("100")));
}

}  // namespace
}  // namespace lathe
