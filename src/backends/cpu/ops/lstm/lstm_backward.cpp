#include "backends/cpu/ops/kernels.h"
#include "backends/cpu/ops/lstm/recurrence.h"

namespace lathe::cpu {
namespace {

// Split-K: the gradient of a small weight has too few blocks to divide among threads, so the tokens are
// divided instead. The parts do not depend on the number of threads.
constexpr int64_t kMaxParts = 16, kMinPartRows = 512;
// The gates' gradients of so many tokens come from memory once, and stay in L2 for all of their matmuls.
constexpr int64_t kPartDepth = 256;

bool uses_split_k(DType compute_dtype, const Args<LstmBackwardOp>& t) {
  return compute_dtype == DType::f32 && t.weight_ih.dtype == DType::f32 && fits_cache(t.weight_hh.size()) &&
         fits_cache(std::max(t.weight_ih.size(), t.d_weight_ih.size()));
}

// d_weight += dy^T * x
struct WeightGradient {
  Tensor d_weight, dy, x;
  Tensor parts;  // a row for each

  Tensor part(int64_t index) const { return Tensor::dense(parts.row(index), d_weight.rows, d_weight.cols); }
};

// The parts of the workspace.
struct BackwardBuffers {
  BackwardBuffers(DType compute_dtype, const Args<LstmBackwardOp>& t, const VectorKernels& simd,
                  WorkspaceAllocator& allocator) {
    const int64_t sequences = t.offsets.rows - 1, tokens = t.y.rows, hidden = t.cells.cols, width = t.y.cols;
    order = allocator.take(1, sequences);
    order.dtype = DType::i32;
    weight_hh = allocator.take_packed(t.weight_hh, Layout::packed_transposed, simd);
    weight_hr = allocator.take_packed(t.weight_hr, Layout::packed_transposed, simd);
    dh = allocator.take(sequences, width);
    dc = allocator.take(sequences, hidden);
    d_output = t.weight_hr ? allocator.take(sequences, hidden) : dh;
    dz = allocator.take(sequences, 4 * hidden);
    d_bias = allocator.take(sequences, 4 * hidden);
    d_gates = allocator.take(tokens, 4 * hidden);
    previous_h = allocator.take(tokens, width);
    if (t.weight_hr) {
      outputs = allocator.take(tokens, hidden);
      d_projected = allocator.take(tokens, width);
    }
    gradients = {{{t.d_weight_ih, d_gates, t.x},
                  {t.d_weight_hh, d_gates, previous_h},
                  {t.d_weight_hr, d_projected, outputs}}};
    if (!uses_split_k(compute_dtype, t)) return;
    weight_ih = allocator.take_packed(t.weight_ih, Layout::packed_transposed, simd);
    for (WeightGradient& gradient : gradients)
      gradient.parts = allocator.take(kMaxParts, gradient.d_weight.size());
  }

  Tensor order, weight_ih, weight_hh, weight_hr;
  std::array<WeightGradient, 3> gradients;
  Tensor dh, dc, d_output, dz, d_bias;               // by slot
  Tensor d_gates, previous_h, outputs, d_projected;  // by token
};

// Fills the buffers that have a row for each token, and gives the gradients of the initial states.
void run_steps(SequenceGroup& group, const SortedSequences& sorted, const Args<LstmBackwardOp>& t,
               const BackwardBuffers& b, const VectorKernels& simd) {
  const CellKernels& cell = cell_kernels(simd);
  const int64_t hidden = b.dc.cols, width = b.dh.cols;
  group.each([&](int64_t slot) {
    copy_row(row_or_null(t.d_hn, sorted.sequence(slot)), width, b.dh.row(slot));
    copy_row(row_or_null(t.d_cn, sorted.sequence(slot)), hidden, b.dc.row(slot));
    copy_row(nullptr, 4 * hidden, b.d_bias.row(slot));
  });
  for (int64_t step = group.steps(); step-- > 0;) {
    group.go_to(step);
    const auto add_dy = [&](int64_t slot) {
      const int64_t row = sorted.row(slot, step);
      simd.add(b.dh.row(slot), t.dy.row(row), width, b.dh.row(slot));
      if (t.weight_hr) copy_row(b.dh.row(slot), width, b.d_projected.row(row));
    };
    if (t.weight_hr) {
      group.each(add_dy);
      group.matmul(b.d_output, b.dh, b.weight_hr);
    }
    group.each([&](int64_t slot) {
      group.prefetch_ahead(slot, step, step - 1, {&t.gates, &t.dy, &b.d_gates, &b.previous_h});
      group.prefetch_ahead(slot, step - 1, step - 2, {&t.cells, &t.y});
      if (!t.weight_hr) add_dy(slot);
      const int64_t row = sorted.row(slot, step),
                    before = step > 0 ? sorted.row(slot, step - 1) : sorted.sequence(slot);
      cell.backward({hidden,
                     t.gates.row(row),
                     t.cells.row(row),
                     b.d_output.row(slot),
                     row_or_null(step > 0 ? t.cells : t.c0, before),
                     b.dc.row(slot),
                     {b.dz.row(slot), b.d_gates.row(row)},
                     b.d_bias.row(slot),
                     row_or_null(b.outputs, row)});
      copy_row(row_or_null(step > 0 ? t.y : t.h0, before), width, b.previous_h.row(row));
    });
    group.matmul(b.dh, b.dz, b.weight_hh);
  }
  group.each([&](int64_t slot) {
    if (t.d_h0) copy_row(b.dh.row(slot), width, t.d_h0.row(sorted.sequence(slot)));
    if (t.d_c0) copy_row(b.dc.row(slot), hidden, t.d_c0.row(sorted.sequence(slot)));
  });
}

// dx and the weights' gradients.
void matmul_split_k(const Args<LstmBackwardOp>& t, const BackwardBuffers& b, Context& c) {
  const int64_t tokens = t.y.rows, part_rows = std::max(kMinPartRows, ceil_div(tokens, kMaxParts));
  pack(c, t.weight_ih, b.weight_ih);
  c.for_ranges(tokens, part_rows, [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; row += kPartDepth) {
      const int64_t rows = std::min(kPartDepth, end - row);
      if (t.dx)
        matmul_packed(c.simd, t.dx.row_range(row, rows), b.d_gates.row_range(row, rows), b.weight_ih, false);
      for (const WeightGradient& g : b.gradients) {
        if (!g.d_weight) continue;
        matmul_serial(c.simd, g.part(begin / part_rows), {g.dy.row_range(row, rows), true},
                      g.x.row_range(row, rows), row > begin);
      }
    }
  });
  for (const WeightGradient& g : b.gradients) {
    c.for_ranges(g.d_weight.rows, 32, [&](int64_t begin, int64_t end, int) {
      for (int64_t part = 0; part * part_rows < tokens; ++part) {
        for (int64_t i = begin; i < end; ++i)
          c.simd.add(g.d_weight.row(i), g.part(part).row(i), g.d_weight.cols, g.d_weight.row(i));
      }
    });
  }
}

}  // namespace

int64_t workspace(const LstmBackwardOp& op, const Args<LstmBackwardOp>& t, const VectorKernels& simd) {
  WorkspaceAllocator allocator(nullptr);
  const BackwardBuffers sized(op.forward.compute_dtype, t, simd, allocator);
  return allocator.bytes();
}

void run(const LstmBackwardOp& op, const Args<LstmBackwardOp>& t, Context& c) {
  if (t.y.rows == 0) return;
  const DType compute_dtype = op.forward.compute_dtype;
  WorkspaceAllocator allocator(c.workspace);
  const BackwardBuffers b(compute_dtype, t, c.simd, allocator);
  const SortedSequences sorted(op.forward, t.offsets, t.rows, b.order);
  pack(c, t.weight_hh, b.weight_hh);
  pack(c, t.weight_hr, b.weight_hr);
  const auto run_group = [&](SequenceGroup& group) { run_steps(group, sorted, t, b, c.simd); };
  SequenceGroup::split(c, sorted, t.weight_hh, std::cref(run_group));

  if (uses_split_k(compute_dtype, t)) {
    matmul_split_k(t, b, c);
  } else {
    if (t.dx) matmul(c, t.dx, {b.d_gates}, {t.weight_ih}, {compute_dtype});
    for (const WeightGradient& g : b.gradients) {
      if (g.d_weight) matmul(c, g.d_weight, {g.dy, true}, {g.x}, {compute_dtype, true});
    }
  }
  for (const Tensor& d_bias : {t.d_bias_ih, t.d_bias_hh}) {
    for (int64_t slot = 0; d_bias && slot < sorted.size(); ++slot)
      c.simd.add(d_bias.row(0), b.d_bias.row(slot), d_bias.cols, d_bias.row(0));
  }
}

}  // namespace lathe::cpu
