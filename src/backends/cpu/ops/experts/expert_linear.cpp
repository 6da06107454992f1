#include <cstring>

#include "backends/cpu/matmul/grouped_matmul.h"
#include "backends/cpu/ops/kernels.h"

namespace lathe::cpu {
namespace {

// Rows that LoRA takes at a time.
constexpr int64_t kExpertTileRows = 24;

RoutedRows routed(const Tensor& matrix, const Routes<Tensor>& routes, bool by_token) {
  return {matrix, by_token ? routes.slots.row<int32_t>(0) : nullptr, static_cast<int32_t>(routes.rows.cols)};
}

// A matrix whose rows do not fall on the same cache sets.
Tensor padded(void* memory, int64_t rows, int64_t cols) { return {memory, rows, cols, padded_stride(cols)}; }
int64_t padded_floats(int64_t rows, int64_t cols) { return rows * padded_stride(cols); }

// Some routed rows, one under another: where they lie, or else copied into `buffer`.
Tensor contiguous(const RoutedRows& from, int64_t first, int64_t count, float* buffer) {
  if (!from.slots) return from.matrix.row_range(first, count);
  const Tensor copy = padded(buffer, count, from.matrix.cols);
  for (int64_t i = 0; i < count; ++i) std::copy_n(from.row(first + i), copy.cols, copy.row(i));
  return copy;
}

// Each token's row of `to` is the sum of its routed rows, times their gates if there are any.
void sum_by_token(Context& c, const Tensor& from, const Routes<Tensor>& routes, const Tensor& gates,
                  const Tensor& to) {
  c.for_rows(to, [&](int64_t token) {
    c.simd.sum_rows(from.row(0), from.stride, routes.rows.row<int32_t>(token), row_or_null(gates, token),
                    routes.rows.cols, to.cols, to.row(token));
  });
}

// Zeroes the routed rows of the experts that other ranks hold.
void clear_other_rows(Context& c, const ExpertLinearOp& op, const Tensor& bounds, const Tensor& matrix) {
  if (op.other_experts == 0) return;
  const int64_t begin = index_at(bounds, 0), end = index_at(bounds, op.experts);
  c.for_rows(matrix, [&](int64_t row) {
    if (row < begin || row >= end)
      std::memset(matrix.address(row, 0), 0, matrix.cols * size_of(matrix.dtype));
  });
}

// result[block] += low[its rows] * factor[its columns]
void add_low_rank(Context& c, const Tensor& result, const Block& block, const Tensor& low,
                  const Tensor& factor) {
  matmul_serial(c.simd, result.row_range(block.row, block.rows).col_range(block.col, block.cols),
                {low.row_range(block.row, block.rows)}, factor.col_range(block.col, block.cols), true);
}

class ExpertBackward {
 public:
  // The workspace holds d_low, and then either the routed rows of dx or one expert's rows for d_weight.
  ExpertBackward(const ExpertLinearOp& op, const Args<ExpertLinearBackwardOp>& t, Context& c)
      : op_(op),
        t_(t),
        c_(c),
        x_(routed(t.x, t.routes, !t.gates)),
        dy_(routed(t.dy, t.routes, static_cast<bool>(t.gates))),
        d_low_(padded(c.workspace, t.routes.slots.rows, t.low.cols)),
        spare_(d_low_.row(d_low_.rows)) {}

  // d_low, before the gate, and the gradients of LoRA and of the bias. A task owns one expert's.
  void small_gradients() const {
    const int64_t rank = t_.low.cols, out = t_.dy.cols;
    c_.for_each(op_.experts, [&](int64_t e, int thread) {
      const int64_t dy_floats = padded_floats(kExpertTileRows, std::max(out, t_.x.cols));
      float* buffer = c_.scratch(thread, dy_floats + kExpertTileRows * (rank + 1));
      const int64_t end = index_at(t_.routes.bounds, e + 1);
      for (int64_t first = index_at(t_.routes.bounds, e); first < end; first += kExpertTileRows) {
        const int64_t count = std::min(kExpertTileRows, end - first);
        const Tensor dy = contiguous(dy_, first, count, buffer);  // only one of dy and x is ever copied
        const Tensor gates = Tensor::dense(buffer + dy_floats, 1, count),
                     gated = Tensor::dense(gates.row(0) + kExpertTileRows, count, rank);
        for (int64_t i = 0; i < count; ++i) gates.row(0)[i] = gate_of(first + i);
        const auto add_product = [&](const Tensor& sum, const Tensor& low, const Tensor& wide) {
          for (int64_t i = 0; i < count; ++i)
            c_.simd.scale(low.row(first + i), gate_of(first + i), rank, gated.row(i));
          matmul_serial(c_.simd, sum, {gated, true}, wide, true);
        };
        if (t_.d_bias) matmul_serial(c_.simd, t_.d_bias.col_range(e * out, out), {gates}, dy, true);
        if (!t_.lora_a) continue;
        dot_rows_serial(c_.simd, d_low_.row_range(first, count), dy,
                        interleaved_expert_rows(t_.lora_b, op_.experts, e), op_.lora_scale);
        if (!t_.d_lora_a) continue;
        add_product(interleaved_expert_rows(t_.d_lora_b, op_.experts, e), t_.low, dy);
        add_product(expert_rows(t_.d_lora_a, op_.experts, e), d_low_, contiguous(x_, first, count, buffer));
      }
    });
  }

  void input_gradients() const {
    const Tensor routed_dx = t_.gates ? t_.dx : padded(spare_, d_low_.rows, t_.dx.cols);
    clear_other_rows(c_, op_, t_.routes.bounds, routed_dx);
    if (t_.d_gates && op_.other_experts > 0) std::fill_n(t_.d_gates.row(0), t_.d_gates.size(), 0.0f);
    grouped_matmul(c_, routed_dx, dy_, {t_.weight}, t_.routes.bounds, op_.compute_dtype,
                   [&](int64_t e, const Block& block) {
                     if (t_.lora_a)
                       add_low_rank(c_, routed_dx, block, d_low_, expert_rows(t_.lora_a, op_.experts, e));
                   });
    if (!t_.gates) return sum_by_token(c_, routed_dx, t_.routes, {}, t_.dx);
    const std::vector<ExpertChunk> chunks = expert_chunks(t_.routes.bounds, kExpertTileRows);
    c_.for_ranges(std::ssize(chunks), 1, [&](int64_t index, int64_t, int) {
      const ExpertChunk& chunk = chunks[index];
      const int64_t in = t_.dx.cols, out = t_.dy.cols;
      for (int64_t row = chunk.row; row < chunk.row + chunk.rows; ++row) {
        if (t_.d_gates) {
          t_.d_gates.row(0)[index_at(t_.routes.slots, row)] =
              c_.simd.dot(t_.dx.row(row), t_.x.row(row), in) +
              (t_.bias ? c_.simd.dot(dy_.row(row), t_.bias.row(0) + chunk.expert * out, out) : 0);
        }
        c_.simd.scale(t_.dx.row(row), gate_of(row), in, t_.dx.row(row));
      }
    });
  }

  // An expert's gradient is a large matrix however few rows it has, so all threads share each.
  void weight_gradients() const {
    const RoutedRows& by_token = t_.gates ? dy_ : x_;
    for (const ExpertChunk& chunk : expert_chunks(t_.routes.bounds, INT32_MAX)) {
      const Tensor copy = padded(spare_, chunk.rows, by_token.matrix.cols);
      c_.for_rows(copy, [&](int64_t i) {
        c_.simd.scale(by_token.row(chunk.row + i), gate_of(chunk.row + i), copy.cols, copy.row(i));
      });
      matmul(c_, expert_rows(t_.d_weight, op_.experts, chunk.expert),
             {t_.gates ? copy : t_.dy.row_range(chunk.row, chunk.rows), true},
             {t_.gates ? t_.x.row_range(chunk.row, chunk.rows) : copy}, {op_.compute_dtype, true});
    }
  }

 private:
  float gate_of(int64_t row) const { return t_.gates ? t_.gates.row(0)[index_at(t_.routes.slots, row)] : 1; }

  const ExpertLinearOp& op_;
  const Args<ExpertLinearBackwardOp>& t_;
  Context& c_;
  RoutedRows x_, dy_;
  Tensor d_low_;
  float* spare_;
};

}  // namespace

int64_t workspace(const ExpertLinearOp&, const Args<ExpertLinearOp>& t, const VectorKernels&) {
  return t.gates ? 4 * padded_floats(t.x.rows, t.y.cols) : 0;
}

void run(const ExpertLinearOp& op, const Args<ExpertLinearOp>& operands, Context& c) {
  const auto t = with_own_bounds(op, operands);
  const RoutedRows x = routed(t.x, t.routes, !t.gates);
  if (t.low) {
    clear_other_rows(c, op, t.routes.bounds, t.low);
    const std::vector<ExpertChunk> tiles = expert_chunks(t.routes.bounds, kExpertTileRows);
    c.for_ranges(std::ssize(tiles), 1, [&](int64_t index, int64_t, int thread) {
      const ExpertChunk& tile = tiles[index];
      float* buffer = c.scratch(thread, padded_floats(tile.rows, t.x.cols));
      dot_rows_serial(c.simd, t.low.row_range(tile.row, tile.rows),
                      contiguous(x, tile.row, tile.rows, buffer),
                      expert_rows(t.lora_a, op.experts, tile.expert), op.lora_scale);
    });
  }
  const Tensor outputs = t.gates ? padded(c.workspace, t.x.rows, t.y.cols) : t.y;
  const auto epilogue = [&](int64_t e, const Block& block) {
    for (int64_t row = block.row; t.bias && row < block.row + block.rows; ++row) {
      float* y = outputs.row(row) + block.col;
      c.simd.add(y, t.bias.row(0) + e * t.y.cols + block.col, block.cols, y);
    }
    if (t.low) add_low_rank(c, outputs, block, t.low, interleaved_expert_rows(t.lora_b, op.experts, e));
  };
  clear_other_rows(c, op, t.routes.bounds, outputs);
  grouped_matmul(c, outputs, x, {t.weight, true}, t.routes.bounds, op.compute_dtype, std::cref(epilogue));
  if (t.gates) sum_by_token(c, outputs, t.routes, t.gates, t.y);
}

int64_t workspace(const ExpertLinearBackwardOp&, const Args<ExpertLinearBackwardOp>& t,
                  const VectorKernels&) {
  const int64_t rows = t.routes.slots.rows, tokens = t.routes.rows.rows;
  const int64_t for_dx = t.dx && !t.gates ? padded_floats(rows, t.dx.cols) : 0,
                for_weight = t.d_weight ? padded_floats(tokens, (t.gates ? t.dy : t.x).cols) : 0;
  return 4 * (padded_floats(rows, t.low.cols) + std::max(for_dx, for_weight));
}

void run(const ExpertLinearBackwardOp& op, const Args<ExpertLinearBackwardOp>& operands, Context& c) {
  const auto t = with_own_bounds(op.forward, operands);
  const ExpertBackward backward(op.forward, t, c);
  if (t.lora_a || t.d_bias) backward.small_gradients();
  if (t.dx) backward.input_gradients();
  if (t.d_weight) backward.weight_gradients();
}

}  // namespace lathe::cpu
