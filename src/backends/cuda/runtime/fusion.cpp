#include "backends/cuda/runtime/fusion.h"

#include <algorithm>

#include "backends/cuda/matmul/matvec.h"

namespace lathe::cuda {
namespace {

bool overlap(const Tensor& a, const Tensor& b) {
  const std::less<const void*> before;
  return a && b && before(a.data, b.address(b.rows, 0)) && before(b.data, a.address(a.rows, 0));
}

class Fuser {
 public:
  Fuser(std::span<const Instruction> program, Context& c) : program_(program.begin(), program.end()), c_(c) {}

  void launch_all() {
    while (next_ < program_.size()) {
      if (launch_matvec()) continue;
      const Instruction& instruction = program_[next_++];
      launch_op(*instruction.op, instruction.operands, instruction.launch, c_);
    }
  }

 private:
  template <class Kind>
  const Kind* op_at(size_t index) const {
    return index < program_.size() ? program_[index].op->template get_if<Kind>() : nullptr;
  }

  template <class Kind>
  Args<Kind> operands_at(size_t index) const {
    return by_name<Kind>(std::span<const Tensor>(program_[index].operands));
  }

  // Whether the instruction's operand number `operand` is `value`, which nothing needs afterwards.
  bool consumes(size_t index, int operand, const Tensor& value) const {
    const Instruction& instruction = program_[index];
    return instruction.operands[operand].data == value.data && (instruction.last_uses >> operand & 1);
  }

  // The arena may have placed a later op's output over an earlier op's input, which other blocks of the fused
  // kernel would still be reading.
  static bool can_write(const MatvecArgs& p, const Tensor& y) { return !overlap(y, p.x); }

  bool launch_matvec() {
    const NormOp* norm = op_at<NormOp>(next_);
    const size_t index = norm ? next_ + 1 : next_;
    const LinearOp* linear = op_at<LinearOp>(index);
    if (!linear) return false;
    const auto t = operands_at<LinearOp>(index);
    // The matvec leaves `low`, the last operand, unwritten.
    if (t.low && !consumes(index, static_cast<int>(program_[index].operands.size()) - 1, t.low)) return false;
    MatvecArgs p{t.x, t.weight, t.bias, t.y, linear->lora, t.lora_a, t.lora_b};
    if (norm) {
      const auto n = operands_at<NormOp>(next_);
      if (n.residual || !n.weight || norm->group > 0 || !consumes(index, 0, n.y)) return false;
      p.x = n.x;
      p.norm = *norm;
      p.norm_weight = n.weight;
      p.norm_bias = n.bias;
    }
    if (p.x.rows == 0 || !suits_matvec(p, c_.device) || !can_write(p, p.y)) return false;
    next_ = index + 1;
    if (!fuse_residual(p) && !fuse_activation(p)) {
      fuse_rope(p);
      fuse_cache_write(p);
    }
    matvec(p, c_);
    if (p.cached.cache) {
      c_.launch = program_[next_].launch;
      paged_attention(op_at<CachedAttentionOp>(next_++)->attention, p.cached, c_);
    }
    return true;
  }

  // Fuses the next norm's residual add. That norm then only normalises the sum.
  bool fuse_residual(MatvecArgs& p) {
    if (!op_at<NormOp>(next_)) return false;
    const auto t = operands_at<NormOp>(next_);
    if (!t.residual || !(consumes(next_, 0, p.y) || consumes(next_, 1, p.y))) return false;
    const Tensor other = t.x.data == p.y.data ? t.residual : t.x;
    if (other.data == p.y.data || !can_write(p, t.sum)) return false;
    p.residual = other;
    p.y = t.sum;
    const auto rest = as_list<NormOp, Tensor>({.x = t.sum, .weight = t.weight, .bias = t.bias, .y = t.y});
    program_[next_].operands.assign(rest.begin(), rest.end());
    return true;
  }

  bool fuse_activation(MatvecArgs& p) {
    const ActivationOp* op = op_at<ActivationOp>(next_);
    if (!op || !consumes(next_, 0, p.y) || !can_write(p, operands_at<ActivationOp>(next_).y)) return false;
    p.activation = *op;
    p.y = operands_at<ActivationOp>(next_++).y;
    return true;
  }

  void fuse_rope(MatvecArgs& p) {
    const RopeOp* op = op_at<RopeOp>(next_);
    if (!op || op->inverse || !consumes(next_, 0, p.y) || !can_write(p, operands_at<RopeOp>(next_).y)) return;
    if (operands_at<RopeOp>(next_).table.cols < op->heads.width) return;  // the epilogue rotates whole heads
    const auto t = operands_at<RopeOp>(next_++);
    p.heads = op->heads;
    p.rope_table = t.table;
    p.y = t.y;
  }

  void fuse_cache_write(MatvecArgs& p) const {
    const CachedAttentionOp* op = op_at<CachedAttentionOp>(next_);
    if (!op || op->reads_only() || op->is_int8 || operands_at<CachedAttentionOp>(next_).qkv.data != p.y.data)
      return;
    p.heads = op->attention.heads;
    p.cached = operands_at<CachedAttentionOp>(next_);
  }

  std::vector<Instruction> program_;
  Context& c_;
  size_t next_ = 0;
};

}  // namespace

void launch_op(const Op& op, std::span<const Tensor> operands, const Launch& launch, Context& c) {
  c.launch = launch;
  dispatch([&]<class Kind>(const Kind& kind) { cuda::run(kind, by_name<Kind>(operands), c); }, op);
}

void launch_fused(std::span<const Instruction> program, Context& c) { Fuser(program, c).launch_all(); }

int common_carveout(std::span<const Instruction> program, const Device& device) {
  // Two blocks of attention and one of a matvec. The rest stays L1 cache, which loads in flight need.
  int64_t bytes = 128 << 10;
  for (const Instruction& instruction : program) {
    if (!instruction.op->is<LinearOp>()) continue;
    const auto t = by_name<LinearOp>(std::span<const Tensor>(instruction.operands));
    if (suits_matvec(t.x, t.weight, device)) bytes = std::max(bytes, matvec_shared_bytes_per_sm(t.x));
  }
  return static_cast<int>(std::min<int64_t>(100 * bytes / device.shared_bytes, 100));
}

}  // namespace lathe::cuda
