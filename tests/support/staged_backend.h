#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "backends/devices.h"
#include "core/error.h"

namespace lathe {

// Collectives on device memory, by way of the host's.
class StagedCommunicator final : public Communicator {
 public:
  StagedCommunicator(Backend& backend, Ranks& ranks)
      : backend_(backend), size_(ranks.size()), hosts_(connect_hosts(ranks)) {}

  Ticket all_gather(void* all, int64_t bytes) override {
    return staged(all, size_ * bytes, [&](void* copy) { return hosts_->all_gather(copy, bytes); });
  }
  Ticket reduce_scatter(void* all, int64_t count, DType type) override {
    return staged(all, size_ * count * size_of(type),
                  [&](void* copy) { return hosts_->reduce_scatter(copy, count, type); });
  }
  Ticket all_reduce(void* values, int64_t count, DType type) override {
    return staged(values, count * size_of(type),
                  [&](void* copy) { return hosts_->all_reduce(copy, count, type); });
  }
  Ticket send_receive(Transfer, Transfer) override { fail("only collectives are staged"); }
  void wait(Ticket) override {}

 private:
  template <class Collective>
  Ticket staged(void* memory, int64_t bytes, Collective collective) {
    std::vector<std::byte> copy(bytes);
    backend_.download(copy.data(), memory, bytes);
    hosts_->wait(collective(copy.data()));
    backend_.upload(memory, copy.data(), bytes);
    return 0;
  }

  Backend& backend_;
  int64_t size_;
  std::unique_ptr<Communicator> hosts_;
};

// A device that several ranks may share, which NCCL does not allow. So one GPU can check the programs of
// many.
class StagedBackend final : public Backend {
 public:
  explicit StagedBackend(const std::string& device) : inner_(open_backend(device, threads_, true)) {}

  std::unique_ptr<Communicator> connect(Ranks& ranks) override {
    return std::make_unique<StagedCommunicator>(*inner_, ranks);
  }

  std::string name() const override { return inner_->name(); }
  std::string description() const override { return inner_->description(); }
  DType default_compute_dtype() const override { return inner_->default_compute_dtype(); }
  DType activation_type(DType compute_dtype) const override { return inner_->activation_type(compute_dtype); }
  Form weight_form(WeightUse use, DType stored, DType compute_dtype) const override {
    return inner_->weight_form(use, stored, compute_dtype);
  }
  int64_t weight_bytes(int64_t rows, int64_t cols, Form form) const override {
    return inner_->weight_bytes(rows, cols, form);
  }
  int64_t full_speed_tokens() const override { return inner_->full_speed_tokens(); }
  int64_t available_memory() const override { return inner_->available_memory(); }
  Memory allocate(int64_t bytes) override { return inner_->allocate(bytes); }
  bool is_host() const override { return inner_->is_host(); }
  void upload(void* to, const void* from, int64_t bytes) override { inner_->upload(to, from, bytes); }
  void download(void* to, const void* from, int64_t bytes) override { inner_->download(to, from, bytes); }
  void copy(void* to, const void* from, int64_t bytes) override { inner_->copy(to, from, bytes); }
  void zero(void* memory, int64_t bytes) override { inner_->zero(memory, bytes); }
  void synchronize() override { inner_->synchronize(); }
  int64_t workspace_bytes(const Op& op, std::span<const Tensor> operands,
                          const Limits& limits) const override {
    return inner_->workspace_bytes(op, operands, limits);
  }
  void launch(const Op& op, std::span<const Tensor> operands, const Launch& how) override {
    inner_->launch(op, operands, how);
  }
  void prepare(std::span<const Instruction> program) override { inner_->prepare(program); }
  void mark_time() override { inner_->mark_time(); }
  std::vector<double> take_times() override { return inner_->take_times(); }

 private:
  ThreadPool threads_{1};
  std::unique_ptr<Backend> inner_;
};

}  // namespace lathe
