#pragma once

#include <future>
#include <memory>
#include <vector>

#include "backends/cuda/runtime/context.h"
#include "backends/cuda/vendor/cudnn_plan.h"

namespace lathe::cuda {

// Decides which attention goes to cuDNN, and keeps one plan for each shape and capacity.
class AttentionPlans {
 public:
  explicit AttentionPlans(bool enabled) : enabled_(enabled) {}

  // Needs no plan, so that compiling a program stays quick.
  int64_t workspace(const AttentionOp& op, const Args<AttentionOp>& t, const Context& c) const;
  int64_t workspace(const AttentionBackwardOp& op, const Args<AttentionBackwardOp>& t,
                    const Context& c) const;

  // If this is attention for cuDNN, starts to plan it on another thread.
  void prepare(const Instruction& instruction, const Context& c);

  // False if our own kernels have to do it.
  bool run(const AttentionOp& op, const Args<AttentionOp>& t, Context& c);
  bool run(const AttentionBackwardOp& op, const Args<AttentionBackwardOp>& t, Context& c);

 private:
  struct Entry {
    AttentionShape shape;
    std::future<std::unique_ptr<CudnnPlan>> pending;
    std::unique_ptr<CudnnPlan> plan;  // null if cuDNN declined
    Backend::Memory own_workspace;    // only if the plan needs more than was estimated
  };
  using Operands = Args<AttentionBackwardOp>;

  bool suits_cudnn(const AttentionOp& op, const Operands& t, const Context& c) const;
  int64_t workspace_for(const AttentionOp& op, const Operands& t, const Context& c) const;
  Entry& entry_for(const AttentionShape& shape, const Device& device);
  void finish_planning(Entry& entry);
  bool run_plan(const AttentionOp& op, const Operands& t, Context& c);

  bool enabled_;
  bool warned_ = false;
  std::vector<Entry> entries_;
};

// Fills `layout` from a batch's offsets. Sequences past the batch's own are empty.
void write_ragged_layout(const AttentionShape& shape, const Tensor& offsets, const RaggedLayout& layout,
                         Context& c);

}  // namespace lathe::cuda
