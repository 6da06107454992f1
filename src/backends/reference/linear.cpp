#include "backends/reference/kernels.h"
#include "backends/reference/matrix.h"

namespace lathe::reference {
namespace {

// scale * dropout(x), which is also the derivative of that expression applied to x.
Matrix scaled_and_dropped(Matrix x, const Lora& lora, int64_t slice, const Tensor& row_keys) {
  x.each([&](int64_t i, int64_t j) {
    x(i, j) *= lora.slices[slice].scale * dropout_at(lora.dropout, row_keys, i, slice, j);
  });
  return x;
}

}  // namespace

void run(const LinearOp& op, const Args<LinearOp>& t) {
  const Matrix x(t.x), bias(t.bias);
  Matrix y = x.rounded(op.compute_dtype) * Matrix(t.weight).rounded(op.compute_dtype).transposed();
  if (t.bias) y.each([&](int64_t i, int64_t j) { y(i, j) += bias(0, j); });
  const int64_t rank = op.lora.rank;
  for (int64_t s = 0; s < std::ssize(op.lora.slices); ++s) {
    const LoraSlice& slice = op.lora.slices[s];
    const Matrix a(t.lora_a.row_range(s * rank, rank)), b(t.lora_b.col_range(slice.b_column, slice.width));
    const Matrix low = scaled_and_dropped(x, op.lora, s, t.row_keys) * a.transposed();
    low.store(t.low.col_range(s * rank, rank));
    const Matrix update = low * b;
    update.each([&](int64_t i, int64_t j) { y(i, slice.column + j) += update(i, j); });
  }
  y.store(t.y);
}

void run(const LinearBackwardOp& op, const Args<LinearBackwardOp>& t) {
  const DType compute_dtype = op.forward.compute_dtype;
  const Matrix x(t.x), dy(t.dy);
  Matrix dx = t.dx ? dy.rounded(compute_dtype) * Matrix(t.weight).rounded(compute_dtype) : Matrix(0, 0);
  if (t.d_weight) (dy.rounded(compute_dtype).transposed() * x.rounded(compute_dtype)).add_to(t.d_weight);
  Matrix d_bias(1, dy.cols);
  dy.each([&](int64_t i, int64_t j) { d_bias(0, j) += dy(i, j); });
  d_bias.add_to(t.d_bias);

  const Lora& lora = op.forward.lora;
  for (int64_t s = 0; s < std::ssize(lora.slices); ++s) {
    const LoraSlice& slice = lora.slices[s];
    const int64_t first = s * lora.rank;
    const Matrix d_slice(t.dy.col_range(slice.column, slice.width));
    const Matrix d_low = d_slice * Matrix(t.lora_b.col_range(slice.b_column, slice.width)).transposed();
    const Matrix d_input =
        scaled_and_dropped(d_low * Matrix(t.lora_a.row_range(first, lora.rank)), lora, s, t.row_keys);
    dx.each([&](int64_t i, int64_t j) { dx(i, j) += d_input(i, j); });
    if (!t.d_lora_a) continue;
    (d_low.transposed() * scaled_and_dropped(x, lora, s, t.row_keys))
        .add_to(t.d_lora_a.row_range(first, lora.rank));
    (Matrix(t.low.col_range(first, lora.rank)).transposed() * d_slice)
        .add_to(t.d_lora_b.col_range(slice.b_column, slice.width));
  }
  dx.store(t.dx);
}

}  // namespace lathe::reference
