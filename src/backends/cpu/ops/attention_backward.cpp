#include <cmath>

#include "backends/cpu/ops/attention_tiles.h"
#include "backends/cpu/ops/kernels.h"

namespace lathe::cpu {
namespace {

// Flash attention's backward pass, which recomputes the scores tile by tile. The spans of a long sequence,
// or of a prompt and its continuations, are split among at most this many tasks. Each accumulates key and
// value gradients of its own.
constexpr int64_t kMaxParts = 4;

int64_t parts_for(int64_t length) { return std::min(kMaxParts, ceil_div(length, 128)); }

// One part's sums, [tokens, 2 * width]: each key's gradient beside its value's.
Tensor partial_sums(const Heads& heads, const Args<AttentionBackwardOp>& t, float* workspace, int64_t part,
                    int64_t head) {
  return Tensor::dense(workspace + (part * heads.key_value + head) * t.qkv.rows * 2 * heads.width, t.qkv.rows,
                       2 * heads.width);
}

// Writes the span's query gradients and adds to `sums`.
void span_backward(Context& c, int thread, const AttentionOp& op, const Args<AttentionBackwardOp>& t,
                   const Span& span, const Tensor& sums) {
  const VectorKernels& simd = c.simd;
  const int64_t width = op.heads.width, rows = span.rows();
  BumpAllocator scratch(c, thread, rows * (3 * width + 1) + kTileKeys * (2 * kQueryBlockRows + 3 * width));
  const Tensor queries = scratch.take(rows, width), d_outputs = scratch.take(rows, width),
               d_queries = scratch.take(rows, width);
  const Tensor all_weights = scratch.take(kQueryBlockRows, kTileKeys),
               all_gradients = scratch.take(kQueryBlockRows, kTileKeys);
  const Tensor keys = scratch.take(kTileKeys, width), keys_transposed = scratch.take(width, kTileKeys),
               values_transposed = scratch.take(width, kTileKeys);
  float* delta = scratch.take(1, rows).row(0);  // dy . y, the weights' mean gradient
  stack_heads(simd, span, t.qkv, op.scale, queries);
  stack_heads(simd, span, t.dy, 1, d_outputs);
  const Tensor outputs = d_queries;  // reuses their buffer
  stack_heads(simd, span, t.y, 1, outputs);
  for (int64_t row = 0; row < rows; ++row) delta[row] = simd.dot(d_outputs.row(row), outputs.row(row), width);
  std::fill_n(d_queries.row(0), d_queries.size(), 0.0f);

  for (int64_t key = op.first_key(span.position) / kTileKeys * kTileKeys; key < span.end_key();
       key += span.adjacent_keys(key)) {
    const Tensor tile = t.qkv.row_range(span.row_of_key(key), span.adjacent_keys(key));
    for (int64_t i = 0; i < tile.rows; ++i)
      std::copy_n(tile.row(i) + op.heads.key_column(span.key_head), width, keys.row(i));
    simd.transpose(keys.data, width, tile.rows, width, keys_transposed.data, kTileKeys);
    simd.transpose(tile.row(0) + op.heads.value_column(span.key_head), tile.stride, tile.rows, width,
                   values_transposed.data, kTileKeys);
    each_query_block(op, span, key, tile.rows, [&](const QueryBlock& block) {
      const Tensor weights =
          all_weights.row_range(0, block.rows).col_range(0, round_up(block.keys, simd.lanes));
      const Tensor gradients = all_gradients.row_range(0, block.rows).col_range(0, weights.cols);
      const Tensor q = queries.row_range(block.first, block.rows),
                   dy = d_outputs.row_range(block.first, block.rows);
      matmul_serial(simd, weights, {q}, keys_transposed, false);
      matmul_serial(simd, gradients, {dy}, values_transposed, false);
      for (int64_t i = 0, row = block.first; i < block.rows; ++i, ++row) {
        const int64_t token = span.row_of(row), head = span.head_of(row);
        const auto drop = [&](float* x) {
          if (op.dropout) simd.dropout(x, mask_of(op.dropout, t.row_keys, token, head), key, block.keys, x);
        };
        drop(gradients.row(i));
        simd.softmax_backward(visible_scores(op, span.position_of(row), block, weights, i),
                              t.logsumexp.row(token)[head], delta[row], gradients.row(i));
        drop(weights.row(i));
      }
      const Tensor d_tile = sums.row_range(span.row_of_key(key), block.keys);
      matmul_serial(simd, d_tile.col_range(0, width), {gradients, true}, q, true);
      matmul_serial(simd, d_tile.col_range(width, width), {weights, true}, dy, true);
      matmul_serial(simd, d_queries.row_range(block.first, block.rows), {gradients},
                    keys.row_range(0, block.keys), true);
    });
  }
  for (int64_t row = 0; row < rows; ++row) {
    simd.scale(d_queries.row(row), op.scale, width,
               t.d_qkv.row(span.row_of(row)) + span.head_of(row) * width);
  }
}

// A part of one head of the sequences [first, end), which are `length` rows from `begin` on.
struct Task {
  int64_t first, end, head, part, begin, length;
};

std::vector<Task> tasks_of(const Heads& heads, const Args<AttentionBackwardOp>& t) {
  std::vector<Task> tasks;
  const int64_t sequences = t.offsets.rows - 1;
  for (int64_t first = 0, end = 1; first < sequences; first = end++) {
    while (t.prompts && end < sequences && index_at(t.prompts, end) == first) ++end;
    const int64_t begin = index_at(t.offsets, first), length = index_at(t.offsets, end) - begin;
    for (int64_t i = 0; i < parts_for(length) * heads.key_value; ++i)
      tasks.push_back({first, end, i % heads.key_value, i / heads.key_value, begin, length});
  }
  std::sort(tasks.begin(), tasks.end(), [](const Task& a, const Task& b) { return a.length > b.length; });
  return tasks;
}

}  // namespace

int64_t workspace(const AttentionBackwardOp& op, const Args<AttentionBackwardOp>& t, const VectorKernels&) {
  return parts_for(t.qkv.rows) * t.qkv.rows * 2 * op.forward.heads.key_value_width() * 4;
}

void run(const AttentionBackwardOp& op, const Args<AttentionBackwardOp>& t, Context& c) {
  const Heads& heads = op.forward.heads;
  const std::vector<Task> tasks = tasks_of(heads, t);
  c.for_each(std::ssize(tasks), [&](int64_t index, int thread) {
    const Task& task = tasks[index];
    const Tensor sums = partial_sums(heads, t, c.workspace, task.part, task.head);
    std::fill_n(sums.row(task.begin), task.length * sums.cols, 0.0f);
    const int64_t tokens = span_tokens(heads), parts = parts_for(task.length);
    for (int64_t s = task.first, number = 0; s < task.end; ++s) {
      const int64_t begin = index_at(t.offsets, s), end = index_at(t.offsets, s + 1);
      const SharedPrompt prompt = prompt_of(t.offsets, t.prompts, s);
      for (int64_t row = begin; row < end; row += tokens) {
        if (number++ % parts != task.part) continue;
        span_backward(c, thread, op.forward, t,
                      {s, task.head, row, prompt.length + row - begin, std::min(tokens, end - row),
                       heads.group(), prompt},
                      sums);
      }
    }
  });
  // Each task now reduces the partial sums for its range of the rows.
  c.for_each(std::ssize(tasks), [&](int64_t index, int) {
    const Task& task = tasks[index];
    const int64_t parts = parts_for(task.length);
    const auto sums = [&](int64_t part) {
      return partial_sums(heads, t, c.workspace, part, task.head).row_range(task.begin, task.length);
    };
    for (int64_t key = task.length * task.part / parts; key < task.length * (task.part + 1) / parts; ++key) {
      float *total = sums(0).row(key), *d_qkv = t.d_qkv.row(task.begin + key);
      for (int64_t part = 1; part < parts; ++part)
        c.simd.add(total, sums(part).row(key), 2 * heads.width, total);
      std::copy_n(total, heads.width, d_qkv + heads.key_column(task.head));
      std::copy_n(total + heads.width, heads.width, d_qkv + heads.value_column(task.head));
    }
  });
}

void run(const SinksBackwardOp&, const Args<SinksBackwardOp>& t, Context& c) {
  const int64_t width = t.y.cols / t.sinks.cols;
  c.for_each(t.sinks.cols, [&](int64_t head, int) {
    double sum = 0;
    for (int64_t row = 0; row < t.y.rows; ++row) {
      sum += std::exp(t.sinks.row(0)[head] - t.logsumexp.row(row)[head]) *
             c.simd.dot(t.y.row(row) + head * width, t.dy.row(row) + head * width, width);
    }
    t.d_sinks.row(0)[head] -= static_cast<float>(sum);
  });
}

}  // namespace lathe::cpu
