#pragma once

#include <string>

#include "backends/host_backend.h"

namespace lathe {

// Another host backend's kernels, launched one by one. Tests override what they watch.
class ForwardingBackend : public HostBackend {
 public:
  explicit ForwardingBackend(Backend& inner) : inner_(inner) {}

  std::string name() const override { return inner_.name(); }
  std::string description() const override { return name(); }
  DType default_compute_dtype() const override { return DType::f32; }
  DType activation_type(DType compute_dtype) const override { return inner_.activation_type(compute_dtype); }
  DType cache_type(const Heads& heads, DType compute_dtype) const override {
    return inner_.cache_type(heads, compute_dtype);
  }
  Form weight_form(WeightUse use, DType stored, DType compute_dtype) const override {
    return inner_.weight_form(use, stored, compute_dtype);
  }
  int64_t weight_bytes(int64_t rows, int64_t cols, Form form) const override {
    return inner_.weight_bytes(rows, cols, form);
  }
  int64_t full_speed_tokens() const override { return inner_.full_speed_tokens(); }
  int64_t workspace_bytes(const Op& op, std::span<const Tensor> operands,
                          const Limits& limits) const override {
    return inner_.workspace_bytes(op, operands, limits);
  }
  void launch(const Op& op, std::span<const Tensor> operands, const Launch& how) override {
    inner_.launch(op, operands, how);
  }

 protected:
  Backend& inner() const { return inner_; }

 private:
  Backend& inner_;
};

}  // namespace lathe
