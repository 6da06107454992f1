#include "backends/generic_gpu.h"

#include "core/error.h"
#include "ops/fp8.h"
#include "quant/blocks.h"
#include "quant/fp8.h"
#include "quant/row_formats.h"

namespace lathe {
namespace {

class GenericGpu final : public Backend {
 public:
  explicit GenericGpu(int64_t memory) : memory_(memory) {}

  std::string name() const override { return "cuda"; }
  std::string description() const override { return "a generic GPU (kernels' workspaces not counted)"; }

  DType default_compute_dtype() const override { return DType::bf16; }
  DType activation_type(DType compute_dtype) const override { return outside_fp8(compute_dtype); }
  Form weight_form(WeightUse, DType stored, DType compute_dtype) const override {
    return {has_blocks(stored) ? stored : compute_dtype};
  }
  int64_t weight_bytes(int64_t rows, int64_t cols, Form form) const override {
    if (form.formats) return form.formats->plain_bytes(cols);
    return form == kFp8Weight ? fp8_weight_bytes(rows, cols) : plain_bytes(rows, cols, form.dtype);
  }
  int64_t full_speed_tokens() const override { return 16384; }  // as on an A100 or an H100
  int64_t available_memory() const override { return memory_; }
  bool is_host() const override { return false; }
  int64_t workspace_bytes(const Op&, std::span<const Tensor>, const Limits&) const override { return 0; }

  Memory allocate(int64_t) override { refuse(); }
  void upload(void*, const void*, int64_t) override { refuse(); }
  void download(void*, const void*, int64_t) override { refuse(); }
  void copy(void*, const void*, int64_t) override { refuse(); }
  void zero(void*, int64_t) override { refuse(); }
  void synchronize() override { refuse(); }
  void launch(const Op&, std::span<const Tensor>, const Launch&) override { refuse(); }
  void mark_time() override { refuse(); }
  std::vector<double> take_times() override { refuse(); }

 private:
  [[noreturn]] static void refuse() { fail("a generic GPU can only be planned for"); }

  int64_t memory_;
};

}  // namespace

std::unique_ptr<Backend> describe_generic_gpu(int64_t memory) { return std::make_unique<GenericGpu>(memory); }

}  // namespace lathe
