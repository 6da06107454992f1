#include "backends/cuda/backend.h"

#include <algorithm>
#include <atomic>
#include <bit>

#include "backends/cuda/gpus.h"
#include "backends/cuda/matmul/matmul.h"
#include "backends/cuda/ops/attention/attention_plans.h"
#include "backends/cuda/runtime/communicator.h"
#include "backends/cuda/runtime/fast_paths.h"
#include "backends/cuda/runtime/fusion.h"
#include "backends/cuda/runtime/transfers.h"
#include "core/error.h"
#include "core/os/launcher.h"
#include "core/progress.h"
#include "ops/fp8.h"
#include "quant/blocks.h"
#include "quant/row_formats.h"

namespace lathe::cuda {
namespace {

// The libraries load their kernels on first use, and CUDA graphs take some memory too.
constexpr int64_t kLibraryBytes = 768 << 20;
constexpr int kFirstWithFp8 = 89;
// The first drivers known to capture programmatic dependent launch in a graph, and a launch's own carve-out.
constexpr int kDriverWithPdl = 12030, kDriverWithCarveout = 12080;

Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return {stream, cudaStreamDestroy};
}

// Machine code runs only within its major version. The driver compiles PTX when the first kernel is loaded,
// so this comes before that wait.
void warn_if_compiled_from_ptx(const cudaDeviceProp& gpu) {
  const int architecture = gpu.major * 10 + gpu.minor;
  int nearest = 0;
  for (const int built : built_architectures()) {
    if (built <= architecture) nearest = std::max(nearest, built);
  }
  static std::atomic<int> warned_of = 0;
  if (nearest == 0 || nearest / 10 == gpu.major || warned_of.exchange(architecture) == architecture) return;
  warn(
      fmt::format("this build has no machine code for the GPU ({}), so the driver has to compile its PTX, "
                  "which is slow the "
                  "first time. Configure it with -DCMAKE_CUDA_ARCHITECTURES={}.",
                  title_of(gpu), architecture));
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(int index, const cudaDeviceProp& gpu, bool deterministic)
      : title_(title_of(gpu)), uuid_(gpu.uuid), clock_hertz_(attribute(cudaDevAttrClockRate, index) * 1e3) {
    context_ = {.device = device_of(index, gpu),
                .deterministic = deterministic,
                .stream = stream_.get(),
                .scratch = scratch_.get(),
                .cublaslt = cublaslt_.get(),
                .attention_plans = &attention_plans_};
    // Kernels compiled for an older GPU run on a newer one, but lack the wait of programmatic dependent
    // launch.
    fast_.overlap = fast_.overlap && compiled_architecture() >= 90 && driver_version() >= kDriverWithPdl;
    check(cudaEventRecord(last_mark_.get(), stream_.get()), "marking the time");
  }
  CudaBackend(const CudaBackend&) = delete;
  CudaBackend& operator=(const CudaBackend&) = delete;
  ~CudaBackend() override { cudaStreamSynchronize(stream_.get()); }

  std::string name() const override { return "cuda"; }
  std::string description() const override { return fmt::format("cuda ({})", title_); }

  DType default_compute_dtype() const override { return DType::bf16; }
  DType activation_type(DType compute_dtype) const override {
    if (!is_fp8(compute_dtype)) return compute_dtype;
    if (context_.device.architecture < kFirstWithFp8) {
      fail_input(
          "--dtype fp8 needs a GPU of capability 8.9 (Ada or Hopper) or later, and this one is older ({}). "
          "Use --dtype bf16.",
          title_);
    }
    if (compiled_architecture() < kFirstWithFp8) {
      fail_input(
          "--dtype fp8: this build's kernels are for GPUs without FP8. Configure it with "
          "-DCMAKE_CUDA_ARCHITECTURES={}.",
          context_.device.architecture);
    }
    return outside_fp8(compute_dtype);
  }

  // cuBLASLt wants both operands in one type.
  Form weight_form(WeightUse, DType stored, DType compute_dtype) const override {
    return {has_blocks(stored) ? stored : compute_dtype};
  }
  int64_t weight_bytes(int64_t rows, int64_t cols, Form form) const override {
    if (form.formats) return form.formats->plain_bytes(cols);
    return form == kFp8Weight ? fp8_weight_bytes(rows, cols) : plain_bytes(rows, cols, form.dtype);
  }

  // About a row of 128 x 128 tiles for each SM, so that a narrow model's matmuls still come in several waves.
  int64_t full_speed_tokens() const override {
    return 128 *
           static_cast<int64_t>(std::bit_floor(static_cast<unsigned>(context_.device.sm_count * 5 / 4)));
  }

  // At the highest clock. Cards of the other architectures differ among themselves.
  double peak_flops(DType compute_dtype) const override {
    const int architecture = context_.device.architecture;
    const double tensor = architecture == 80    ? 2048
                          : architecture == 90  ? 4096
                          : architecture == 100 ? 8192
                                                : 0;
    const double per_clock = compute_dtype != DType::f32 ? tensor : architecture == 80 ? 128 : 256;
    return (is_fp8(compute_dtype) ? 2 : 1) * per_clock * context_.device.sm_count * clock_hertz_;
  }

  int64_t available_memory() const override {
    size_t free = 0, total = 0;
    check(cudaMemGetInfo(&free, &total), "asking for free memory");
    return std::max<int64_t>(static_cast<int64_t>(free) - kLibraryBytes, 0);
  }

  Memory allocate(int64_t bytes) override {
    Memory memory = allocate_on_device(bytes);
    zero(memory.get(), bytes);
    return memory;
  }

  bool is_host() const override { return false; }
  void upload(void* to, const void* from, int64_t bytes) override { transfers_.upload(to, from, bytes); }
  void download(void* to, const void* from, int64_t bytes) override {
    transfers_.download(to, from, bytes);
    abort_status_->throw_if_aborted();
  }

  void copy(void* to, const void* from, int64_t bytes) override {
    if (bytes > 0)
      check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream_.get()), "copying");
  }

  void zero(void* memory, int64_t bytes) override {
    if (bytes > 0) check(cudaMemsetAsync(memory, 0, bytes, stream_.get()), "zeroing memory");
  }

  void synchronize() override {
    check(cudaStreamSynchronize(stream_.get()), "running kernels");
    abort_status_->throw_if_aborted();
  }

  int64_t workspace_bytes(const Op& op, std::span<const Tensor> operands, const Limits&) const override {
    return dispatch(
        [&]<class Kind>(const Kind& kind) { return workspace(kind, by_name<Kind>(operands), context_); }, op);
  }

  void launch(const Op& op, std::span<const Tensor> operands, const Launch& launch) override {
    launch_op(op, operands, launch, context_);
  }

  void prepare(std::span<const Instruction> program) override {
    for (const Instruction& instruction : program) attention_plans_.prepare(instruction, context_);
  }

  bool can_record() const override { return fast_.graphs; }

  std::function<void()> record(std::span<const Instruction> program) override {
    Context capture = context_;
    capture.pdl_enabled = fast_.overlap;
    capture.after_own_kernel = false;
    if (fast_.overlap && driver_version() >= kDriverWithCarveout)
      capture.carveout = common_carveout(program, context_.device);
    // Relaxed, so that a library may load a kernel, and another thread may plan, in the meantime.
    check(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeRelaxed), "capturing a CUDA graph");
    cudaGraph_t graph = nullptr;
    try {
      if (fast_.fusion) {
        launch_fused(program, capture);
      } else {
        for (const Instruction& step : program) launch_op(*step.op, step.operands, step.launch, capture);
      }
    } catch (...) {
      if (cudaStreamEndCapture(stream_.get(), &graph) == cudaSuccess) cudaGraphDestroy(graph);
      throw;
    }
    check(cudaStreamEndCapture(stream_.get(), &graph), "capturing a CUDA graph");
    cudaGraphExec_t ready = nullptr;
    const cudaError_t status = cudaGraphInstantiateWithFlags(&ready, graph, 0);
    cudaGraphDestroy(graph);
    check(status, "capturing a CUDA graph");
    return [step = std::shared_ptr<CUgraphExec_st>(ready, cudaGraphExecDestroy), stream = stream_] {
      check(cudaGraphLaunch(step.get(), stream.get()), "replaying a CUDA graph");
    };
  }

  std::unique_ptr<Communicator> connect(Ranks& ranks) override {
    return connect_gpus(ranks, {context_.device.index, uuid_, stream_, abort_status_});
  }

  void mark_time() override {
    check(cudaEventRecord(marks_.emplace_back(make_event(cudaEventDefault)).get(), stream_.get()),
          "marking the time");
  }

  // Measured from each event to the next, because CUDA gives times as floats, which are too coarse for a long
  // run.
  std::vector<double> take_times() override {
    synchronize();
    std::vector<double> times;
    times.reserve(marks_.size());
    for (const Event& mark : marks_) {
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, last_mark_.get(), mark.get()), "reading the time");
      times.push_back(last_time_ += milliseconds * 1e-3);
      last_mark_ = mark;
    }
    marks_.clear();
    return times;
  }

 private:
  std::string title_;
  cudaUUID_t uuid_;
  double clock_hertz_;  // asked once, as the driver is slow to answer
  FastPaths fast_;
  Stream stream_ = make_stream();
  std::shared_ptr<CublasLt> cublaslt_ = open_cublaslt();
  Memory scratch_ = allocate_on_device(Context::kScratchBytes);
  Transfers transfers_{stream_.get()};
  AttentionPlans attention_plans_{fast_.cudnn};
  std::shared_ptr<AbortStatus> abort_status_ = std::make_shared<AbortStatus>();
  Context context_;
  std::vector<Event> marks_;
  Event last_mark_ = make_event(cudaEventDefault);
  double last_time_ = 0;
};

}  // namespace

bool is_built() { return true; }

std::unique_ptr<Backend> open(bool deterministic) {
  // A launcher may show each rank only its own GPU. Ranks that do share one may sample, and connect() refuses
  // them.
  const int index = local_rank() % count_gpus();
  const cudaDeviceProp gpu = properties_of(index);
  if (gpu.major < 8)
    fail_input("the GPU ({}) is too old. Lathe needs sm_80 (Ampere) or later.", title_of(gpu));
  if (const cudaError_t status = cudaSetDevice(index); status != cudaSuccess)
    fail_input("the GPU cannot be used ({}). Check nvidia-smi.", cudaGetErrorString(status));
  warn_if_compiled_from_ptx(gpu);
  if (compiled_architecture() == 0) {
    fail_input(
        "this build has no kernels for the GPU ({}). Configure it with -DCMAKE_CUDA_ARCHITECTURES={}{}.",
        title_of(gpu), gpu.major, gpu.minor);
  }
  return std::make_unique<CudaBackend>(index, gpu, deterministic);
}

}  // namespace lathe::cuda
