#include "backends/cpu/step/linear_stage.h"

#include "backends/cpu/ops/lora.h"

namespace lathe::cpu {
namespace {

bool share_memory(const Tensor& a, const Tensor& b) {
  const std::less<const void*> before;
  return a && b && before(a.data, b.address(b.rows, 0)) && before(b.data, a.address(a.rows, 0));
}

}  // namespace

LinearStage::LinearStage(Context& c, const Instruction& linear)
    : c_(c),
      op_(linear.op->as<LinearOp>()),
      t_(by_name<LinearOp, Tensor>(linear.operands)),
      matvec_(c, op_.compute_dtype, t_),
      width_(t_.y.cols) {
  divide();
}

// A narrow task has too few sums in flight to keep up with memory, but is better than an idle thread.
void LinearStage::divide() {
  const bool is_float = !has_blocks(t_.weight.dtype);
  task_cols_ = is_float && width_ >= 4 * kBlockCols * c_.thread_count() ? kBlockCols : matvec_.column_unit();
}

bool LinearStage::fuse(const Instruction& next) {
  const auto* activation = next.op->get_if<ActivationOp>();
  if (!activation) return false;
  const Args<ActivationOp> t = by_name<ActivationOp, Tensor>(next.operands);
  // The arena may have given the activation's result the memory of `low`, which other tasks still read.
  if (t.x.data != t_.y.data || t.x.cols != t_.y.cols || t.y.dtype != DType::f32 ||
      share_memory(t.y, t_.low) || t.y.cols % matvec_.column_unit() != 0)
    return false;
  activation_ = *activation;
  activated_ = t.y;
  width_ = t.y.cols;
  divide();
  return true;
}

void LinearStage::prepare(Context& serial, void* packed) const {
  if (t_.low) project_down(serial, op_.lora, t_);
  matvec_.pack_input(packed);
}

void LinearStage::run(const void* packed, int64_t begin, int64_t end, int thread) const {
  const int64_t first = begin * task_cols_, last = std::min(end * task_cols_, width_);
  multiply(packed, first, last, thread);
  if (!activated_) return;
  if (activation_.gated) multiply(packed, width_ + first, width_ + last, thread);
  for (int64_t row = 0; row < t_.y.rows; ++row) {
    const float* x = t_.y.row(row) + first;
    c_.simd.activate(activation_.function, x, activation_.gated ? x + width_ : nullptr, last - first,
                     activated_.row(row) + first);
  }
}

void LinearStage::multiply(const void* packed, int64_t begin, int64_t end, int thread) const {
  matvec_.multiply(packed, begin, end, thread);
  for (int64_t row = 0; t_.bias && row < t_.y.rows; ++row)
    c_.simd.add(t_.y.row(row) + begin, t_.bias.row(0) + begin, end - begin, t_.y.row(row) + begin);
  if (t_.low) add_lora_output(c_, op_.lora, t_, {0, t_.y.rows, begin, end - begin});
}

}  // namespace lathe::cpu
