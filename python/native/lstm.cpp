// The LSTM's ops on another framework's memory, as lathe/_native/lstm.pyi declares them.
#include <dlfcn.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <sys/mman.h>

#include "backends/cpu/backend.h"
#include "backends/cuda/external_stream.h"
#include "bindings.h"
#include "core/error.h"
#include "ops/nn/lstm.h"

namespace lathe::python {
namespace {

// The CPU backend on PyTorch's OpenMP threads, or on our own where it has none.
struct BorrowedCpu {
  explicit BorrowedCpu(int threads) {
    const auto team = reinterpret_cast<ThreadPool::Team>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
    pool = team ? std::make_unique<ThreadPool>(threads, team) : std::make_unique<ThreadPool>(threads);
    backend = cpu::open(*pool, cpu::chosen_instruction_set());
    workspace = backend->allocate(kKeptBytes);
  }

  // Touching fresh pages would cost a small layer as much as a matmul does, so its workspace is kept.
  static constexpr int64_t kKeptBytes = 32 << 20;

  std::unique_ptr<ThreadPool> pool;
  std::unique_ptr<Backend> backend;
  Backend::Memory workspace;
};

// Python threads may call at once, so each has its own.
BorrowedCpu& cpu_with(int threads) {
  thread_local std::unique_ptr<BorrowedCpu> cpu;
  if (!cpu || cpu->pool->size() != threads) cpu = std::make_unique<BorrowedCpu>(threads);
  return *cpu;
}

// A large tensor is a new mapping each time, and touching its small pages can take as long as filling them.
void advise_huge_pages(void* memory, int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  const int64_t skipped = -reinterpret_cast<uintptr_t>(memory) % kHugePage;
  if (bytes >= 2 * kHugePage)
    madvise(static_cast<char*>(memory) + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
}

struct LstmCall {
  int64_t tokens, sequences, input, hidden, width;
  DType type;
  nb::dict buffers;

  // Absent if `buffers` has no such name.
  Tensor get(const char* name, int64_t rows, int64_t cols, DType dtype = DType::f32) const {
    if (!buffers.contains(name)) return {};
    const auto [address, bytes] = nb::cast<std::pair<uintptr_t, int64_t>>(buffers[name]);
    if (bytes != rows * cols * size_of(dtype))
      fail_input("lstm: {} must be {} x {} in {}, but it has {} bytes.", name, rows, cols, name_of(dtype),
                 bytes);
    return Tensor::dense(std::bit_cast<void*>(address), rows, cols, dtype);
  }

  // The operands that the two ops have in common.
  template <class Kind>
  Args<Kind> common() const {
    return {.x = get("x", tokens, input, type),
            .offsets = get("offsets", sequences + 1, 1, DType::i32),
            .rows = get("rows", tokens, 1, DType::i32),
            .weight_ih = get("weight_ih", 4 * hidden, input, type),
            .weight_hh = get("weight_hh", 4 * hidden, width, type),
            .weight_hr = get("weight_hr", width, hidden, type),
            .h0 = get("h0", sequences, width),
            .c0 = get("c0", sequences, hidden),
            .y = get("y", tokens, width, type),
            .gates = get("gates", tokens, 4 * hidden),
            .cells = get("cells", tokens, hidden)};
  }

  auto forward() const {
    Args<LstmOp> t = common<LstmOp>();
    t.bias_ih = get("bias_ih", 1, 4 * hidden);
    t.bias_hh = get("bias_hh", 1, 4 * hidden);
    t.hn = get("hn", sequences, width);
    t.cn = get("cn", sequences, hidden);
    return as_list<LstmOp, Tensor>(t);
  }

  auto backward() const {
    Args<LstmBackwardOp> t = common<LstmBackwardOp>();
    t.dy = get("dy", tokens, width, type);
    t.d_hn = get("d_hn", sequences, width);
    t.d_cn = get("d_cn", sequences, hidden);
    t.dx = get("d_x", tokens, input, type);
    t.d_h0 = get("d_h0", sequences, width);
    t.d_c0 = get("d_c0", sequences, hidden);
    t.d_weight_ih = get("d_weight_ih", 4 * hidden, input);
    t.d_weight_hh = get("d_weight_hh", 4 * hidden, width);
    t.d_weight_hr = get("d_weight_hr", width, hidden);
    t.d_bias_ih = get("d_bias_ih", 1, 4 * hidden);
    t.d_bias_hh = get("d_bias_hh", 1, 4 * hidden);
    return as_list<LstmBackwardOp, Tensor>(t);
  }
};

// `gpu` is -1 for the CPU.
struct LstmPlace {
  int threads, gpu;
  uintptr_t stream;
  nb::callable allocate;  // a tensor of so many bytes on that GPU

  void launch(const Op& op, std::span<const Tensor> operands, const Limits& limits) const {
    gpu < 0 ? launch_on_cpu(op, operands, limits) : launch_on_gpu(op, operands, limits);
  }

  void launch_on_cpu(const Op& op, std::span<const Tensor> operands, const Limits& limits) const {
    const nb::gil_scoped_release released;
    const BorrowedCpu& cpu = cpu_with(threads);
    const int64_t bytes = cpu.backend->workspace_bytes(op, operands, limits);
    const Backend::Memory workspace =
        bytes > BorrowedCpu::kKeptBytes ? cpu.backend->allocate(bytes) : cpu.workspace;
    for (size_t i = 0; i < operands.size(); ++i) {
      if (op.operands()[i].access == Access::write)
        advise_huge_pages(operands[i].data, 4 * operands[i].size());
    }
    cpu.backend->launch(op, operands, {workspace.get(), limits});
  }

  void launch_on_gpu(const Op& op, std::span<const Tensor> operands, const Limits& limits) const {
    nb::object workspace;
    const auto borrow = [&](int64_t bytes) {
      const nb::gil_scoped_acquire gil;
      workspace = allocate(bytes);
      return std::bit_cast<void*>(nb::cast<uintptr_t>(workspace.attr("data_ptr")()));
    };
    without_gil([&] {
      cuda::launch_on_external_stream({gpu, std::bit_cast<void*>(stream), borrow}, op, operands, limits);
    });
  }
};

void run_lstm(const nb::dict& buffers, bool backward, bool reverse, int64_t tokens, int64_t sequences,
              int64_t longest, int64_t input, int64_t hidden, int64_t width, const std::string& dtype,
              int threads, int gpu, uintptr_t stream, const nb::callable& allocate) {
  const DType type = dtype == "bf16" ? DType::bf16 : dtype == "f16" ? DType::f16 : DType::f32;
  if (gpu < 0 && type != DType::f32) fail_input("lstm: the CPU's kernels take f32, not {}.", dtype);
  if (width > hidden || (width < hidden && !buffers.contains("weight_hr")))
    fail_input("lstm: {} hidden units cannot give {} outputs with these weights.", hidden, width);
  if (tokens > INT32_MAX) fail_input("lstm: {} tokens are too many at once. Split the batch.", tokens);
  const LstmCall call{tokens, sequences, input, hidden, width, type, buffers};
  const LstmPlace place{threads, gpu, stream, allocate};
  const LstmOp op{type, reverse};
  if (backward) return place.launch(LstmBackwardOp{op}, call.backward(), {longest});
  place.launch(op, call.forward(), {longest});
}

const Bindings kLstmBindings([](nb::module_& module) {
  nb::module_ lstm = module.def_submodule("lstm");
  lstm.def("has_kernels_for", cuda::has_kernels_for);
  lstm.def("run", run_lstm);
});

}  // namespace
}  // namespace lathe::python
