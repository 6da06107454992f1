#include "backends/cpu/ops/online_cross_entropy.h"

#include <algorithm>
#include <cmath>

#include "backends/cpu/matmul/matmul.h"
#include "backends/cpu/ops/kernels.h"
#include "quant/blocks.h"

namespace lathe::cpu {
namespace {

// A slab's width is a whole number of the matmul's blocks along k, and decides the order of sums. With 512
// rows it takes 6 MiB, which stays in L3.
constexpr int64_t kSlabCols = 3072, kSlabRows = 1024;

// What a row knows of the slabs so far.
struct RunningSoftmax {
  double sum;  // of exp((logit - largest) / temperature)
  float largest, target_logit;
};

// It also holds the targets' rows of the weight.
Tensor slab_buffer(const Args<LinearCrossEntropyOp>& t, void* memory) {
  const int64_t cols = std::max(std::min(kSlabCols, t.weight.rows), t.x.cols);
  return {memory, std::min(kSlabRows, t.x.rows), cols, padded_stride(cols)};
}

// Some rows of the op. Until finish(), dx is the sum of exp(...) * weight over all tokens but the target. The
// target's term is added in f32, because rounding its probability would swamp a confident row's gradient.
class OnlineLoss {
 public:
  OnlineLoss(Context& c, const LinearCrossEntropyOp& op, const Args<LinearCrossEntropyOp>& t, int64_t first,
             int64_t rows)
      : c_(c), op_(op), t_(t), first_(first), buffer_(slab_buffer(t, c.workspace)) {
    running_ = reinterpret_cast<RunningSoftmax*>(buffer_.row(buffer_.rows));
    buffer_.rows = rows;
    std::fill_n(running_, rows, RunningSoftmax{0, -INFINITY, 0});
  }

  void add_slab(int64_t token, int64_t count) {
    const Tensor logits = buffer_.col_range(0, count);
    matmul(c_, logits, {own(t_.x)}, weight_rows(c_.simd, {t_.weight, true}, token, count),
           {op_.compute_dtype});
    c_.for_rows(logits, [&](int64_t row) { exponentiate(row, logits.row(row), token, count); });
    if (!t_.dx) return;
    matmul(c_, own(t_.dx), {logits}, weight_rows(c_.simd, {t_.backward_weight}, token, count),
           {op_.compute_dtype, token > 0});
  }

  void finish() {
    const Tensor weights = buffer_.col_range(0, t_.x.cols);
    if (t_.dx) run(EmbeddingOp{}, {own(t_.targets), t_.weight, weights}, c_);
    c_.for_rows(weights, [&](int64_t row) {
      const RunningSoftmax& running = running_[row];
      const double loss = std::log(running.sum) + (running.largest - running.target_logit) / op_.temperature;
      *t_.losses.row(first_ + row) = static_cast<float>(loss);
      if (!t_.dx) return;
      const double slope = *t_.scale.row(first_ + row) / op_.temperature;
      float *dx = t_.dx.row(first_ + row), *target = weights.row(row);
      c_.simd.scale(dx, static_cast<float>(slope / running.sum), t_.dx.cols, dx);
      c_.simd.scale(target, static_cast<float>(slope * std::expm1(-loss)), t_.dx.cols, target);
      c_.simd.add(dx, target, t_.dx.cols, dx);
    });
  }

 private:
  Tensor own(const Tensor& all) const { return all.row_range(first_, buffer_.rows); }

  void exponentiate(int64_t row, float* logits, int64_t token, int64_t count) const {
    RunningSoftmax& running = running_[row];
    const float largest = c_.simd.largest(logits, count);
    if (largest > running.largest) {
      const float correction = std::exp((running.largest - largest) / op_.temperature);
      running.sum *= correction;
      running.largest = largest;
      if (t_.dx && token > 0)
        c_.simd.scale(t_.dx.row(first_ + row), correction, t_.dx.cols, t_.dx.row(first_ + row));
    }
    const int64_t target = index_at(t_.targets, first_ + row) - token;
    const bool has_target = target >= 0 && target < count;
    if (has_target) running.target_logit = logits[target];
    running.sum += c_.simd.exponentiate(logits, running.largest, 1 / op_.temperature, count, logits);
    if (has_target) logits[target] = 0;
  }

  Context& c_;
  const LinearCrossEntropyOp& op_;
  const Args<LinearCrossEntropyOp>& t_;
  int64_t first_;
  Tensor buffer_;
  RunningSoftmax* running_;
};

}  // namespace

// In fp16, the gradient of the logits has to overflow and underflow as it does on a GPU.
bool has_online_cross_entropy(const LinearCrossEntropyOp& op, const Args<LinearCrossEntropyOp>& t) {
  return !t.d_weight && !t.logit_scale && op.logit_cap == 0 && !has_blocks(t.weight.dtype) &&
         op.compute_dtype != DType::f16;
}

int64_t online_cross_entropy_workspace(const Args<LinearCrossEntropyOp>& t) {
  const Tensor buffer = slab_buffer(t, nullptr);
  return buffer.rows * (buffer.stride * 4 + int64_t{sizeof(RunningSoftmax)});
}

void online_cross_entropy(Context& c, const LinearCrossEntropyOp& op, const Args<LinearCrossEntropyOp>& t) {
  const int64_t chunk = ceil_div(t.x.rows, ceil_div(t.x.rows, kSlabRows)), vocabulary = t.weight.rows;
  for (int64_t first = 0; first < t.x.rows; first += chunk) {
    OnlineLoss loss(c, op, t, first, std::min(chunk, t.x.rows - first));
    for (int64_t token = 0; token < vocabulary; token += kSlabCols)
      loss.add_slab(token, std::min(kSlabCols, vocabulary - token));
    loss.finish();
  }
}

}  // namespace lathe::cpu
