#include "backends/cuda/matmul/blocks.h"
#include "backends/cuda/matmul/matmul.h"
#include "backends/cuda/matmul/matvec.h"
#include "backends/cuda/ops/kernels.h"
#include "backends/cuda/ops/lora.h"
#include "ops/fp8.h"
#include "quant/blocks.h"

namespace lathe::cuda {
namespace {

// Sets y to the matmul's result plus the bias and LoRA's update.
void matmul_with_epilogue(const Lora& lora, const Args<LinearOp>& t, MatmulArgs args, Context& c) {
  // cuBLASLt's own bias has the output's type, and only its kernels for plain, aligned cases are sure to have
  // one.
  const bool plain = t.y.dtype == t.x.dtype && has_aligned_rows(args.a) && has_aligned_rows(args.b) &&
                     has_aligned_rows(t.y) && t.y.cols % kFastMultiple == 0 && !has_blocks(args.b.dtype);
  if (!lora.slices.empty() || (t.bias && !plain)) {
    begin_output(lora, t, c);
    args.write = Write::add;
  } else if (t.bias) {
    args.bias = Tensor::dense(c.launch.workspace, 1, t.bias.cols, t.y.dtype);
    copy_matrix(t.bias, args.bias, c);
  }
  matmul(args, c);
}

// Does all of backward but its two large matmuls, and returns whether dx's matmul must accumulate.
Write begin_backward(const Lora& lora, const Args<LinearBackwardOp>& t, Context& c) {
  // First, while the end of dy is still in the L2 cache.
  if (t.d_bias)
    add_row_sum(t.dy, Tensor::dense(c.launch.workspace, row_sum_parts(t.dy.rows), t.dy.cols), t.d_bias, c);
  lora_backward(lora, t, c);
  return lora.slices.empty() ? Write::replace : Write::add;
}

// Takes the forward workspace, and returns where the matmul writes. The logits of an odd vocabulary go to
// padded rows first, because those who read y expect it dense.
Tensor take_workspace(const LinearOp& op, const Args<LinearOp>& t, const Context& c,
                      BumpAllocator& allocator) {
  allocator.take(std::max({lora_workspace(op.lora, t), t.bias.size() * size_of(t.y.dtype),
                           dequantize_workspace_bytes(t.weight, t.x.dtype, c.device)}));
  if (t.y.dtype != DType::f32 || t.x.dtype == DType::f32 || t.y.cols % kFastMultiple == 0) return t.y;
  return allocator.take(t.y.rows, padded_stride(t.y.cols)).col_range(0, t.y.cols);
}

}  // namespace

int64_t workspace(const LinearOp& op, const Args<LinearOp>& t, const Context& c) {
  BumpAllocator allocator;
  take_workspace(op, t, c, allocator);
  return allocator.used();
}

void run(const LinearOp& op, const Args<LinearOp>& t, Context& c) {
  if (t.y.rows == 0) return;
  const bool adapted = !op.lora.slices.empty();
  if (suits_matvec(t.x, t.weight, c.device) && (!adapted || t.y.dtype == t.x.dtype)) {
    if (!adapted) return matvec(MatvecArgs{t.x, t.weight, t.bias, t.y}, c);
    begin_output(op.lora, t, c);
    return matvec(MatvecArgs{.x = t.x, .weight = t.weight, .y = t.y, .residual = t.y}, c);
  }
  BumpAllocator allocator(c.launch.workspace);
  Args<LinearOp> padded = t;
  padded.y = take_workspace(op, t, c, allocator);
  matmul_with_epilogue(op.lora, padded,
                       {MatmulKind::forward, t.x, t.weight, padded.y, Write::replace, c.launch.workspace}, c);
  copy_matrix(padded.y, t.y, c);
}

int64_t workspace(const LinearBackwardOp& op, const Args<LinearBackwardOp>& t, const Context& c) {
  return std::max({lora_workspace(op.forward.lora, t), row_sum_parts(t.dy.rows) * t.d_bias.size() * 4,
                   dequantize_workspace_bytes(t.weight, t.dy.dtype, c.device)});
}

void run(const LinearBackwardOp& op, const Args<LinearBackwardOp>& t, Context& c) {
  if (t.dy.rows == 0) return;
  const Write write = begin_backward(op.forward.lora, t, c);
  if (t.dx) matmul({MatmulKind::dgrad, t.dy, t.weight, t.dx, write, c.launch.workspace}, c);
  if (t.d_weight) matmul({MatmulKind::wgrad, t.dy, t.x, t.d_weight, Write::add}, c);
}

int64_t workspace(const Fp8LinearOp& op, const Args<Fp8LinearOp>& t, const Context& c) {
  return workspace(op.linear, t.linear, c);
}

void run(const Fp8LinearOp& op, const Args<Fp8LinearOp>& t, Context& c) {
  if (t.x.cast.rows == 0) return;
  Args<LinearOp> plain = t.linear;
  plain.x.dtype = op.linear.compute_dtype;  // even if it is absent, x tells the type of activations
  const Fp8<Tensor> weight = fp8_parts(plain.weight);
  matmul_with_epilogue(
      op.linear.lora, plain,
      fp8_matmul_args(MatmulKind::forward, t.x.cast, t.x.scale, weight.cast, weight.scale, plain.y), c);
}

int64_t workspace(const Fp8LinearBackwardOp& op, const Args<Fp8LinearBackwardOp>& t, const Context& c) {
  return workspace(op.linear, t.linear, c);
}

void run(const Fp8LinearBackwardOp& op, const Args<Fp8LinearBackwardOp>& t, Context& c) {
  const int64_t rows = t.dy.cast.rows;
  if (rows == 0) return;
  const Write write = begin_backward(op.linear.forward.lora, t.linear, c);
  if (t.linear.dx) {
    const Fp8<Tensor> weight = fp8_parts(t.linear.weight);
    matmul(fp8_matmul_args(MatmulKind::dgrad, t.dy.cast, t.dy.scale, weight.transposed, weight.scale,
                           t.linear.dx, write),
           c);
  }
  if (t.linear.d_weight) {
    matmul(fp8_matmul_args(MatmulKind::wgrad, filled_transpose(t.dy, rows), t.dy.scale,
                           filled_transpose(t.x, rows), t.x.scale, t.linear.d_weight, Write::add),
           c);
  }
}

}  // namespace lathe::cuda
