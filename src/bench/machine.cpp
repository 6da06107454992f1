#include <algorithm>
#include <cmath>

#include "bench/workloads.h"
#include "core/error.h"
#include "core/progress.h"
#include "core/random.h"
#include "ops/nn/linear.h"
#include "ops/parameters/derive.h"
#include "quant/fp8.h"

namespace lathe {
namespace {

// The shortest of several runs of x [rows, in] * weight [out, in]^T, with the weight stored in bf16.
double fastest_matmul(DeviceContext& device, int64_t rows, int64_t in, int64_t out) {
  Backend& backend = *device.backend;
  std::vector<Backend::Memory> memory;
  const auto matrix = [&](int64_t height, int64_t width, Form form) {
    memory.push_back(backend.allocate(backend.weight_bytes(height, width, form)));
    return Tensor{memory.back().get(), height, width, width, form.dtype, form.layout};
  };
  // Real values, because multiplying zeros draws less power and runs at a higher clock.
  const auto filled = [&](int64_t height, DType dtype) {
    const Tensor tensor = matrix(height, in, {dtype});
    std::vector<float> values(2 * in), row(in);
    fill_normal(values.data(), 0, 2 * in, 0, 1);
    for (int64_t i = 0; i < height; ++i) {
      convert(row.data(), dtype, &values[i % in], DType::f32, in);
      backend.upload(tensor.address(i, 0), row.data(), in * size_of(dtype));
    }
    return tensor;
  };
  const DType activation = backend.activation_type(device.compute_dtype);
  const Args<LinearOp> t{
      .x = filled(rows, activation),
      .weight = matrix(out, in, backend.weight_form(WeightUse::matmul, DType::bf16, device.compute_dtype)),
      .y = matrix(rows, out, {activation})};
  backend.run(DeriveOp{}, {filled(out, DType::bf16), t.weight});
  const LinearOp op{device.compute_dtype};
  const Backend::Memory workspace =
      backend.allocate(backend.workspace_bytes(op, as_list<LinearOp, Tensor>(t), {}));
  double best = HUGE_VAL;
  for (int i = 0; i < 20; ++i) {
    backend.synchronize();
    const Stopwatch clock;
    backend.run(op, t, {workspace.get()});
    backend.synchronize();
    best = std::min(best, clock.seconds());
  }
  return best;
}

}  // namespace

Figures bench_machine(DeviceContext& device, const BenchOptions&) {
  if (is_fp8(device.compute_dtype)) fail_input("bench machine does not time FP8. Use another --dtype.");
  const int64_t side = device.backend->is_host() ? 2048 : 8192;
  constexpr int64_t kIn = 4096, kOut = 131072;  // 1 GiB in bf16
  const Form form = device.backend->weight_form(WeightUse::matmul, DType::bf16, device.compute_dtype);
  return {{"matmul_gflops", 2 * std::pow(side, 3) / fastest_matmul(device, side, side, side) / 1e9},
          {"read_gb_per_s", static_cast<double>(kIn * kOut * size_of(form.dtype)) /
                                fastest_matmul(device, 1, kIn, kOut) / 1e9}};
}

}  // namespace lathe
