#include <cmath>
#include <cstring>

#include "backends/reference/kernels.h"
#include "backends/reference/matrix.h"
#include "quant/kv_codec.h"

namespace lathe::reference {
namespace {

// The rows of a sequence's positions: `past` of them from `prompt_row` on, and the rest from `row` on.
struct SequenceRows {
  int64_t row = 0, prompt_row = 0, past = 0;

  int64_t at(int64_t position) const {
    return position < past ? prompt_row + position : row + position - past;
  }
};

// One query of one head, and the keys that it sees.
struct Query {
  int64_t row, head, first_key;
  int64_t column, key_column, value_column;
  std::vector<int64_t> key_rows;  // by position - first_key
  std::vector<double> weights;    // softmax, likewise
  double logsumexp = 0;
};

Query make_query(const AttentionOp& op, const Matrix& qkv, const Tensor& sinks, const SequenceRows& rows,
                 int64_t position, int64_t head) {
  const Heads& heads = op.heads;
  const int64_t shared = head / heads.group();
  Query q{rows.at(position),        head,
          op.first_key(position),   head * heads.width,
          heads.key_column(shared), heads.value_column(shared)};
  const double sink = sinks ? sinks.row(0)[head] : -HUGE_VAL;
  double largest = sink;
  for (int64_t seen = q.first_key; seen <= position; ++seen) {
    const int64_t key = q.key_rows.emplace_back(rows.at(seen));
    double score = 0;
    for (int64_t d = 0; d < heads.width; ++d) score += qkv(q.row, q.column + d) * qkv(key, q.key_column + d);
    q.weights.push_back(score * op.scale);
    largest = std::max(largest, q.weights.back());
  }
  double sum = std::exp(sink - largest);
  for (const double score : q.weights) sum += std::exp(score - largest);
  q.logsumexp = largest + std::log(sum);
  for (double& score : q.weights) score = std::exp(score - q.logsumexp);
  return q;
}

template <class Function>
void each_query(const AttentionOp& op, const Matrix& qkv, const Tensor& offsets, const Tensor& prompts,
                const Tensor& sinks, Function f) {
  for (int64_t s = 0; s + 1 < offsets.rows; ++s) {
    SequenceRows rows{index_at(offsets, s)};
    if (const int64_t prompt = prompts ? index_at(prompts, s) : -1; prompt >= 0) {
      rows.prompt_row = index_at(offsets, prompt);
      rows.past = index_at(offsets, prompt + 1) - rows.prompt_row;
    }
    for (int64_t i = 0; i < index_at(offsets, s + 1) - rows.row; ++i) {
      for (int64_t head = 0; head < op.heads.query; ++head)
        f(make_query(op, qkv, sinks, rows, rows.past + i, head));
    }
  }
}

double kept(const AttentionOp& op, const Tensor& row_keys, const Query& q, int64_t k) {
  return dropout_at(op.dropout, row_keys, q.row, q.head, q.first_key + k);
}

void add_values(const AttentionOp& op, const Matrix& qkv, const Tensor& row_keys, const Query& q, Matrix& y,
                int64_t y_row) {
  for (int64_t k = 0; k < std::ssize(q.key_rows); ++k) {
    const double weight = q.weights[k] * kept(op, row_keys, q, k);
    for (int64_t d = 0; d < op.heads.width; ++d)
      y(y_row, q.column + d) += weight * qkv(q.key_rows[k], q.value_column + d);
  }
}

// A slot of an int8 cache holds a scale and its codes for each key head, and then for each value head.
int8_t* int8_head(const Heads& heads, const Tensor& page, int64_t slot, int64_t head) {
  return static_cast<int8_t*>(page.data) + (slot * 2 * heads.key_value + head) * (4 + heads.width);
}

void store_int8(const Heads& heads, const Matrix& keys_and_values, const Tensor& page, int64_t slot) {
  std::vector<float> x(heads.width);
  for (int64_t head = 0; head < 2 * heads.key_value; ++head) {
    for (int64_t d = 0; d < heads.width; ++d)
      x[d] = static_cast<float>(keys_and_values(0, head * heads.width + d));
    if (head < heads.key_value) hadamard(x.data(), heads.width);
    int8_t* to = int8_head(heads, page, slot, head);
    const float scale = quantize_head(x.data(), heads.width, to + 4, 1);
    std::memcpy(to, &scale, 4);
  }
}

// Keys are rotated back, where the other backends rotate the queries.
Matrix load_int8(const Heads& heads, const Tensor& page, int64_t slot) {
  Matrix keys_and_values(1, 2 * heads.key_value_width());
  for (int64_t head = 0; head < 2 * heads.key_value; ++head) {
    const int8_t* from = int8_head(heads, page, slot, head);
    float scale = 0;
    std::memcpy(&scale, from, 4);
    std::vector<float> codes(from + 4, from + 4 + heads.width);
    if (head < heads.key_value) {
      hadamard(codes.data(), heads.width);
      scale /= static_cast<float>(hadamard_size(heads.width));
    }
    for (int64_t d = 0; d < heads.width; ++d)
      keys_and_values(0, head * heads.width + d) = static_cast<double>(scale) * codes[d];
  }
  return keys_and_values;
}

}  // namespace

void run(const AttentionOp& op, const Args<AttentionOp>& t) {
  const Matrix qkv(t.qkv);
  Matrix y(t.y.rows, t.y.cols), logsumexp(t.y.rows, op.heads.query);
  each_query(op, qkv, t.offsets, t.prompts, t.sinks, [&](const Query& q) {
    logsumexp(q.row, q.head) = q.logsumexp;
    add_values(op, qkv, t.row_keys, q, y, q.row);
  });
  y.store(t.y);
  logsumexp.store(t.logsumexp);
}

void run(const AttentionBackwardOp& backward, const Args<AttentionBackwardOp>& t) {
  const AttentionOp& op = backward.forward;
  const Matrix qkv(t.qkv), dy(t.dy);
  Matrix d_qkv(qkv.rows, qkv.cols);
  each_query(op, qkv, t.offsets, t.prompts, {}, [&](Query q) {
    // What a sink took of the softmax shows in the saved logsumexp.
    for (double& weight : q.weights) weight *= std::exp(q.logsumexp - t.logsumexp.row(q.row)[q.head]);
    std::vector<double> d_weights(q.weights.size());
    double delta = 0;
    for (int64_t k = 0; k < std::ssize(q.key_rows); ++k) {
      const int64_t key = q.key_rows[k];
      const double factor = kept(op, t.row_keys, q, k);
      for (int64_t d = 0; d < op.heads.width; ++d) {
        d_weights[k] += factor * dy(q.row, q.column + d) * qkv(key, q.value_column + d);
        d_qkv(key, q.value_column + d) += factor * q.weights[k] * dy(q.row, q.column + d);
      }
      delta += q.weights[k] * d_weights[k];
    }
    for (int64_t k = 0; k < std::ssize(q.key_rows); ++k) {
      const int64_t key = q.key_rows[k];
      const double d_score = op.scale * q.weights[k] * (d_weights[k] - delta);
      for (int64_t d = 0; d < op.heads.width; ++d) {
        d_qkv(q.row, q.column + d) += d_score * qkv(key, q.key_column + d);
        d_qkv(key, q.key_column + d) += d_score * qkv(q.row, q.column + d);
      }
    }
  });
  d_qkv.store(t.d_qkv);
}

void run(const SinksBackwardOp&, const Args<SinksBackwardOp>& t) {
  const Matrix sinks(t.sinks), y(t.y), logsumexp(t.logsumexp), dy(t.dy);
  Matrix d_sinks(1, sinks.cols);
  y.each([&](int64_t i, int64_t j) {
    const int64_t head = j / (y.cols / sinks.cols);
    d_sinks(0, head) -= std::exp(sinks(0, head) - logsumexp(i, head)) * y(i, j) * dy(i, j);
  });
  d_sinks.add_to(t.d_sinks);
}

// A page here is kPageTokens slots of [keys | values].
void run(const CachedAttentionOp& cached, const Args<CachedAttentionOp>& t) {
  const AttentionOp& op = cached.attention;
  const int64_t keys = op.heads.key_column(0), slot_width = 2 * op.heads.key_value_width();
  const Matrix fresh(t.qkv);
  Matrix y(t.y.rows, t.y.cols);
  for (int64_t s = 0; s + 1 < t.offsets.rows; ++s) {
    const int64_t begin = index_at(t.offsets, s), count = index_at(t.offsets, s + 1) - begin;
    if (count == 0) continue;
    const int64_t past = index_at(t.positions, begin);
    Matrix qkv(past + count, fresh.cols);
    for (int64_t p = op.first_key(past); p < qkv.rows; ++p) {
      const Tensor page =
          t.cache.row_range(index_at(t.pages, index_at(t.page_offsets, s) + p / kPageTokens), 1);
      const int64_t slot = p % kPageTokens;
      const auto floats = [&] { return page.col_range(slot * slot_width, slot_width); };
      if (p >= past) {
        const Matrix added(t.qkv.row_range(begin + p - past, 1).col_range(keys, slot_width));
        if (!cached.reads_only())
          cached.is_int8 ? store_int8(op.heads, added, page, slot) : added.store(floats());
        for (int64_t j = 0; j < keys; ++j) qkv(p, j) = fresh(begin + p - past, j);
      }
      const Matrix stored = cached.is_int8 ? load_int8(op.heads, page, slot) : Matrix(floats());
      for (int64_t j = 0; j < slot_width; ++j) qkv(p, keys + j) = stored(0, j);
    }
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t head = 0; head < op.heads.query; ++head) {
        add_values(op, qkv, {}, make_query(op, qkv, t.sinks, {}, past + i, head), y, begin + i);
      }
    }
  }
  y.store(t.y);
}

}  // namespace lathe::reference
