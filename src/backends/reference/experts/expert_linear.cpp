#include "backends/reference/kernels.h"

namespace lathe::reference {
namespace {

// The routed rows of one expert.
class ExpertRows {
 public:
  ExpertRows(const ExpertLinearOp& op, const Routes<Tensor>& routes, const Tensor& gates, int64_t expert)
      : first(index_at(routes.bounds, op.first_expert + expert)),
        count(index_at(routes.bounds, op.first_expert + expert + 1) - first),
        top_(op.top),
        slots_(routes.slots),
        gates_(gates) {}

  int64_t slot(int64_t i) const { return index_at(slots_, first + i); }

  // Its rows of a matrix that has a row for each token, or else the routed rows.
  Matrix gather(const Matrix& from, bool by_token) const {
    Matrix part(count, from.cols);
    part.each([&](int64_t i, int64_t j) { part(i, j) = from(row(i, by_token), j); });
    return part;
  }

  void scatter_add(const Matrix& part, bool by_token, Matrix& to) const {
    part.each([&](int64_t i, int64_t j) { to(row(i, by_token), j) += part(i, j); });
  }

  Matrix gated(Matrix part) const {
    if (gates_) part.each([&](int64_t i, int64_t j) { part(i, j) *= gates_.row(0)[slot(i)]; });
    return part;
  }

  const int64_t first, count;

 private:
  int64_t row(int64_t i, bool by_token) const { return by_token ? slot(i) / top_ : first + i; }

  int64_t top_;
  Tensor slots_, gates_;
};

Matrix times(Matrix x, double factor) {
  x.each([&](int64_t i, int64_t j) { x(i, j) *= factor; });
  return x;
}

void add_into(Matrix& sum, const Matrix& term) {
  sum.each([&](int64_t i, int64_t j) { sum(i, j) += term(i, j); });
}

}  // namespace

void run(const ExpertLinearOp& op, const Args<ExpertLinearOp>& t) {
  const bool combines = static_cast<bool>(t.gates);
  const int64_t out = t.y.cols;
  const Matrix all_x(t.x), bias(t.bias);
  Matrix all_y(t.y.rows, out);
  if (t.low) Matrix(t.low.rows, t.low.cols).store(t.low);
  for (int64_t e = 0; e < op.experts; ++e) {
    const ExpertRows rows(op, t.routes, t.gates, e);
    if (rows.count == 0) continue;
    const Matrix x = rows.gather(all_x, !combines);
    Matrix y =
        x.rounded(op.compute_dtype) * Matrix(t.weight, e * out, out).rounded(op.compute_dtype).transposed();
    if (t.bias) y.each([&](int64_t i, int64_t j) { y(i, j) += bias(0, e * out + j); });
    if (t.lora_a) {
      const Matrix low = times(x * Matrix(expert_rows(t.lora_a, op.experts, e)).transposed(), op.lora_scale);
      low.store(t.low.row_range(rows.first, rows.count));
      add_into(y, low * Matrix(interleaved_expert_rows(t.lora_b, op.experts, e)));
    }
    rows.scatter_add(rows.gated(y), combines, all_y);
  }
  all_y.store(t.y);
}

void run(const ExpertLinearBackwardOp& backward, const Args<ExpertLinearBackwardOp>& t) {
  const ExpertLinearOp& op = backward.forward;
  const DType type = op.compute_dtype;
  const bool combines = static_cast<bool>(t.gates);
  const int64_t out = t.dy.cols;
  const Matrix all_x(t.x), all_dy(t.dy), bias(t.bias);
  Matrix all_dx(t.dx.rows, t.dx.cols), d_gates(t.d_gates.rows, t.d_gates.cols), d_bias(1, op.experts * out);
  for (int64_t e = 0; e < op.experts; ++e) {
    const ExpertRows rows(op, t.routes, t.gates, e);
    if (rows.count == 0) continue;
    const Matrix x = rows.gather(all_x, !combines), dy = rows.gather(all_dy, combines),
                 gated = rows.gated(dy);
    gated.each([&](int64_t i, int64_t j) { d_bias(0, e * out + j) += gated(i, j); });
    if (t.d_weight)
      (gated.rounded(type).transposed() * x.rounded(type)).add_to(expert_rows(t.d_weight, op.experts, e));
    const Matrix d_low =
        t.lora_a
            ? times(dy * Matrix(interleaved_expert_rows(t.lora_b, op.experts, e)).transposed(), op.lora_scale)
            : Matrix(0, 0);
    if (t.d_lora_a) {
      (rows.gated(d_low).transposed() * x).add_to(expert_rows(t.d_lora_a, op.experts, e));
      (Matrix(t.low, rows.first, rows.count).transposed() * gated)
          .add_to(interleaved_expert_rows(t.d_lora_b, op.experts, e));
    }
    if (!t.dx) continue;
    Matrix dx = dy.rounded(type) * Matrix(t.weight, e * out, out).rounded(type);
    if (t.lora_a) add_into(dx, d_low * Matrix(expert_rows(t.lora_a, op.experts, e)));
    rows.scatter_add(rows.gated(dx), !combines, all_dx);
    for (int64_t i = 0; t.d_gates && i < rows.count; ++i) {
      double& d_gate = d_gates(rows.slot(i) / op.top, rows.slot(i) % op.top);
      for (int64_t j = 0; j < dx.cols; ++j) d_gate += dx(i, j) * x(i, j);
      for (int64_t j = 0; t.bias && j < out; ++j) d_gate += dy(i, j) * bias(0, e * out + j);
    }
  }
  all_dx.store(t.dx);
  d_gates.store(t.d_gates);
  d_bias.add_to(t.d_bias);
}

}  // namespace lathe::reference
