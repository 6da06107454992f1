#include "backends/cpu/backend.h"

#include <cstdlib>

#include "backends/cpu/matmul/block_weight.h"
#include "backends/cpu/matmul/matmul.h"
#include "backends/cpu/matmul/quantized_weight.h"
#include "backends/cpu/matmul/weight_matmul.h"
#include "backends/cpu/ops/kernels.h"
#include "backends/cpu/step/decoding_step.h"
#include "backends/host_backend.h"
#include "core/error.h"

namespace lathe::cpu {
namespace {

class CpuBackend final : public HostBackend {
 public:
  CpuBackend(ThreadPool& threads, const VectorKernels& simd, MatmulProvider provider)
      : context_(threads, simd), serial_context_(one_thread_, simd) {
    if (provider == MatmulProvider::onednn) context_.library = open_onednn(simd, threads.size());
  }

  bool has_library() const { return context_.library != nullptr; }

  std::string name() const override { return "cpu"; }

  std::string description() const override {
    const int threads = context_.thread_count();
    return fmt::format("cpu ({}{}, {} thread{})", context_.simd.name, context_.library ? " with oneDNN" : "",
                       threads, threads == 1 ? "" : "s");
  }

  DType default_compute_dtype() const override {
    return context_.simd.native_bf16 ? DType::bf16 : DType::f32;
  }

  // Matmuls round their inputs to the compute dtype, which is where bf16 is faster. Everything else stays in
  // f32. fp16 is no faster, but overflows and underflows as it does on a GPU.
  DType activation_type(DType) const override { return DType::f32; }

  // Keys are stored in pairs of columns.
  DType cache_type(const Heads& heads, DType compute_dtype) const override {
    return compute_dtype == DType::bf16 && heads.width % 2 == 0 ? DType::bf16 : DType::f32;
  }

  Form weight_form(WeightUse use, DType stored, DType compute_dtype) const override {
    if (use == WeightUse::low_rank) return {DType::f32};
    if (has_blocks(stored)) return {stored, Layout::packed};
    const DType dtype = compute_dtype == DType::f32 ? stored : compute_dtype;
    // One copy of a 16-bit checkpoint serves forward and backward. Backward transposes it on the fly, for 2%
    // of our microkernels' time. AMX is so much faster that it would wait for the transpose.
    const bool transposes_on_the_fly = dtype == DType::bf16 && stored != DType::f32 && !context_.library;
    return {dtype,
            use == WeightUse::matmul || transposes_on_the_fly ? Layout::packed : Layout::packed_transposed};
  }

  int64_t weight_bytes(int64_t rows, int64_t cols, Form form) const override {
    if (form == kFp8Weight) return fp8_weight_bytes(rows, cols);
    if (form.formats && form.layout == Layout::plain) return form.formats->plain_bytes(cols);
    if (form.formats) return packed_block_bytes(context_.simd, *form.formats, cols);
    if (form.layout == Layout::plain) return plain_bytes(rows, cols, form.dtype);
    if (is_quantized(form.dtype)) return packed_quantized_bytes(rows, cols, form.dtype);
    if (form.layout == Layout::packed_transposed) std::swap(rows, cols);
    return ceil_div(rows, context_.simd.panel_width) * panel_bytes(context_.simd, cols, form.dtype);
  }

  // Each weight is then used 512 times for one load from memory, which hides the load. Many threads also need
  // more rows to share.
  int64_t full_speed_tokens() const override { return context_.thread_count() <= 16 ? 512 : 1024; }

  int64_t workspace_bytes(const Op& op, std::span<const Tensor> operands, const Limits&) const override {
    return dispatch(
        [&]<class Kind>(const Kind& kind) { return workspace(kind, by_name<Kind>(operands), context_.simd); },
        op);
  }

  void prepare(std::span<const Instruction> program) override {
    Tensor earlier;
    for (const Instruction& step : program) {
      // Which experts will run is not known ahead, so nothing prefetches them.
      if (step.op->is<ExpertLinearOp>()) earlier = by_name<ExpertLinearOp, Tensor>(step.operands).weight;
      if (!step.op->is<LinearOp>()) continue;
      const Tensor weight = by_name<LinearOp, Tensor>(step.operands).weight;
      if (earlier) context_.prefetcher.note(earlier, chunks_of(context_, weight));
      earlier = weight;
    }
  }

  void launch(const Op& op, std::span<const Tensor> operands, const Launch& launch) override {
    cpu::launch(context_, op, operands, launch.workspace);
  }

  bool can_record() const override { return true; }

  std::function<void()> record(std::span<const Instruction> program) override {
    return [step = std::make_shared<DecodingStep>(context_, serial_context_, program)] { step->run(); };
  }

 private:
  ThreadPool one_thread_{1};
  Context context_, serial_context_;
};

// Our microkernels keep the vector units as busy as oneDNN's do. AMX's matrix units are faster, and only
// oneDNN uses them.
MatmulProvider fastest_provider(const VectorKernels& simd) {
  const char* variable = std::getenv("LATHE_PRODUCTS");
  const std::string wanted = variable ? variable : "";
  if (wanted.empty()) return simd.native_bf16 && has_amx() ? MatmulProvider::onednn : MatmulProvider::own;
  if (wanted != "own" && wanted != "onednn") fail_input("LATHE_PRODUCTS={}: expected own or onednn.", wanted);
  return wanted == "own" ? MatmulProvider::own : MatmulProvider::onednn;
}

}  // namespace

void launch(Context& c, const Op& op, std::span<const Tensor> operands, void* workspace) {
  c.workspace = static_cast<float*>(workspace);
  dispatch([&]<class Kind>(const Kind& kind) { cpu::run(kind, by_name<Kind>(operands), c); }, op);
}

std::unique_ptr<Backend> open(ThreadPool& threads, const VectorKernels& simd, MatmulProvider provider) {
  return std::make_unique<CpuBackend>(
      threads, simd, provider == MatmulProvider::fastest ? fastest_provider(simd) : provider);
}

bool uses_onednn(const Backend& backend) {
  const auto* cpu = dynamic_cast<const CpuBackend*>(&backend);
  return cpu && cpu->has_library();
}

}  // namespace lathe::cpu
