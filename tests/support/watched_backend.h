#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "backends/host_backend.h"
#include "runtime/device_context.h"
#include "support/models.h"

namespace lathe {

// The CPU's kernels, presented as an accelerator's. It counts allocations and waits, which a step must avoid.
// Like a CUDA graph, a recording keeps the addresses that it was made with.
class WatchedBackend : public HostBackend {
 public:
  explicit WatchedBackend(Backend& inner) : inner_(inner) {}

  std::string name() const override { return "watched"; }
  std::string description() const override { return name(); }
  DType default_compute_dtype() const override { return DType::f32; }
  DType activation_type(DType compute_dtype) const override { return inner_.activation_type(compute_dtype); }
  Form weight_form(WeightUse use, DType stored, DType compute_dtype) const override {
    return inner_.weight_form(use, stored, compute_dtype);
  }
  int64_t weight_bytes(int64_t rows, int64_t cols, Form form) const override {
    return inner_.weight_bytes(rows, cols, form);
  }
  int64_t full_speed_tokens() const override { return 64; }
  bool is_host() const override { return false; }
  int64_t workspace_bytes(const Op& op, std::span<const Tensor> operands,
                          const Limits& limits) const override {
    return inner_.workspace_bytes(op, operands, limits);
  }
  void launch(const Op& op, std::span<const Tensor> operands, const Launch& how) override {
    inner_.launch(op, operands, how);
  }

  bool can_record() const override { return true; }
  std::function<void()> record(std::span<const Instruction> program) override {
    ++recordings;
    return [this, steps = std::vector(program.begin(), program.end())] {
      for (const Instruction& step : steps) launch(*step.op, step.operands, step.launch);
    };
  }

  // No address is handed out twice, so a stale one is never right by luck.
  Memory allocate(int64_t bytes) override {
    allocated += bytes;
    live += bytes;
    peak = std::max(peak, live);
    return {blocks_.emplace_back(HostBackend::allocate(bytes)).get(),
            [this, bytes](void*) { live -= bytes; }};
  }
  void download(void* to, const void* from, int64_t bytes) override {
    ++waits;
    HostBackend::download(to, from, bytes);
  }
  void synchronize() override { ++waits; }

  int64_t allocated = 0, live = 0, peak = 0;  // bytes
  int64_t waits = 0, recordings = 0;

 private:
  Backend& inner_;
  std::vector<Memory> blocks_;
};

struct WatchedDevice {
  DeviceContext cpu{on_cpu()};
  DeviceContext device{on_cpu(1), std::make_unique<WatchedBackend>(*cpu.backend)};

  WatchedBackend& backend() const { return dynamic_cast<WatchedBackend&>(*device.backend); }
};

}  // namespace lathe
