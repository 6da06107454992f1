#include "backends/reference/backend.h"

#include "backends/host_backend.h"
#include "backends/reference/kernels.h"
#include "quant/blocks.h"
#include "quant/row_formats.h"

namespace lathe::reference {
namespace {

class ReferenceBackend final : public HostBackend {
 public:
  std::string name() const override { return "reference"; }
  std::string description() const override { return "reference (double precision, for checking)"; }
  DType default_compute_dtype() const override { return DType::f32; }
  DType activation_type(DType) const override { return DType::f32; }
  Form weight_form(WeightUse, DType stored, DType) const override { return {stored}; }
  int64_t weight_bytes(int64_t rows, int64_t cols, Form form) const override {
    if (form == kFp8Weight) return fp8_weight_bytes(rows, cols);
    if (form.formats) return form.formats->plain_bytes(cols);
    return plain_bytes(rows, cols, form.dtype);
  }
  int64_t full_speed_tokens() const override { return 64; }
  int64_t workspace_bytes(const Op&, std::span<const Tensor>, const Limits&) const override { return 0; }

  void launch(const Op& op, std::span<const Tensor> operands, const Launch&) override {
    dispatch([&]<class Kind>(const Kind& kind) { reference::run(kind, by_name<Kind>(operands)); }, op);
  }
};

}  // namespace

std::unique_ptr<Backend> open() { return std::make_unique<ReferenceBackend>(); }

}  // namespace lathe::reference
