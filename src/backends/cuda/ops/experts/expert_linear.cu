#include "backends/cuda/ops/experts/grouped_matmul.cuh"
#include "backends/cuda/ops/kernels.h"

namespace lathe::cuda {
namespace {

// Describes an op's tensors to grouped_matmul().
class ExpertOperands {
 public:
  ExpertOperands(const ExpertLinearOp& op, const Routes<Tensor>& routes, const Tensor& gates, Context& c)
      : op_(op), routes_(routes), gates_(gates), c_(c) {}

  ExpertMatrices stack(const Tensor& tensor) const {
    ExpertMatrices m = whole(tensor);
    m.start = m.rows = static_cast<int>(tensor.rows / op_.experts);
    m.step = 1;
    if (is_quantized(tensor.dtype)) m.scales = BlockMatrix(tensor).all_scales;
    if (tensor.formats) m.blocks = SegmentRows(tensor, tensor.formats->segments.front());
    return m;
  }

  ExpertMatrices interleaved(const Tensor& tensor) const {
    ExpertMatrices m = stack(tensor);
    m.start = 1;
    m.step = static_cast<int>(op_.experts);
    return m;
  }

  ExpertMatrices routed(const Tensor& tensor, bool by_token = false) const {
    ExpertMatrices m = whole(tensor);
    m.bounds = routes_.bounds.row<int32_t>(0);
    m.slots = routes_.slots.row<int32_t>(0);
    m.top = by_token ? static_cast<int>(op_.top) : 0;
    return m;
  }

  ExpertMatrices gated(ExpertMatrices m) const {
    m.gates = gates_.row(0);
    return m;
  }

  template <Major kA, Major kB>
  void multiply(const GroupedMatmul& p) const {
    grouped_matmul<kA, kB>(p, op_.experts, routes_.slots.rows, op_.compute_dtype, c_);
  }

 private:
  static ExpertMatrices whole(const Tensor& t) {
    return {t.data, t.stride, static_cast<int>(t.cols), t.dtype};
  }

  const ExpertLinearOp& op_;
  const Routes<Tensor>& routes_;
  const Tensor& gates_;
  Context& c_;
};

// Each token's row is the sum of its routed rows, times their gates if there are any.
template <class T>
__global__ void sum_by_token_kernel(Packs packs, int top, View<float> from, View<int32_t> rows,
                                    View<float> gates, View<T> to) {
  const Packs::Position p = packs.mine();
  if (p.count == 0) return;
  Floats sum;
  for (int j = 0; j < top; ++j) {
    const Floats terms = load(from.at(*rows.at(p.row, j), p.col), p.count);
    const float gate = gates ? *gates.at(p.row, j) : 1;
#pragma unroll
    for (int i = 0; i < kPack; ++i) sum[i] += gate * terms[i];
  }
  store(to.at(p.row, p.col), p.count, sum);
}

void sum_by_token(const Tensor& from, const Tensor& rows, const Tensor& gates, const Tensor& to, Context& c) {
  const Packs packs(to.rows, to.cols);
  with_type(to.dtype, [&]<class T>(T) {
    launch(c, sum_by_token_kernel<T>, packs.grid(), packs, rows.cols, from, rows, gates, to);
  });
}

template <class T>
__global__ void clear_other_rows_kernel(Packs packs, const int32_t* bounds, int experts, View<T> matrix) {
  const Packs::Position p = packs.mine();
  if (p.count > 0 && (p.row < bounds[0] || p.row >= bounds[experts]))
    store(matrix.at(p.row, p.col), p.count, Floats{});
}

// Zeroes the routed rows of the experts that other ranks hold.
void clear_other_rows(const ExpertLinearOp& op, const Tensor& bounds, const Tensor& matrix, Context& c) {
  if (op.other_experts == 0 || !matrix) return;
  const Packs packs(matrix.rows, matrix.cols);
  with_type(matrix.dtype, [&]<class T>(T) {
    launch(c, clear_other_rows_kernel<T>, packs.grid(), packs, bounds.row<int32_t>(0), op.experts, matrix);
  });
}

// A warp for each routed row. `ungated` is dx before the gate.
template <class T>
__global__ void expert_gate_backward_kernel(ExpertMatrices dy, int experts, int in, View<float> ungated,
                                            View<T> x, View<float> gates, View<float> bias, View<T> dx,
                                            View<float> d_gates) {
  const int row = static_cast<int>(blockIdx.x), slot = dy.slots[row];
  float sum = 0;
  for (int j = lane_index(); j < in; j += kWarp) {
    if (d_gates) sum += *ungated.at(row, j) * widen(*x.at(row, j));
    *dx.at(row, j) = narrow<T>(gates.data[slot] * *ungated.at(row, j));
  }
  if (!d_gates) return;
  if (bias && row >= dy.bounds[0] && row < dy.bounds[experts]) {
    const int64_t expert = last_at_or_before(row, experts, [&](int e) { return dy.bounds[e]; });
    const T* gradients = static_cast<const T*>(dy.data) + slot / dy.top * dy.stride;
    for (int j = lane_index(); j < dy.cols; j += kWarp)
      sum += widen(gradients[j]) * bias.data[expert * dy.cols + j];
  }
  sum = warp_reduce(sum);
  if (lane_index() == 0) d_gates.data[slot] = sum;
}

// A thread for each pack of d_bias, which has a row for each expert.
template <class T>
__global__ void expert_bias_gradient_kernel(Packs packs, ExpertMatrices dy, View<float> d_bias) {
  const Packs::Position p = packs.mine();
  if (p.count == 0) return;
  const int expert = static_cast<int>(p.row);
  Floats sum = load(d_bias.at(p.row, p.col), p.count);
  for (int row = 0; row < dy.row_count(expert); ++row) {
    const Floats terms = dy.read<T>(expert, row, static_cast<int>(p.col));
#pragma unroll
    for (int i = 0; i < kPack; ++i) sum[i] += terms[i];
  }
  store(d_bias.at(p.row, p.col), p.count, sum);
}

struct ExpertGradientBuffers {
  Tensor d_low, routed_dx;

  ExpertGradientBuffers(const Args<ExpertLinearBackwardOp>& t, BumpAllocator& allocator)
      : d_low(allocator.take(t.routes.slots.rows, t.low.cols)),
        routed_dx(allocator.take(t.routes.slots.rows, t.dx.cols)) {}
};

}  // namespace

int64_t workspace(const ExpertLinearOp&, const Args<ExpertLinearOp>& t, const Context&) {
  return t.gates ? 4 * t.x.rows * t.y.cols : 0;
}

void run(const ExpertLinearOp& op, const Args<ExpertLinearOp>& operands, Context& c) {
  const auto t = with_own_bounds(op, operands);
  const ExpertOperands as(op, t.routes, t.gates, c);
  const Tensor outputs = t.gates ? Tensor::dense(c.launch.workspace, t.x.rows, t.y.cols) : t.y;
  const ExpertMatrices x = as.routed(t.x, !t.gates), y = as.routed(outputs), low = as.routed(t.low);
  for (const Tensor& matrix : {outputs, t.low}) clear_other_rows(op, t.routes.bounds, matrix, c);
  as.multiply<Major::k, Major::k>({.result = y, .a = x, .b = as.stack(t.weight), .bias = t.bias.row(0)});
  if (t.low) {
    as.multiply<Major::k, Major::k>({.result = low, .a = x, .b = as.stack(t.lora_a), .scale = op.lora_scale});
    as.multiply<Major::k, Major::mn>({y, low, as.interleaved(t.lora_b), true});
  }
  if (t.gates) sum_by_token(outputs, t.routes.rows, t.gates, t.y, c);
}

int64_t workspace(const ExpertLinearBackwardOp&, const Args<ExpertLinearBackwardOp>& t, const Context&) {
  BumpAllocator allocator;
  [[maybe_unused]] const ExpertGradientBuffers buffers(t, allocator);
  return allocator.used();
}

void run(const ExpertLinearBackwardOp& backward, const Args<ExpertLinearBackwardOp>& operands, Context& c) {
  const ExpertLinearOp& op = backward.forward;
  const auto t = with_own_bounds(op, operands);
  const ExpertOperands as(op, t.routes, t.gates, c);
  BumpAllocator allocator(c.launch.workspace);
  const ExpertGradientBuffers buffers(t, allocator);
  const ExpertMatrices x = as.routed(t.x, !t.gates), dy = as.routed(t.dy, static_cast<bool>(t.gates)),
                       d_low = as.routed(buffers.d_low), dx = as.routed(buffers.routed_dx);
  if (t.lora_a) as.multiply<Major::k, Major::k>({d_low, dy, as.interleaved(t.lora_b), false, op.lora_scale});
  if (t.d_lora_a) {
    as.multiply<Major::mn, Major::mn>({as.stack(t.d_lora_a), as.gated(d_low), x, true});
    as.multiply<Major::mn, Major::mn>({as.interleaved(t.d_lora_b), as.routed(t.low), as.gated(dy), true});
  }
  if (t.d_weight) as.multiply<Major::mn, Major::mn>({as.stack(t.d_weight), as.gated(dy), x, true});
  if (t.d_bias) {
    const Packs packs(op.experts, t.dy.cols);
    with_type(t.dy.dtype, [&]<class T>(T) {
      launch(c, expert_bias_gradient_kernel<T>, packs.grid(), packs, as.gated(dy),
             Tensor::dense(t.d_bias.data, op.experts, t.dy.cols));
    });
  }
  if (!t.dx) return;
  clear_other_rows(op, t.routes.bounds, buffers.routed_dx, c);
  as.multiply<Major::k, Major::mn>({dx, dy, as.stack(t.weight)});
  if (t.lora_a) as.multiply<Major::k, Major::mn>({dx, d_low, as.stack(t.lora_a), true});
  if (!t.gates) return sum_by_token(buffers.routed_dx, t.routes.rows, {}, t.dx, c);
  with_type(t.dx.dtype, [&]<class T>(T) {
    launch(c, expert_gate_backward_kernel<T>, {.x = t.dx.rows, .threads = kWarp}, dy, op.experts, t.dx.cols,
           buffers.routed_dx, t.x, t.gates, t.bias, t.dx, t.d_gates);
  });
}

}  // namespace lathe::cuda
