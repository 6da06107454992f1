#include "backends/cpu/ops/kernels.h"
#include "backends/cpu/ops/lstm/recurrence.h"

namespace lathe::cpu {
namespace {

// Small weights' gradients have too few blocks to share among threads, so the tokens are shared instead, in
// parts that do not depend on the number of threads.
constexpr int64_t kMostParts = 16, kLeastPartRows = 512;
// The gates' gradients of so many tokens come from memory once, and stay in L2 for all of their products.
constexpr int64_t kPartDepth = 256;

bool multiplies_in_parts(DType compute_dtype, const Args<LstmBackwardOp>& t) {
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
                  Buffers& buffers) {
    const int64_t sequences = t.offsets.rows - 1, tokens = t.y.rows, hidden = t.cells.cols, width = t.y.cols;
    order = buffers.take(1, sequences);
    order.dtype = DType::i32;
    weight_hh = buffers.take_packed(t.weight_hh, Layout::packed_transposed, simd);
    weight_hr = buffers.take_packed(t.weight_hr, Layout::packed_transposed, simd);
    dh = buffers.take(sequences, width);
    dc = buffers.take(sequences, hidden);
    d_output = t.weight_hr ? buffers.take(sequences, hidden) : dh;
    dz = buffers.take(sequences, 4 * hidden);
    d_bias = buffers.take(sequences, 4 * hidden);
    d_gates = buffers.take(tokens, 4 * hidden);
    earlier_h = buffers.take(tokens, width);
    if (t.weight_hr) {
      outputs = buffers.take(tokens, hidden);
      d_projected = buffers.take(tokens, width);
    }
    gradients = {{{t.d_weight_ih, d_gates, t.x},
                  {t.d_weight_hh, d_gates, earlier_h},
                  {t.d_weight_hr, d_projected, outputs}}};
    if (!multiplies_in_parts(compute_dtype, t)) return;
    weight_ih = buffers.take_packed(t.weight_ih, Layout::packed_transposed, simd);
    for (WeightGradient& gradient : gradients)
      gradient.parts = buffers.take(kMostParts, gradient.d_weight.size());
  }

  Tensor order, weight_ih, weight_hh, weight_hr;
  std::array<WeightGradient, 3> gradients;
  Tensor dh, dc, d_output, dz, d_bias;              // by rank
  Tensor d_gates, earlier_h, outputs, d_projected;  // by token
};

// Fills the buffers that have a row for each token, and gives the gradients of the initial states.
void run_steps(Cohort& cohort, const Ranking& ranking, const Args<LstmBackwardOp>& t,
               const BackwardBuffers& b, const VectorKernels& simd) {
  const CellKernels& cell = cell_kernels(simd);
  const int64_t hidden = b.dc.cols, width = b.dh.cols;
  cohort.each([&](int64_t rank) {
    copy_row(row_or_null(t.d_hn, ranking.sequence(rank)), width, b.dh.row(rank));
    copy_row(row_or_null(t.d_cn, ranking.sequence(rank)), hidden, b.dc.row(rank));
    copy_row(nullptr, 4 * hidden, b.d_bias.row(rank));
  });
  for (int64_t step = cohort.steps(); step-- > 0;) {
    cohort.go_to(step);
    const auto add_dy = [&](int64_t rank) {
      const int64_t row = ranking.row(rank, step);
      simd.add(b.dh.row(rank), t.dy.row(row), width, b.dh.row(rank));
      if (t.weight_hr) copy_row(b.dh.row(rank), width, b.d_projected.row(row));
    };
    if (t.weight_hr) {
      cohort.each(add_dy);
      cohort.multiply(b.d_output, b.dh, b.weight_hr);
    }
    cohort.each([&](int64_t rank) {
      cohort.fetch_ahead(rank, step, step - 1, {&t.gates, &t.dy, &b.d_gates, &b.earlier_h});
      cohort.fetch_ahead(rank, step - 1, step - 2, {&t.cells, &t.y});
      if (!t.weight_hr) add_dy(rank);
      const int64_t row = ranking.row(rank, step),
                    before = step > 0 ? ranking.row(rank, step - 1) : ranking.sequence(rank);
      cell.backward({hidden,
                     t.gates.row(row),
                     t.cells.row(row),
                     b.d_output.row(rank),
                     row_or_null(step > 0 ? t.cells : t.c0, before),
                     b.dc.row(rank),
                     {b.dz.row(rank), b.d_gates.row(row)},
                     b.d_bias.row(rank),
                     row_or_null(b.outputs, row)});
      copy_row(row_or_null(step > 0 ? t.y : t.h0, before), width, b.earlier_h.row(row));
    });
    cohort.multiply(b.dh, b.dz, b.weight_hh);
  }
  cohort.each([&](int64_t rank) {
    if (t.d_h0) copy_row(b.dh.row(rank), width, t.d_h0.row(ranking.sequence(rank)));
    if (t.d_c0) copy_row(b.dc.row(rank), hidden, t.d_c0.row(ranking.sequence(rank)));
  });
}

// dx and the weights' gradients.
void multiply_in_parts(const Args<LstmBackwardOp>& t, const BackwardBuffers& b, Context& c) {
  const int64_t tokens = t.y.rows, part_rows = std::max(kLeastPartRows, ceil_div(tokens, kMostParts));
  pack(c, t.weight_ih, b.weight_ih);
  c.for_ranges(tokens, part_rows, [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; row += kPartDepth) {
      const int64_t rows = std::min(kPartDepth, end - row);
      if (t.dx)
        multiply_by_panels(c.simd, t.dx.row_range(row, rows), b.d_gates.row_range(row, rows), b.weight_ih,
                           false);
      for (const WeightGradient& g : b.gradients) {
        if (!g.d_weight) continue;
        multiply_here(c.simd, g.part(begin / part_rows), {g.dy.row_range(row, rows), true},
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
  Buffers buffers(nullptr);
  const BackwardBuffers sized(op.forward.compute_dtype, t, simd, buffers);
  return buffers.bytes();
}

void run(const LstmBackwardOp& op, const Args<LstmBackwardOp>& t, Context& c) {
  if (t.y.rows == 0) return;
  const DType compute_dtype = op.forward.compute_dtype;
  Buffers buffers(c.workspace);
  const BackwardBuffers b(compute_dtype, t, c.simd, buffers);
  const Ranking ranking(op.forward, t.offsets, t.rows, b.order);
  pack(c, t.weight_hh, b.weight_hh);
  pack(c, t.weight_hr, b.weight_hr);
  const auto run_cohort = [&](Cohort& cohort) { run_steps(cohort, ranking, t, b, c.simd); };
  Cohort::split(c, ranking, t.weight_hh, std::cref(run_cohort));

  if (multiplies_in_parts(compute_dtype, t)) {
    multiply_in_parts(t, b, c);
  } else {
    if (t.dx) multiply(c, t.dx, {b.d_gates}, {t.weight_ih}, {compute_dtype});
    for (const WeightGradient& g : b.gradients) {
      if (g.d_weight) multiply(c, g.d_weight, {g.dy, true}, {g.x}, {compute_dtype, true});
    }
  }
  for (const Tensor& d_bias : {t.d_bias_ih, t.d_bias_hh}) {
    for (int64_t rank = 0; d_bias && rank < ranking.size(); ++rank)
      c.simd.add(d_bias.row(0), b.d_bias.row(rank), d_bias.cols, d_bias.row(0));
  }
}

}  // namespace lathe::cpu
