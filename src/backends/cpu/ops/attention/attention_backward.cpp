#include "backends/cpu/ops/attention/backward_schedule.h"
#include "backends/cpu/ops/attention/operands.h"
#include "backends/cpu/ops/bump_allocator.h"
#include "backends/cpu/ops/kernels.h"

// Flash attention's backward pass, which recomputes the scores tile by tile.
namespace lathe::cpu {
namespace {

// A tile of keys in the workspace, where it takes the room of its own rows. All three are paired.
struct BackwardTile {
  Tensor keys, values;  // [width, keys]
  Tensor scaled_keys;   // [keys, width], times the scale of the scores
};

BackwardTile backward_tile(const AttentionOp& op, const Args<AttentionBackwardOp>& t, const Context& c,
                           const Span& tile, int64_t head) {
  const int64_t width = op.heads.width, size = tile.tokens * width;
  float* memory = c.workspace + (head * t.qkv.rows + tile.row) * 3 * width;
  const DType type = operand_type(c.simd, op);
  return {Tensor::dense(memory, width, tile.tokens, type),
          Tensor::dense(memory + size, width, tile.tokens, type),
          Tensor::dense(memory + 2 * size, tile.tokens, width, type)};
}

void pack_backward_tile(const AttentionOp& op, const Args<AttentionBackwardOp>& t, Context& c, int thread,
                        const Span& tile, int64_t head) {
  const int64_t width = op.heads.width;
  const BackwardTile to = backward_tile(op, t, c, tile, head);
  const Tensor rows = t.qkv.row_range(tile.row, tile.tokens),
               keys = rows.col_range(op.heads.key_column(head), width);
  const Tensor buffer = Tensor::dense(c.left_scratch(thread, kTileKeys * width), tile.tokens, width);
  pack_as_columns(c.simd, keys, to.keys, 0, buffer.data);
  pack_as_columns(c.simd, rows.col_range(op.heads.value_column(head), width), to.values, 0, buffer.data);
  for (int64_t i = 0; i < tile.tokens; ++i) c.simd.scale(keys.row(i), op.scale, width, buffer.row(i));
  pack_as_rows(c.simd, buffer, to.scaled_keys, 0);
}

// Runs one task, in the thread's scratch.
class BackwardWorker {
 public:
  BackwardWorker(const AttentionOp& op, const Args<AttentionBackwardOp>& t, Context& c, int thread,
                 const std::vector<Span>& tiles, const BackwardTask& task)
      : op_(op), t_(t), c_(c), simd_(c.simd), tiles_(tiles), task_(task), type_(operand_type(c.simd, op)) {
    const int64_t width = op.heads.width, rows = tokens_ * op.heads.group();
    const int64_t keys = task.keys || task.values ? (task.end_key - task.first_key) * kTileKeys : 0;
    BumpAllocator scratch(c, thread, (7 * rows + 2 * keys) * width + 2 * rows + 3 * kBlockRows * kTileKeys);
    for (Tensor* matrix : {&queries_, &d_outputs_, &d_queries_}) *matrix = scratch.take(rows, width);
    for (Tensor* matrix : {&d_keys_, &d_values_}) *matrix = scratch.take(keys, width);
    for (Tensor* matrix : {&weights_, &gradients_, &converted_})
      *matrix = scratch.take(kBlockRows, kTileKeys);
    for (float** row : {&logsumexp_, &delta_}) *row = scratch.take(1, rows).row(0);
    for (void*& copy : copies_) copy = scratch.take(rows, width).data;
  }

  void run() {
    each_key_sum([&](float* sum, float* stored) {
      task_.starts_sums ? std::fill_n(sum, op_.heads.width, 0.0f) : std::copy_n(stored, op_.heads.width, sum);
    });
    for (int64_t query = task_.first_query; query < task_.end_query; ++query) {
      const Span& tile = tiles_[query];
      if (std::none_of(tiles_.begin() + task_.first_key, tiles_.begin() + task_.end_key,
                       [&](const Span& keys) { return sees(op_, tile, keys); }))
        continue;
      for (int64_t first = 0; first < tile.tokens; first += tokens_) {
        run_span({tile.sequence, task_.head, tile.row + first, tile.position + first,
                  std::min(tokens_, tile.tokens - first), tile.group, tile.prompt});
      }
    }
    each_key_sum([&](float* sum, float* stored) { std::copy_n(sum, op_.heads.width, stored); });
  }

 private:
  // The stacked rows of the queries or of dy, as the two sides of a matmul.
  struct Stacked {
    Tensor left, right;
  };

  // Calls f(sum, its place in d_qkv) for the gradient of each key and value that the task computes.
  template <class Function>
  void each_key_sum(Function f) const {
    const int64_t first = tiles_[task_.first_key].row;
    const Span& last = tiles_[task_.end_key - 1];
    for (int64_t row = first; d_keys_.rows > 0 && row < last.row + last.tokens; ++row) {
      if (task_.keys) f(d_keys_.row(row - first), t_.d_qkv.row(row) + op_.heads.key_column(task_.head));
      if (task_.values) f(d_values_.row(row - first), t_.d_qkv.row(row) + op_.heads.value_column(task_.head));
    }
  }

  // The first round leaves them in the workspace, after the tiles, so that later ones need not read y.
  void find_deltas(const Span& span) {
    const int64_t width = op_.heads.width;
    float* saved = c_.workspace + 3 * t_.qkv.rows * op_.heads.key_value_width() +
                   (span.key_head * t_.qkv.rows + span.row) * span.group;
    if (!task_.starts_sums) {
      std::copy_n(saved, span.rows(), delta_);
      return;
    }
    const Tensor& outputs = d_queries_;  // reuses their buffer
    stack_heads(simd_, span, t_.y, 1, outputs);
    for (int64_t row = 0; row < span.rows(); ++row)
      delta_[row] = simd_.dot(d_outputs_.row(row), outputs.row(row), width);
    if (task_.queries) std::copy_n(delta_, span.rows(), saved);
  }

  void run_span(const Span& span) {
    const int64_t width = op_.heads.width, rows = span.rows(), first_head = span.key_head * span.group;
    stack_heads(simd_, span, t_.qkv, op_.scale, queries_);
    stack_heads(simd_, span, t_.dy, 1, d_outputs_);
    find_deltas(span);
    for (int64_t token = 0; token < span.tokens; ++token)
      std::copy_n(t_.logsumexp.row(span.row + token) + first_head, span.group,
                  logsumexp_ + token * span.group);
    if (task_.starts_sums) {
      std::fill_n(d_queries_.row(0), rows * width, 0.0f);
    } else {
      stack_heads(simd_, span, t_.d_qkv, 1, d_queries_);
    }
    const auto both = [&](const Tensor& x, void* left, void* right) {
      return Stacked{rounded(simd_, x.row_range(0, rows), type_, left),
                     paired(simd_, x.row_range(0, rows), type_, right)};
    };
    const Stacked q = both(queries_, copies_[0], copies_[1]), dy = both(d_outputs_, copies_[2], copies_[3]);
    for (int64_t key = task_.end_key - 1; key >= task_.first_key; --key) {
      if (sees(op_, span, tiles_[key])) run_tile(span, key, q, dy);
    }
    for (int64_t token = 0; task_.queries && token < span.tokens; ++token) {
      std::copy_n(d_queries_.row(token * span.group), span.group * width,
                  t_.d_qkv.row(span.row + token) + first_head * width);
    }
  }

  void run_tile(const Span& span, int64_t key, const Stacked& q, const Stacked& dy) {
    const Span& keys = tiles_[key];
    const BackwardTile tile = backward_tile(op_, t_, c_, keys, task_.head);
    BackwardTile next =
        key > task_.first_key ? backward_tile(op_, t_, c_, tiles_[key - 1], task_.head) : BackwardTile{};
    each_query_block(op_, span, keys.position, keys.tokens, [&](const QueryBlock& block) {
      const auto own = [&](const Tensor& x) { return x.row_range(block.first, block.rows); };
      const ScoreBlock scores = block.scores(simd_, weights_);
      const Tensor weights = weights_.row_range(0, block.rows),
                   gradients = gradients_.row_range(0, block.rows);
      const int64_t cols = std::min(scores.count, keys.tokens);
      multiply_tile(simd_, weights.col_range(0, cols), own(q.left), tile.keys,
                    {.prefetch = prefetch_hint(next.keys)});
      if (task_.queries || task_.keys) {
        multiply_tile(simd_, gradients.col_range(0, cols), own(dy.left), tile.values,
                      {.prefetch = prefetch_hint(next.values)});
        drop_weights(simd_, op_, t_.row_keys, span, block, keys.position, gradients);
      }
      simd_.softmax_backward(scores, logsumexp_ + block.first, delta_ + block.first, gradients.row(0));
      // sums += x^T * rows
      const auto add_to_keys = [&](const Tensor& sums, const Tensor& x, const Tensor& rows) {
        multiply_tile(simd_, sums.row_range(keys.row - tiles_[task_.first_key].row, block.keys),
                      paired(simd_, x.col_range(0, scores.count), type_, converted_.data), own(rows),
                      {.accumulate = true, .transposes_a = true});
      };
      if (task_.queries) {
        multiply_tile(simd_, own(d_queries_), rounded(simd_, gradients, type_, converted_.data),
                      tile.scaled_keys.row_range(0, block.keys),
                      {.accumulate = true, .prefetch = prefetch_hint(next.scaled_keys)});
      }
      if (task_.keys) add_to_keys(d_keys_, gradients, q.right);
      if (task_.values) {
        drop_weights(simd_, op_, t_.row_keys, span, block, keys.position, weights);
        add_to_keys(d_values_, weights, dy.right);
      }
      next = {};  // the first block has prefetched it
    });
  }

  // A tile of queries is cut into equal spans of about this many stacked rows at most, which stay in L2.
  static constexpr int64_t kSpanRows = 256;

  const AttentionOp& op_;
  const Args<AttentionBackwardOp>& t_;
  const Context& c_;
  const VectorKernels& simd_;
  const std::vector<Span>& tiles_;
  const BackwardTask& task_;
  const DType type_;
  const int64_t tokens_ = ceil_div(kTileKeys, ceil_div(kTileKeys* op_.heads.group(), kSpanRows));
  Tensor queries_, d_outputs_, d_queries_;  // a span's stacked rows
  Tensor d_keys_, d_values_;                // the task's keys
  Tensor weights_, gradients_, converted_;  // a block's scores
  float *logsumexp_ = nullptr,
        *delta_ = nullptr;  // by stacked row; delta is dy . y, the weights' mean gradient
  void* copies_[4] = {};    // for Stacked, in bf16
};

}  // namespace

int64_t workspace(const AttentionBackwardOp& op, const Args<AttentionBackwardOp>& t, const VectorKernels&) {
  return t.qkv.rows * (3 * op.forward.heads.key_value_width() + op.forward.heads.query) * 4;
}

void run(const AttentionBackwardOp& backward, const Args<AttentionBackwardOp>& t, Context& c) {
  const AttentionOp& op = backward.forward;
  const int64_t heads = op.heads.key_value;
  const std::vector<Span> tiles = spans_of(op.heads, 1, kTileKeys, t.offsets, {}, t.prompts);
  const BackwardSchedule schedule = schedule_backward(op, tiles, c.thread_count());
  if (schedule.packs_first) {
    c.for_each(std::ssize(tiles) * heads, [&](int64_t i, int thread) {
      pack_backward_tile(op, t, c, thread, tiles[i / heads], i % heads);
    });
  }
  for (const std::vector<BackwardTask>& round : schedule.rounds) {
    c.for_each(std::ssize(round), [&](int64_t index, int thread) {
      const BackwardTask& task = round[index];
      if (task.starts_sums && !schedule.packs_first) {
        for (int64_t key = task.first_key; key < task.end_key; ++key)
          pack_backward_tile(op, t, c, thread, tiles[key], task.head);
      }
      BackwardWorker(op, t, c, thread, tiles, task).run();
    });
  }
}

}  // namespace lathe::cpu
