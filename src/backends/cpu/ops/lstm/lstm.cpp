#include "backends/cpu/ops/kernels.h"
#include "backends/cpu/ops/lstm/recurrence.h"

namespace lathe::cpu {
namespace {

bool has_f32_inputs(const LstmOp& op, const Args<LstmOp>& t) {
  return op.compute_dtype == DType::f32 && t.weight_ih.dtype == DType::f32;
}

bool has_small_weights(const Args<LstmOp>& t) { return fits_cache(t.weight_ih.size() + t.weight_hh.size()); }

// The parts of the workspace. Those of a step have a row for each slot.
struct ForwardBuffers {
  ForwardBuffers(const LstmOp& op, const Args<LstmOp>& t, const VectorKernels& simd,
                 WorkspaceAllocator& allocator) {
    const int64_t sequences = t.offsets.rows - 1, hidden = t.weight_hh.rows / 4;
    order = allocator.take(1, sequences);
    order.dtype = DType::i32;
    bias = allocator.take(1, 4 * hidden);
    x_and_h = allocator.take(sequences, t.x.cols + t.y.cols);
    x = x_and_h.col_range(0, t.x.cols);
    h = x_and_h.col_range(t.x.cols, t.y.cols);
    c = allocator.take(sequences, hidden);
    preactivations = allocator.take(sequences, 4 * hidden);
    output = t.weight_hr ? allocator.take(sequences, hidden) : h;
    if (has_f32_inputs(op, t) && has_small_weights(t)) {
      joined_weights = allocator.take_packed(Tensor::dense(t.weight_ih.data, 4 * hidden, x_and_h.cols),
                                             Layout::packed, simd);
    } else if (has_f32_inputs(op, t)) {
      weight_ih = allocator.take_packed(t.weight_ih, Layout::packed, simd);
    }
    weight_hh = allocator.take_packed(t.weight_hh, Layout::packed, simd);
    weight_hr = allocator.take_packed(t.weight_hr, Layout::packed, simd);
    inputs = t.gates ? t.gates : allocator.take(t.x.rows, 4 * hidden);
  }

  Tensor order, bias, x_and_h, x, h, c, preactivations, output, inputs;
  Tensor weight_ih, weight_hh, weight_hr, joined_weights;
};

// Packs [weight_ih | weight_hh]. A small layer's sums are so short that starting and storing them takes a
// tenth of the time, and one matmul with [x | h] halves that.
void pack_joined(Context& c, const Args<LstmOp>& t, const Tensor& joined) {
  const int64_t width = c.simd.panel_width;
  c.for_ranges(joined.rows, kBlockCols, [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; row += width) {
      float* to = joined.row(row);
      for (const Tensor& weight : {t.weight_ih, t.weight_hh}) {
        weight.layout == Layout::plain
            ? c.simd.pack({weight.row(row), DType::f32, 1, weight.stride, weight.cols,
                           std::min(width, end - row), to, 0, PanelFormat::f32})
            : copy_row(weight.row(0) + row * weight.cols, width * weight.cols, to);
        to += width * weight.cols;
      }
    }
  });
}

// The input projection is one large matmul, unless a single step has enough rows to keep the vector units
// busy. Then each step does its own, and the result never travels to memory and back.
bool multiplies_inputs_by_step(const LstmOp& op, const Args<LstmOp>& t, const SortedSequences& sorted) {
  const int64_t enough = has_small_weights(t) ? 8 : 48;
  return has_f32_inputs(op, t) && t.x.rows >= enough * sorted.length(0);
}

// [h | c] of a position.
float* cached_state(const Args<LstmOp>& t, int64_t sequence, int64_t position) {
  const int64_t page = index_at(t.pages, index_at(t.page_offsets, sequence) + position / kPageTokens);
  return t.cache.row(page) + position % kPageTokens * (t.cache.cols / kPageTokens);
}

}  // namespace

int64_t workspace(const LstmOp& op, const Args<LstmOp>& t, const VectorKernels& simd) {
  WorkspaceAllocator allocator(nullptr);
  const ForwardBuffers sized(op, t, simd, allocator);
  return allocator.bytes();
}

void run(const LstmOp& op, const Args<LstmOp>& t, Context& c) {
  if (t.x.rows == 0) return;
  WorkspaceAllocator allocator(c.workspace);
  const ForwardBuffers b(op, t, c.simd, allocator);
  const SortedSequences sorted(op, t.offsets, t.rows, b.order);
  const CellKernels& cell = cell_kernels(c.simd);
  const int64_t hidden = b.c.cols, width = b.h.cols;

  copy_row(row_or_null(t.bias_ih, 0), 4 * hidden, b.bias.row(0));
  if (t.bias_hh) c.simd.add(b.bias.row(0), t.bias_hh.row(0), 4 * hidden, b.bias.row(0));
  const bool by_step = multiplies_inputs_by_step(op, t, sorted), joined = by_step && b.joined_weights;
  joined ? pack_joined(c, t, b.joined_weights) : pack(c, t.weight_hh, b.weight_hh);
  pack(c, t.weight_hr, b.weight_hr);
  if (by_step && !joined) pack(c, t.weight_ih, b.weight_ih);
  if (!by_step) matmul(c, b.inputs, {t.x}, {t.weight_ih, true}, {op.compute_dtype});

  const auto start = [&](int64_t slot) {
    const int64_t s = sorted.sequence(slot), row = sorted.row(slot, 0);
    const int64_t position = t.cache ? index_at(t.positions, row) : 0;
    const float* state = position > 0 ? cached_state(t, s, position - 1) : nullptr;
    copy_row(state ? state : row_or_null(t.h0, s), width, b.h.row(slot));
    copy_row(state ? state + width : row_or_null(t.c0, s), hidden, b.c.row(slot));
    if (by_step) copy_row(t.x.row(row), t.x.cols, b.x.row(slot));
  };
  const auto finish_step = [&](int64_t slot, int64_t step) {
    const int64_t s = sorted.sequence(slot), row = sorted.row(slot, step);
    const auto keep = [&](float* to_h, float* to_c) {
      if (to_h) copy_row(b.h.row(slot), width, to_h);
      if (to_c) copy_row(b.c.row(slot), hidden, to_c);
    };
    keep(t.y.row(row), row_or_null(t.cells, row));
    if (t.cache) {
      float* state = cached_state(t, s, index_at(t.positions, row));
      keep(state, state + width);
    }
    if (step + 1 == sorted.length(slot)) return keep(row_or_null(t.hn, s), row_or_null(t.cn, s));
    if (by_step) copy_row(t.x.row(sorted.row(slot, step + 1)), t.x.cols, b.x.row(slot));
  };
  const auto run_group = [&](SequenceGroup& group) {
    group.go_to(0);
    group.each(start);
    for (int64_t step = 0; step < group.steps(); group.go_to(++step)) {
      if (joined) {
        group.matmul(b.preactivations, b.x_and_h, b.joined_weights);
      } else {
        if (by_step) group.matmul(b.preactivations, b.x, b.weight_ih);
        group.matmul(b.preactivations, b.h, b.weight_hh, by_step);
      }
      group.each([&](int64_t slot) {
        const int64_t row = sorted.row(slot, step);
        group.prefetch_ahead(slot, step, step + 1, {&t.y, &t.cells, by_step ? &t.gates : &b.inputs});
        if (by_step) group.prefetch_ahead(slot, step + 1, step + 2, {&t.x});
        cell.forward({hidden, b.preactivations.row(slot), b.bias.row(0),
                      by_step ? nullptr : b.inputs.row(row), row_or_null(t.gates, row), b.c.row(slot),
                      b.output.row(slot)});
        if (!t.weight_hr) finish_step(slot, step);
      });
      if (!t.weight_hr) continue;
      group.matmul(b.h, b.output, b.weight_hr);
      group.each([&](int64_t slot) { finish_step(slot, step); });
    }
  };
  SequenceGroup::split(c, sorted, t.weight_hh, std::cref(run_group));
}

}  // namespace lathe::cpu
