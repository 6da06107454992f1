#include "backends/cpu/matmul/weight_matmul.h"
#include "backends/cpu/ops/kernels.h"
#include "backends/cpu/ops/lora.h"

namespace lathe::cpu {
namespace {

Tensor low_gradient(const Args<LinearBackwardOp>& t, void* memory) {
  return {memory, t.dy.rows, t.lora_a.rows, round_up(t.lora_a.rows, 16)};
}

}  // namespace

int64_t workspace(const LinearOp&, const Args<LinearOp>& t, const VectorKernels&) {
  return weight_matmul_workspace(t.x, {t.weight, true});
}

void run(const LinearOp& op, const Args<LinearOp>& t, Context& c) {
  if (t.low) project_down(c, op.lora, t);
  const auto epilogue = [&](const Block& block, int) {
    for (int64_t row = block.row; t.bias && row < block.row + block.rows; ++row) {
      c.simd.add(t.y.row(row) + block.col, t.bias.row(0) + block.col, block.cols, t.y.row(row) + block.col);
    }
    add_lora_output(c, op.lora, t, block);
  };
  weight_matmul(c, t.y, t.x, {t.weight, true}, {op.compute_dtype, false, c.workspace, std::cref(epilogue)});
}

int64_t workspace(const LinearBackwardOp&, const Args<LinearBackwardOp>& t, const VectorKernels&) {
  return t.dy.rows * low_gradient(t, nullptr).stride * 4 +
         (t.dx ? weight_matmul_workspace(t.dy, {t.weight}) : 0);
}

void run(const LinearBackwardOp& op, const Args<LinearBackwardOp>& t, Context& c) {
  const Lora& lora = op.forward.lora;
  const Tensor d_low = low_gradient(t, c.workspace);
  void* workspace = d_low.row(d_low.rows);
  if (t.lora_a) project_gradient_down(c, lora, t, d_low);
  if (t.d_lora_a) add_lora_gradients(c, lora, t, d_low);
  const auto epilogue = [&](const Block& block, int thread) {
    if (t.lora_a) add_lora_input_gradient(c, lora, t, d_low, block, thread);
  };
  if (t.dx)
    weight_matmul(c, t.dx, t.dy, {t.weight},
                  {op.forward.compute_dtype, false, workspace, std::cref(epilogue)});
  if (t.d_weight) matmul(c, t.d_weight, {t.dy, true}, {t.x}, {op.forward.compute_dtype, true});
  c.for_ranges(t.d_bias.cols, c.grain(t.d_bias.cols, 256, 16), [&](int64_t begin, int64_t end, int) {
    float* sum = t.d_bias.row(0) + begin;
    for (int64_t row = 0; row < t.dy.rows; ++row) c.simd.add(sum, t.dy.row(row) + begin, end - begin, sum);
  });
}

}  // namespace lathe::cpu
