#include "backends/cpu/ops/lora.h"

namespace lathe::cpu {
namespace {

// Rows taken at a time: few enough for the hardware to prefetch them all.
constexpr int64_t kLoraTileRows = 24;
// Rows that are projected down at a time, so that they stay in L1 from one slice to the next.
constexpr int64_t kProjectedRows = 6;

Tensor part(const Tensor& matrix, const Block& block) {
  return matrix.row_range(block.row, block.rows).col_range(block.col, block.cols);
}

Tensor scratch_matrix(Context& c, int thread, const Block& block) {
  return Tensor::dense(c.scratch(thread, block.rows * block.cols), block.rows, block.cols);
}

// `from` and `to` are `block` of a linear op's input, or of its gradient.
void drop(Context& c, const Lora& lora, const Tensor& row_keys, int64_t slice, const Block& block,
          const Tensor& from, const Tensor& to) {
  for (int64_t i = 0; i < block.rows; ++i) {
    c.simd.dropout(from.row(i), mask_of(lora.dropout, row_keys, block.row + i, slice), block.col, block.cols,
                   to.row(i));
  }
}

// A block of x in f32, as a slice sees it.
Tensor slice_input(Context& c, int thread, const Lora& lora, const Tensor& x, const Tensor& row_keys,
                   int64_t slice, const Block& block) {
  Tensor input = part(x, block);
  if (input.dtype == DType::f32 && !lora.dropout) return input;
  const Tensor copy = scratch_matrix(c, thread, block);
  if (input.dtype != DType::f32) {
    for (int64_t i = 0; i < block.rows; ++i)
      c.simd.widen(input.address(i, 0), input.dtype, block.cols, copy.row(i));
    input = copy;
  }
  if (lora.dropout) drop(c, lora, row_keys, slice, block, input, copy);
  return copy;
}

// sum += low^T * rows
void add_outer_products(const Context& c, const Tensor& sum, const Tensor& low, const Tensor& rows) {
  c.simd.add_outer_products({low.row(0), low.stride, rows.data, rows.dtype, rows.stride, sum.row(0),
                             sum.stride, sum.rows, sum.cols, rows.rows});
}

// Calls f(slice index, the slice's part of `block`, the column of lora_b at which that part starts).
template <class Function>
void each_slice_in(const Lora& lora, const Block& block, Function f) {
  for (int64_t s = 0; s < std::ssize(lora.slices); ++s) {
    const LoraSlice& slice = lora.slices[s];
    const int64_t first = std::max(block.col, slice.column),
                  end = std::min(block.col + block.cols, slice.column + slice.width);
    if (first < end)
      f(s, Block{block.row, block.rows, first, end - first}, slice.b_column + first - slice.column);
  }
}

Tensor low_part(const Tensor& low, const Lora& lora, int64_t slice, const Block& block) {
  return part(low, {block.row, block.rows, slice * lora.rank, lora.rank});
}

}  // namespace

void project_down(Context& c, const Lora& lora, const Args<LinearOp>& t) {
  c.for_ranges(t.x.rows, c.grain(t.x.rows, kLoraTileRows, kProjectedRows),
               [&](int64_t begin, int64_t end, int thread) {
                 for (int64_t row = begin; row < end; row += kProjectedRows) {
                   const Block tile{row, std::min(kProjectedRows, end - row), 0, t.x.cols};
                   Tensor x;
                   for (int64_t s = 0; s < std::ssize(lora.slices); ++s) {
                     if (s == 0 || lora.dropout) x = slice_input(c, thread, lora, t.x, t.row_keys, s, tile);
                     dot_rows_serial(c.simd, low_part(t.low, lora, s, tile), x,
                                     t.lora_a.row_range(s * lora.rank, lora.rank), lora.slices[s].scale);
                   }
                 }
               });
}

void add_lora_output(Context& c, const Lora& lora, const Args<LinearOp>& t, const Block& block) {
  each_slice_in(lora, block, [&](int64_t s, const Block& own, int64_t b_column) {
    matmul_serial(c.simd, part(t.y, own), {low_part(t.low, lora, s, own)},
                  t.lora_b.col_range(b_column, own.cols), true);
  });
}

void project_gradient_down(Context& c, const Lora& lora, const Args<LinearBackwardOp>& t,
                           const Tensor& d_low) {
  c.for_ranges(
      t.dy.rows, c.grain(t.dy.rows, kLoraTileRows, kProjectedRows), [&](int64_t begin, int64_t end, int) {
        each_slice_in(lora, {begin, end - begin, 0, t.dy.cols},
                      [&](int64_t s, const Block& own, int64_t b_column) {
                        dot_rows_serial(c.simd, low_part(d_low, lora, s, own), part(t.dy, own),
                                        t.lora_b.col_range(b_column, own.cols), lora.slices[s].scale);
                      });
      });
}

void add_lora_input_gradient(Context& c, const Lora& lora, const Args<LinearBackwardOp>& t,
                             const Tensor& d_low, const Block& block, int thread) {
  const Tensor dx = part(t.dx, block), a = t.lora_a.col_range(block.col, block.cols);
  if (!lora.dropout) return matmul_serial(c.simd, dx, {d_low.row_range(block.row, block.rows)}, a, true);
  const Tensor update = scratch_matrix(c, thread, block);
  for (int64_t s = 0; s < std::ssize(lora.slices); ++s) {
    matmul_serial(c.simd, update, {low_part(d_low, lora, s, block)}, a.row_range(s * lora.rank, lora.rank),
                  false);
    drop(c, lora, t.row_keys, s, block, update, update);
    for (int64_t i = 0; i < block.rows; ++i) c.simd.add(dx.row(i), update.row(i), block.cols, dx.row(i));
  }
}

void add_lora_gradients(Context& c, const Lora& lora, const Args<LinearBackwardOp>& t, const Tensor& d_low) {
  // Each task owns some columns of one gradient, and runs down all the rows. A's, which are longer, come
  // first.
  constexpr int64_t kMostCols = 384;
  const int64_t a_cols = c.grain(t.x.cols, kMostCols, 16), b_cols = c.grain(t.dy.cols, kMostCols, 16),
                a_tasks = ceil_div(t.x.cols, a_cols);
  c.for_each(a_tasks + ceil_div(t.dy.cols, b_cols), [&](int64_t task, int thread) {
    const bool for_a = task < a_tasks;
    const int64_t col = for_a ? task * a_cols : (task - a_tasks) * b_cols,
                  cols = for_a ? std::min(a_cols, t.x.cols - col) : std::min(b_cols, t.dy.cols - col);
    for (int64_t row = 0; row < t.dy.rows; row += kLoraTileRows) {
      const Block tile{row, std::min(kLoraTileRows, t.dy.rows - row), col, cols};
      if (!for_a) {
        each_slice_in(lora, tile, [&](int64_t s, const Block& own, int64_t b_column) {
          add_outer_products(c, t.d_lora_b.col_range(b_column, own.cols), low_part(t.low, lora, s, own),
                             part(t.dy, own));
        });
      } else if (!lora.dropout) {
        add_outer_products(c, t.d_lora_a.col_range(col, cols), d_low.row_range(row, tile.rows),
                           part(t.x, tile));
      } else {
        for (int64_t s = 0; s < std::ssize(lora.slices); ++s) {
          add_outer_products(c, part(t.d_lora_a, {s * lora.rank, lora.rank, col, cols}),
                             low_part(d_low, lora, s, tile),
                             slice_input(c, thread, lora, t.x, t.row_keys, s, tile));
        }
      }
    }
  });
}

}  // namespace lathe::cpu
