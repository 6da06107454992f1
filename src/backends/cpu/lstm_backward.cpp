#include "backends/cpu/kernels.h"
#include "backends/cpu/recurrence.h"

namespace lathe::cpu {
namespace {

// A small weight's gradient has too few blocks to share among threads, so its tokens are shared instead, in
// parts that do not depend on their number.
constexpr int64_t kMostParts = 16, kLeastPartRows = 256;
// So many rows of the input stay in L1 while every row of the gradient passes over them.
constexpr int64_t kPartDepth = 64;

bool sums_in_parts(const Tensor& d_weight, DType arithmetic) {
  return arithmetic == DType::f32 && fits_cache(d_weight.size());
}

int64_t gradient_workspace(const Tensor& d_weight, DType arithmetic) {
  return sums_in_parts(d_weight, arithmetic) ? kMostParts * d_weight.size() * 4 : 0;
}

// d_weight += dy^T * x
void add_gradient(Context& c, const Tensor& d_weight, const Tensor& dy, const Tensor& x, DType arithmetic,
                  float* workspace) {
  if (!d_weight) return;
  if (!sums_in_parts(d_weight, arithmetic)) return multiply(c, d_weight, {dy, true}, {x}, {arithmetic, true});
  const int64_t part_rows = std::max(kLeastPartRows, ceil_div(x.rows, kMostParts));
  const auto sum_of_part = [&](int64_t first_row) {
    return Tensor::dense(workspace + first_row / part_rows * d_weight.size(), d_weight.rows, d_weight.cols);
  };
  c.for_ranges(x.rows, part_rows, [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; row += kPartDepth) {
      const int64_t rows = std::min(kPartDepth, end - row);
      multiply_here(c.simd, sum_of_part(begin), {dy.row_range(row, rows), true}, x.row_range(row, rows),
                    row > begin);
    }
  });
  c.for_ranges(d_weight.rows, 32, [&](int64_t begin, int64_t end, int) {
    for (int64_t first_row = 0; first_row < x.rows; first_row += part_rows) {
      const Tensor sum = sum_of_part(first_row);
      for (int64_t i = begin; i < end; ++i)
        c.simd.add(d_weight.row(i), sum.row(i), sum.cols, d_weight.row(i));
    }
  });
}

// The parts of the workspace.
struct BackwardBuffers {
  BackwardBuffers(DType arithmetic, const Args<LstmBackwardOp>& t, const VectorKernels& simd,
                  Buffers& buffers) {
    const int64_t sequences = t.offsets.rows - 1, tokens = t.y.rows, hidden = t.cells.cols, width = t.y.cols;
    order = buffers.take(1, sequences);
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
    int64_t bytes = 0;
    for (const Tensor& d_weight : {t.d_weight_ih, t.d_weight_hh, t.d_weight_hr})
      bytes = std::max(bytes, gradient_workspace(d_weight, arithmetic));
    for_products = buffers.take(1, bytes / 4);
  }

  Tensor order, weight_hh, weight_hr, for_products;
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
      if (!t.weight_hr) add_dy(rank);
      const int64_t row = ranking.row(rank, step),
                    before = step > 0 ? ranking.row(rank, step - 1) : ranking.sequence(rank);
      cell.backward({hidden, t.gates.row(row), t.cells.row(row), b.d_output.row(rank),
                     row_or_null(step > 0 ? t.cells : t.c0, before), b.dc.row(rank), b.dz.row(rank),
                     row_or_null(b.outputs, row)});
      simd.add(b.d_bias.row(rank), b.dz.row(rank), 4 * hidden, b.d_bias.row(rank));
      copy_row(b.dz.row(rank), 4 * hidden, b.d_gates.row(row));
      copy_row(row_or_null(step > 0 ? t.y : t.h0, before), width, b.earlier_h.row(row));
    });
    cohort.multiply(b.dh, b.dz, b.weight_hh);
  }
  cohort.each([&](int64_t rank) {
    if (t.d_h0) copy_row(b.dh.row(rank), width, t.d_h0.row(ranking.sequence(rank)));
    if (t.d_c0) copy_row(b.dc.row(rank), hidden, t.d_c0.row(ranking.sequence(rank)));
  });
}

}  // namespace

int64_t workspace(const LstmBackwardOp& op, const Args<LstmBackwardOp>& t, const VectorKernels& simd) {
  Buffers buffers(nullptr);
  const BackwardBuffers sized(op.forward.arithmetic, t, simd, buffers);
  return buffers.bytes();
}

void run(const LstmBackwardOp& op, const Args<LstmBackwardOp>& t, Context& c) {
  if (t.y.rows == 0) return;
  const DType arithmetic = op.forward.arithmetic;
  Buffers buffers(c.workspace);
  const BackwardBuffers b(arithmetic, t, c.simd, buffers);
  const Ranking ranking(op.forward, t.offsets, t.rows, b.order);
  pack(c, t.weight_hh, b.weight_hh);
  pack(c, t.weight_hr, b.weight_hr);
  const auto run_cohort = [&](Cohort& cohort) { run_steps(cohort, ranking, t, b, c.simd); };
  Cohort::split(c, ranking, t.weight_hh, std::cref(run_cohort));

  float* workspace = b.for_products.row(0);
  if (t.dx) multiply(c, t.dx, {b.d_gates}, {t.weight_ih}, {arithmetic});
  add_gradient(c, t.d_weight_ih, b.d_gates, t.x, arithmetic, workspace);
  add_gradient(c, t.d_weight_hh, b.d_gates, b.earlier_h, arithmetic, workspace);
  add_gradient(c, t.d_weight_hr, b.d_projected, b.outputs, arithmetic, workspace);
  for (const Tensor& d_bias : {t.d_bias_ih, t.d_bias_hh}) {
    for (int64_t rank = 0; d_bias && rank < ranking.size(); ++rank)
      c.simd.add(d_bias.row(0), b.d_bias.row(rank), d_bias.cols, d_bias.row(0));
  }
}

}  // namespace lathe::cpu
