#include <cmath>

#include "backends/reference/kernels.h"
#include "backends/reference/matrix.h"

namespace lathe::reference {
namespace {

// The rows of a sequence, in the order of its steps.
std::vector<int64_t> rows_of(const LstmOp& op, const Tensor& offsets, const Tensor& rows, int64_t sequence) {
  std::vector<int64_t> result;
  for (int64_t i = index_at(offsets, sequence); i < index_at(offsets, sequence + 1); ++i)
    result.push_back(rows ? index_at(rows, i) : i);
  if (op.reverse) std::reverse(result.begin(), result.end());
  return result;
}

// One row of a matrix, or zeros if the tensor is absent.
Matrix row_or_zeros(const Tensor& tensor, int64_t row, int64_t cols) {
  return tensor ? Matrix(tensor.row_range(row, 1)) : Matrix(1, cols);
}

void store_row(const Matrix& values, const Tensor& tensor, int64_t row) {
  if (tensor) values.store(tensor.row_range(row, 1));
}

void set_row(Matrix& matrix, int64_t row, const Matrix& values) {
  values.each([&](int64_t, int64_t j) { matrix(row, j) = values(0, j); });
}

// [h | c] of a position.
Tensor cached_state(const Args<LstmOp>& t, int64_t sequence, int64_t position) {
  const int64_t page = index_at(t.pages, index_at(t.page_offsets, sequence) + position / kPageTokens),
                width = t.cache.cols / kPageTokens;
  return t.cache.row_range(page, 1).col_range(position % kPageTokens * width, width);
}

}  // namespace

void run(const LstmOp& op, const Args<LstmOp>& t) {
  const int64_t hidden = t.weight_hh.rows / 4, width = t.y.cols;
  const Matrix inputs =
      Matrix(t.x).rounded(op.compute_dtype) * Matrix(t.weight_ih).rounded(op.compute_dtype).transposed();
  const Matrix recurrent = Matrix(t.weight_hh).transposed(), projection = Matrix(t.weight_hr).transposed();
  const Matrix bias_ih = row_or_zeros(t.bias_ih, 0, 4 * hidden),
               bias_hh = row_or_zeros(t.bias_hh, 0, 4 * hidden);
  for (int64_t s = 0; s + 1 < t.offsets.rows; ++s) {
    const std::vector<int64_t> rows = rows_of(op, t.offsets, t.rows, s);
    Matrix h = row_or_zeros(t.h0, s, width), c = row_or_zeros(t.c0, s, hidden);
    if (t.cache && !rows.empty() && index_at(t.positions, rows[0]) > 0) {
      const Tensor state = cached_state(t, s, index_at(t.positions, rows[0]) - 1);
      set_row(h, 0, Matrix(state.col_range(0, width)));
      set_row(c, 0, Matrix(state.col_range(width, hidden)));
    }
    for (const int64_t row : rows) {
      Matrix gates = h * recurrent, output(1, hidden);
      gates.each([&](int64_t, int64_t j) {
        const double z = gates(0, j) + inputs(row, j) + bias_ih(0, j) + bias_hh(0, j);
        gates(0, j) = j / hidden == 2 ? std::tanh(z) : 1 / (1 + std::exp(-z));
      });
      for (int64_t j = 0; j < hidden; ++j) {
        c(0, j) = gates(0, hidden + j) * c(0, j) + gates(0, j) * gates(0, 2 * hidden + j);
        output(0, j) = gates(0, 3 * hidden + j) * std::tanh(c(0, j));
      }
      set_row(h, 0, t.weight_hr ? output * projection : output);
      store_row(h, t.y, row);
      store_row(gates, t.gates, row);
      store_row(c, t.cells, row);
      if (!t.cache) continue;
      const Tensor state = cached_state(t, s, index_at(t.positions, row));
      h.store(state.col_range(0, width));
      c.store(state.col_range(width, hidden));
    }
    store_row(h, t.hn, s);
    store_row(c, t.cn, s);
  }
}

void run(const LstmBackwardOp& op, const Args<LstmBackwardOp>& t) {
  const int64_t tokens = t.y.rows, hidden = t.cells.cols, width = t.y.cols;
  const Matrix gates(t.gates), cells(t.cells), dy(t.dy), recurrent(t.weight_hh), projection(t.weight_hr);
  Matrix d_gates(tokens, 4 * hidden), d_bias(1, 4 * hidden), previous_h(tokens, width);
  Matrix outputs(tokens, hidden), d_projected(tokens, width);
  for (int64_t s = 0; s + 1 < t.offsets.rows; ++s) {
    const std::vector<int64_t> rows = rows_of(op.forward, t.offsets, t.rows, s);
    Matrix dh = row_or_zeros(t.d_hn, s, width), dc = row_or_zeros(t.d_cn, s, hidden);
    for (size_t step = rows.size(); step-- > 0;) {
      const int64_t row = rows[step], before = step > 0 ? rows[step - 1] : s;
      const Matrix previous_c = row_or_zeros(step > 0 ? t.cells : t.c0, before, hidden);
      set_row(previous_h, row, row_or_zeros(step > 0 ? t.y : t.h0, before, width));
      dh.each([&](int64_t, int64_t j) { d_projected(row, j) = dh(0, j) += dy(row, j); });
      const Matrix d_output = t.weight_hr ? dh * projection : dh;
      Matrix dz(1, 4 * hidden);
      for (int64_t j = 0; j < hidden; ++j) {
        const double i = gates(row, j), f = gates(row, hidden + j), g = gates(row, 2 * hidden + j),
                     o = gates(row, 3 * hidden + j), tanh_c = std::tanh(cells(row, j));
        const double d_cell = dc(0, j) + d_output(0, j) * o * (1 - tanh_c * tanh_c);
        dz(0, j) = d_cell * g * i * (1 - i);
        dz(0, hidden + j) = d_cell * previous_c(0, j) * f * (1 - f);
        dz(0, 2 * hidden + j) = d_cell * i * (1 - g * g);
        dz(0, 3 * hidden + j) = d_output(0, j) * tanh_c * o * (1 - o);
        dc(0, j) = d_cell * f;
        outputs(row, j) = o * tanh_c;
      }
      dz.each([&](int64_t, int64_t j) { d_bias(0, j) += d_gates(row, j) = dz(0, j); });
      set_row(dh, 0, dz * recurrent);
    }
    store_row(dh, t.d_h0, s);
    store_row(dc, t.d_c0, s);
  }
  const DType compute_dtype = op.forward.compute_dtype;
  const auto add_gradient = [&](const Tensor& d_weight, const Matrix& d_result, const Matrix& input) {
    if (d_weight)
      (d_result.rounded(compute_dtype).transposed() * input.rounded(compute_dtype)).add_to(d_weight);
  };
  if (t.dx) (d_gates.rounded(compute_dtype) * Matrix(t.weight_ih).rounded(compute_dtype)).store(t.dx);
  add_gradient(t.d_weight_ih, d_gates, Matrix(t.x));
  add_gradient(t.d_weight_hh, d_gates, previous_h);
  add_gradient(t.d_weight_hr, d_projected, outputs);
  d_bias.add_to(t.d_bias_ih);
  d_bias.add_to(t.d_bias_hh);
}

}  // namespace lathe::reference
