#include <cmath>

#include "backends/reference/kernels.h"
#include "backends/reference/matrix.h"

namespace lathe::reference {
namespace {

// One token of one head of the recurrence. Vectors are columns.
struct DeltaStep {
  Matrix q, k, v;
  double query_scale, key_scale;  // what the norms multiplied q and k by
  double beta, log_decay, log_decay_slope;

  template <class Operands>
  DeltaStep(const DeltaHeads& heads, const Operands& t, int64_t row, int64_t head)
      : q(column(t.qkv, row, heads.query_column(head), heads.key_width)),
        k(column(t.qkv, row, heads.key_column(head), heads.key_width)),
        v(column(t.qkv, row, heads.value_column(head), heads.value_width)),
        query_scale(1 / std::sqrt((dot(q, q) + DeltaRuleOp::kL2Epsilon) * static_cast<double>(q.rows))),
        key_scale(1 / std::sqrt(dot(k, k) + DeltaRuleOp::kL2Epsilon)),
        beta(sigmoid(column(t.gates, row, heads.b_column(head), 1)(0, 0))) {
    scale(q, query_scale);
    scale(k, key_scale);
    const double rate = std::exp(Matrix(t.a_log)(0, head));
    const double a = column(t.gates, row, heads.a_column(head), 1)(0, 0) + Matrix(t.dt_bias)(0, head);
    log_decay = -rate * (std::max(a, 0.0) + std::log1p(std::exp(-std::abs(a))));
    log_decay_slope = -rate * sigmoid(a);
  }

  // Decays `state`, and gives v - S^T k.
  Matrix decay_and_compare(Matrix& state) const {
    scale(state, std::exp(log_decay));
    Matrix error = v;
    add(error, -1, state.transposed() * k);
    return error;
  }

  static double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
  static Matrix column(const Tensor& from, int64_t row, int64_t first, int64_t count) {
    return Matrix(from.col_range(first, count), row, 1).transposed();
  }
  static double dot(const Matrix& a, const Matrix& b) {
    double sum = 0;
    a.each([&](int64_t i, int64_t j) { sum += a(i, j) * b(i, j); });
    return sum;
  }
  static void scale(Matrix& x, double factor) {
    x.each([&](int64_t i, int64_t j) { x(i, j) *= factor; });
  }
  static void add(Matrix& to, double factor, const Matrix& x) {
    x.each([&](int64_t i, int64_t j) { to(i, j) += factor * x(i, j); });
  }
};

// Calls f(sequence, head, first row, end row) for each value head of each sequence that has tokens.
template <class Function>
void each_delta_head(const DeltaHeads& heads, const Tensor& offsets, Function f) {
  for (int64_t s = 0; s + 1 < offsets.rows; ++s) {
    const int64_t first = index_at(offsets, s), end = index_at(offsets, s + 1);
    for (int64_t head = 0; head < heads.value && first < end; ++head) f(s, head, first, end);
  }
}

double inverse_rms(const Matrix& o, double epsilon) {
  return 1 / std::sqrt(DeltaStep::dot(o, o) / static_cast<double>(o.rows) + epsilon);
}

}  // namespace

void run(const DeltaRuleOp& op, const Args<DeltaRuleOp>& t) {
  using Step = DeltaStep;
  const DeltaHeads& heads = op.heads;
  const int64_t width = heads.value_width;
  const Matrix weight(t.norm_weight);
  each_delta_head(heads, t.offsets, [&](int64_t sequence, int64_t head, int64_t first, int64_t end) {
    const Tensor kept =
        t.state ? Tensor::dense(t.state.address(index_at(t.slots, sequence), head * heads.state_size()),
                                heads.key_width, width)
                : Tensor{};
    Matrix state = kept && index_at(t.positions, first) > 0 ? Matrix(kept) : Matrix(heads.key_width, width);
    for (int64_t row = first; row < end; ++row) {
      const auto store = [&](const Matrix& column, const Tensor& to) {
        if (to) column.transposed().store(to.row_range(row, 1).col_range(head * width, width));
      };
      const Step step(heads, t, row, head);
      Matrix delta = step.decay_and_compare(state);
      Step::scale(delta, step.beta);
      Step::add(state, 1, step.k * delta.transposed());
      const Matrix o = state.transposed() * step.q;
      Matrix y = Step::column(t.gates, row, head * width, width);
      const double rstd = inverse_rms(o, op.epsilon);
      for (int64_t j = 0; j < width; ++j) y(j, 0) *= Step::sigmoid(y(j, 0)) * o(j, 0) * rstd * weight(0, j);
      store(y, t.y);
      store(o, t.outputs);
      store(delta, t.deltas);
    }
    state.store(kept);
  });
}

// Runs the recurrence again and keeps every state, so it takes nothing from `outputs` and `deltas`.
void run(const DeltaRuleBackwardOp& op, const Args<DeltaRuleBackwardOp>& t) {
  using Step = DeltaStep;
  const DeltaHeads& heads = op.forward.heads;
  const int64_t width = heads.value_width;
  const Matrix weight(t.norm_weight);
  Matrix d_qkv(t.qkv.rows, t.qkv.cols), d_gates(t.gates.rows, t.gates.cols);
  Matrix d_a_log(1, heads.value), d_dt_bias(1, heads.value), d_weight(1, width);

  // From dy to the gradient of o.
  const auto through_gated_norm = [&](const Matrix& o, int64_t row, int64_t column) {
    const Matrix z = Step::column(t.gates, row, column, width);
    const double rstd = inverse_rms(o, op.forward.epsilon);
    Matrix d = Step::column(t.dy, row, column, width);
    for (int64_t j = 0; j < width; ++j) {
      const double sigmoid = Step::sigmoid(z(j, 0)), silu = z(j, 0) * sigmoid;
      d_gates(row, column + j) = d(j, 0) * o(j, 0) * rstd * weight(0, j) * (sigmoid + silu * (1 - sigmoid));
      d_weight(0, j) += d(j, 0) * silu * o(j, 0) * rstd;
      d(j, 0) *= silu * weight(0, j) * rstd;
    }
    Step::add(d, -Step::dot(d, o) * rstd * rstd / static_cast<double>(width), o);
    return d;
  };
  // `x` is the norm's result, whose squared length would be 1 / `shrink` without the epsilon.
  const auto through_l2_norm = [&](const Matrix& x, const Matrix& dx, double scale, double shrink,
                                   int64_t row, int64_t column) {
    const double along = Step::dot(x, dx) * shrink;
    for (int64_t i = 0; i < x.rows; ++i) d_qkv(row, column + i) += scale * (dx(i, 0) - along * x(i, 0));
  };

  each_delta_head(heads, t.offsets, [&](int64_t, int64_t head, int64_t first, int64_t end) {
    std::vector<Matrix> states{Matrix(heads.key_width, width)};
    for (int64_t row = first; row < end; ++row) {
      const Step step(heads, t, row, head);
      Matrix state = states.back();
      const Matrix error = step.decay_and_compare(state);
      Step::add(state, step.beta, step.k * error.transposed());
      states.push_back(state);
    }
    Matrix d_state(heads.key_width, width);
    for (int64_t row = end - 1; row >= first; --row) {
      const Step step(heads, t, row, head);
      const Matrix& state = states[row - first + 1];
      Matrix decayed = states[row - first];
      const Matrix error = step.decay_and_compare(decayed);
      const Matrix d_o = through_gated_norm(state.transposed() * step.q, row, head * width);
      Step::add(d_state, 1, step.q * d_o.transposed());
      Matrix dv = d_state.transposed() * step.k;
      Step::scale(dv, step.beta);
      Matrix dk = d_state * error;
      Step::scale(dk, step.beta);
      Step::add(dk, -1, decayed * dv);
      Step::add(d_state, -1, step.k * dv.transposed());
      const double d_log_decay = Step::dot(d_state, decayed);
      Step::scale(d_state, std::exp(step.log_decay));

      through_l2_norm(step.q, state * d_o, step.query_scale, static_cast<double>(heads.key_width), row,
                      heads.query_column(head));
      through_l2_norm(step.k, dk, step.key_scale, 1, row, heads.key_column(head));
      for (int64_t j = 0; j < width; ++j) d_qkv(row, heads.value_column(head) + j) = dv(j, 0);
      d_gates(row, heads.b_column(head)) = Step::dot(dv, error) * (1 - step.beta);
      d_gates(row, heads.a_column(head)) = d_log_decay * step.log_decay_slope;
      d_dt_bias(0, head) += d_log_decay * step.log_decay_slope;
      d_a_log(0, head) += d_log_decay * step.log_decay;
    }
  });
  d_qkv.store(t.d_qkv);
  d_gates.store(t.d_gates);
  d_a_log.add_to(t.d_a_log);
  d_dt_bias.add_to(t.d_dt_bias);
  d_weight.add_to(t.d_norm_weight);
}

}  // namespace lathe::reference
