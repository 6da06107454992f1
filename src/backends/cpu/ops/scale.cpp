#include <algorithm>
#include <cmath>

#include "backends/cpu/ops/kernels.h"

namespace lathe::cpu {

void run(const ScaleOp& op, const Args<ScaleOp>& t, Context& c) {
  c.for_rows(t.y, [&](int64_t row) {
    const float scalar = t.scalar ? *t.scalar.row(t.scalar.rows > 1 ? row : 0) : 1;
    c.simd.scale(t.x.row(row), op.factor * scalar, t.y.cols, t.y.row(row));
  });
}

void run(const QueryScaleOp& op, const Args<QueryScaleOp>& t, Context& c) {
  c.for_rows(t.y, [&](int64_t row) {
    const int64_t periods = index_at(t.positions, row) / op.period;
    c.simd.scale(t.qkv.row(row), 1 + op.beta * std::log1p(static_cast<float>(periods)), op.columns,
                 t.y.row(row));
    if (t.y.data != t.qkv.data)
      std::copy(t.qkv.row(row) + op.columns, t.qkv.row(row) + t.y.cols, t.y.row(row) + op.columns);
  });
}

// Decoding has few rows, and each is as wide as the vocabulary.
void run(const SoftCapOp& op, const Args<SoftCapOp>& t, Context& c) {
  constexpr int64_t kChunk = 4096;
  const int64_t per_row = ceil_div(t.y.cols, kChunk);
  c.for_ranges(t.y.rows * per_row, 1, [&](int64_t chunk, int64_t, int) {
    const int64_t row = chunk / per_row, first = chunk % per_row * kChunk;
    c.simd.soft_cap(t.x.row(row) + first, op.cap, std::min(kChunk, t.y.cols - first), t.y.row(row) + first);
  });
}

void run(const SigmoidGateOp&, const Args<SigmoidGateOp>& t, Context& c) {
  const int64_t span = t.x.cols / t.gate.cols;
  c.for_rows(t.y, [&](int64_t row) {
    const float *x = t.x.row(row), *gate = t.gate.row(row);
    if (span == 1) return c.simd.sigmoid_gate(x, gate, t.y.cols, t.y.row(row));
    for (int64_t j = 0; j < t.gate.cols; ++j)
      c.simd.scale(x + j * span, 1 / (1 + std::exp(-gate[j])), span, t.y.row(row) + j * span);
  });
}

void run(const SigmoidGateBackwardOp&, const Args<SigmoidGateBackwardOp>& t, Context& c) {
  const int64_t span = t.x.cols / t.gate.cols;
  c.for_rows(t.x, [&](int64_t row) {
    const float *x = t.x.row(row), *gate = t.gate.row(row), *dy = t.dy.row(row);
    if (span == 1)
      return c.simd.sigmoid_gate_backward(x, gate, dy, t.x.cols, t.dx.row(row), t.d_gate.row(row));
    for (int64_t j = 0; j < t.gate.cols; ++j) {
      const float sigmoid = 1 / (1 + std::exp(-gate[j]));
      t.d_gate.row(row)[j] = c.simd.dot(x + j * span, dy + j * span, span) * sigmoid * (1 - sigmoid);
      c.simd.scale(dy + j * span, sigmoid, span, t.dx.row(row) + j * span);
    }
  });
}

}  // namespace lathe::cpu
