#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/ops/kernels.h"

// A prompt has about ten keys, too few for the tensor cores' tiles, so a warp takes each query by itself.
namespace lathe::cuda {
namespace {

constexpr int kPromptWarps = 4;
constexpr int kLongestPrompt = 1024;
// A thread sums the gradients of this many of a prompt's vectors, over this many tokens.
constexpr int kKeysAtOnce = 16, kTokensAtOnce = 128;

// One warp's query. Those past the end repeat the last, so that no lane exits early, and store nothing.
template <class T>
struct PromptedQuery {
  int64_t row, head, column;
  int width, length;
  bool live;
  View<T> keys, values;

  __device__ PromptedQuery(const Heads& heads, int64_t rows, int length, View<T> prefix)
      : width(static_cast<int>(heads.width)), length(length), keys(prefix), values(prefix) {
    const int64_t index = int64_t{blockIdx.x} * kPromptWarps + warp_index();
    live = index < rows * heads.query;
    row = live ? index / heads.query : rows - 1;
    head = index % heads.query;
    column = head * width;
    keys.data += heads.key_column(head / heads.group());
    values.data += heads.value_column(head / heads.group());
  }

  // results[key] = scale * dot(this head's part of `wide`, vectors[key]).
  __device__ void dot(View<T> wide, View<T> vectors, float scale, float* results) const {
    for (int key = 0; key < length; ++key) {
      float sum = 0;
      for (int d = lane_index(); d < width; d += kWarp)
        sum += widen(*wide.at(row, column + d)) * widen(*vectors.at(key, d));
      sum = warp_reduce(sum);
      if (lane_index() == 0) results[key] = scale * sum;
    }
    __syncwarp();
  }

  __device__ void attention_weights(View<T> qkv, float scale, float* weights) const {
    dot(qkv, keys, scale, weights);
    float row_max = -INFINITY, sum = 0;
    for (int key = lane_index(); key < length; key += kWarp) row_max = fmaxf(row_max, weights[key]);
    row_max = warp_reduce<Max>(row_max);
    for (int key = lane_index(); key < length; key += kWarp)
      sum += weights[key] = __expf(weights[key] - row_max);
    sum = warp_reduce(sum);
    for (int key = lane_index(); key < length; key += kWarp) weights[key] /= sum;
    __syncwarp();
  }

  // to = from + factor * weights * vectors, in this head's columns.
  __device__ void add_weighted_sum(View<T> from, float factor, const float* weights, View<T> vectors,
                                   View<T> to) const {
    for (int d = lane_index(); d < width && live; d += kWarp) {
      float sum = 0;
      for (int key = 0; key < length; ++key) sum += weights[key] * widen(*vectors.at(key, d));
      *to.at(row, column + d) = narrow<T>(widen(*from.at(row, column + d)) + factor * sum);
    }
  }
};

template <class T>
__global__ void prefix_attention_kernel(PrefixAttentionOp op, int64_t rows, int length, View<T> qkv,
                                        View<T> prefix, View<float> gate, View<T> attended, View<T> y) {
  pdl_release_and_wait();
  const PromptedQuery<T> query(op.heads, rows, length, prefix);
  float* weights = reinterpret_cast<float*>(shared_memory()) + warp_index() * length;
  query.attention_weights(qkv, op.scale, weights);
  query.add_weighted_sum(attended, *gate.at(0, query.head), weights, query.values, y);
}

// Adds to the queries' gradient. It leaves each query's gated weights and the gradients of its dot products,
// [rows, heads * length], and its term of the gate's gradient.
template <class T>
__global__ void prefix_query_kernel(PrefixAttentionOp op, int64_t rows, int length, View<T> qkv,
                                    View<T> prefix, View<float> gates, View<T> dy, View<T> d_qkv,
                                    View<float> all_weights, View<float> all_gradients,
                                    View<float> gate_terms) {
  const PromptedQuery<T> query(op.heads, rows, length, prefix);
  float *weights = reinterpret_cast<float*>(shared_memory()) + 2 * warp_index() * length,
        *gradients = weights + length;
  query.attention_weights(qkv, op.scale, weights);
  query.dot(dy, query.values, 1, gradients);
  float delta = 0;
  for (int key = lane_index(); key < length; key += kWarp) delta += weights[key] * gradients[key];
  delta = warp_reduce(delta);
  for (int key = lane_index(); key < length && query.live; key += kWarp) {
    const float weight = *gates.at(0, query.head) * weights[key];
    *all_weights.at(query.row, query.head * length + key) = weight;
    *all_gradients.at(query.row, query.head * length + key) = gradients[key] =
        op.scale * weight * (gradients[key] - delta);
  }
  __syncwarp();
  if (query.live && lane_index() == 0) *gate_terms.at(query.row, query.head) = delta;
  if (d_qkv) query.add_weighted_sum(d_qkv, 1, gradients, query.keys, d_qkv);
}

// A thread for each column of the prefix. partials: [chunks of tokens, length * total width].
template <class T>
__global__ void prefix_gradient_kernel(Heads heads, int64_t rows, int length, View<T> qkv, View<T> dy,
                                       View<float> weights, View<float> gradients, View<float> partials) {
  const int64_t col = int64_t{blockIdx.y} * thread_count() + thread_index();
  if (col >= heads.total_width()) return;
  const int first_key = static_cast<int>(blockIdx.z) * kKeysAtOnce;
  const bool is_value = col >= heads.value_column(0);
  const View<T> wide = is_value ? dy : qkv;
  const View<float> factors = is_value ? weights : gradients;
  const int64_t offset = col - (is_value ? heads.value_column(0) : heads.key_column(0)),
                first_row = int64_t{blockIdx.x} * kTokensAtOnce;
  const int64_t group = offset < 0 ? 0 : heads.group(), first_head = offset / heads.width * group,
                d = offset % heads.width;
  float sums[kKeysAtOnce] = {};
  for (int64_t row = first_row; row < first_row + kTokensAtOnce && row < rows; ++row) {
    for (int64_t head = first_head; head < first_head + group; ++head) {
      const float value = widen(*wide.at(row, head * heads.width + d));
      const float* factor = factors.at(row, head * length + first_key);
#pragma unroll
      for (int k = 0; k < kKeysAtOnce; ++k) sums[k] += first_key + k < length ? factor[k] * value : 0;
    }
  }
#pragma unroll
  for (int k = 0; k < kKeysAtOnce; ++k) {
    if (first_key + k < length)
      *partials.at(blockIdx.x, (first_key + k) * heads.total_width() + col) = sums[k];
  }
}

// Each warp has `arrays` of a float for each key.
Grid prompt_grid(const Heads& heads, int64_t rows, int64_t length, int64_t arrays) {
  require_at_most(length, kLongestPrompt, "vectors in an adapter's prompt");
  return {.x = ceil_div(rows * heads.query, kPromptWarps),
          .threads = kPromptWarps * kWarp,
          .shared_bytes = kPromptWarps * arrays * length * 4};
}

struct PromptWorkspace {
  Tensor weights, gradients, gate_terms, gate_partials, prefix_partials;

  PromptWorkspace(const Args<PrefixAttentionBackwardOp>& t, BumpAllocator& allocator)
      : weights(allocator.take(t.dy.rows, t.gate.cols * t.prefix.rows)),
        gradients(allocator.take(weights.rows, weights.cols)),
        gate_terms(allocator.take(t.dy.rows, t.gate.cols)),
        gate_partials(allocator.take(row_sum_parts(t.dy.rows), t.gate.cols)),
        prefix_partials(allocator.take(ceil_div(t.dy.rows, kTokensAtOnce), t.prefix.size())) {}
};

}  // namespace

void run(const PrefixAttentionOp& op, const Args<PrefixAttentionOp>& t, Context& c) {
  with_type(t.y.dtype, [&]<class T>(T) {
    launch(c, prefix_attention_kernel<T>, prompt_grid(op.heads, t.y.rows, t.prefix.rows, 1).with_pdl(), op,
           t.y.rows, t.prefix.rows, t.qkv, t.prefix, t.gate, t.attended, t.y);
  });
}

int64_t workspace(const PrefixAttentionBackwardOp&, const Args<PrefixAttentionBackwardOp>& t,
                  const Context&) {
  BumpAllocator allocator;
  const PromptWorkspace parts(t, allocator);
  return allocator.used();
}

void run(const PrefixAttentionBackwardOp& op, const Args<PrefixAttentionBackwardOp>& t, Context& c) {
  BumpAllocator allocator(c.launch.workspace);
  const PromptWorkspace w(t, allocator);
  const Heads& heads = op.forward.heads;
  const int64_t rows = t.dy.rows, length = t.prefix.rows;
  copy_matrix(t.d_earlier, t.d_qkv, c);
  const Grid columns{.x = w.prefix_partials.rows,
                     .y = ceil_div(heads.total_width(), Grid{}.threads),
                     .z = ceil_div(length, kKeysAtOnce)};
  with_type(t.dy.dtype, [&]<class T>(T) {
    launch(c, prefix_query_kernel<T>, prompt_grid(heads, rows, length, 2), op.forward, rows, length, t.qkv,
           t.prefix, t.gate, t.dy, t.d_qkv, w.weights, w.gradients, w.gate_terms);
    launch(c, prefix_gradient_kernel<T>, columns, heads, rows, length, t.qkv, t.dy, w.weights, w.gradients,
           w.prefix_partials);
  });
  sum_partials(w.prefix_partials, t.d_prefix, Write::replace, c);
  add_row_sum(w.gate_terms, w.gate_partials, t.d_gate, c);
}

}  // namespace lathe::cuda
