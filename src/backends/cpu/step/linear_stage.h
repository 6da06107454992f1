#pragma once

#include "backends/backend.h"
#include "backends/cpu/step/matvec.h"
#include "ops/nn/activation.h"

namespace lathe::cpu {

// A linear op of few rows as the tasks of a stage. A task is some columns of the result, with their bias and
// LoRA, and with the activation that follows, if it is fused.
class LinearStage {
 public:
  // Matvec must take the op.
  LinearStage(Context& c, const Instruction& linear);

  // Whether `next` is an activation of the result that the tasks now apply.
  bool fuse(const Instruction& next);

  int64_t tasks() const { return ceil_div(width_, task_cols_); }
  int64_t batch() const { return kBlockCols / task_cols_; }
  WeightPrefetcher::Chunks chunks() const { return matvec_.chunks(tasks(), task_cols_); }
  int64_t packed_input_bytes() const { return matvec_.packed_input_bytes(); }

  // The serial work before the tasks. `serial` has one thread.
  void prepare(Context& serial, void* packed) const;
  void run(const void* packed, int64_t begin, int64_t end, int thread) const;

 private:
  void divide();
  void multiply(const void* packed, int64_t begin, int64_t end, int thread) const;

  Context& c_;
  const LinearOp& op_;
  Args<LinearOp> t_;
  Matvec matvec_;
  ActivationOp activation_;
  Tensor activated_;  // absent unless fused
  int64_t width_, task_cols_ = kBlockCols;
};

}  // namespace lathe::cpu
