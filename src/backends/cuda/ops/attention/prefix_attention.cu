#include <bit>

#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/ops/kernels.h"

// A prompt has about ten keys, too few for the tensor cores' tiles. So a few lanes take each query by itself,
// each with one pack of its head in registers.
namespace lathe::cuda {
namespace {

constexpr int kPromptThreads = 4 * kWarp;
// A thread sums the gradients of this many of a prompt's vectors, over this many tokens.
constexpr int kKeysAtOnce = 10, kTokensAtOnce = 128;

// How a launch divides the queries among its threads.
struct PromptShape {
  int query_heads, group, width, length;
  int key_column, value_column;
  int lanes;  // for each query: a power of two
  int64_t queries;
  float scale;

  PromptShape(const PrefixAttentionOp& op, int64_t rows, int64_t length)
      : query_heads(static_cast<int>(op.heads.query)),
        group(static_cast<int>(op.heads.group())),
        width(static_cast<int>(op.heads.width)),
        length(static_cast<int>(length)),
        key_column(static_cast<int>(op.heads.key_column(0))),
        value_column(static_cast<int>(op.heads.value_column(0))),
        lanes(static_cast<int>(std::bit_ceil(static_cast<unsigned>(ceil_div(width, kPack))))),
        queries(rows * query_heads),
        scale(op.scale) {
    require_at_most(width, int64_t{kWarp} * kPack, "columns in a head");
    require_at_most(queries * lanes, UINT32_MAX - kMaxThreads, "packs of queries at once");
  }
  Grid grid() const { return {.x = ceil_div(queries * lanes, kPromptThreads), .threads = kPromptThreads}; }
};

// One lane's pack of a query. Lanes past the end hold no elements, but stay for the shuffles.
template <class T>
struct PromptedQuery {
  int64_t row;
  int head, column, count, lanes;
  bool is_first_lane;
  View<T> keys, values;

  __device__ PromptedQuery(const PromptShape& shape, View<T> prefix)
      : lanes(shape.lanes), keys(prefix), values(prefix) {
    const uint32_t thread = blockIdx.x * blockDim.x + threadIdx.x, index = thread / lanes;
    const int offset = static_cast<int>(thread % lanes) * kPack;
    const bool live = index < shape.queries;
    row = index / shape.query_heads;
    head = static_cast<int>(index % shape.query_heads);
    column = head * shape.width + offset;
    count = live ? shape.width - offset : 0;
    is_first_lane = live && offset == 0;
    keys.data += shape.key_column + head / shape.group * shape.width + offset;
    values.data += shape.value_column + head / shape.group * shape.width + offset;
  }

  __device__ Floats own(View<T> wide) const { return load(wide.at(row, column), count); }
  __device__ Floats key(int index) const { return load(keys.at(index), count); }
  __device__ Floats value(int index) const { return load(values.at(index), count); }

  // Over the whole head. All of its lanes get the same bits.
  __device__ float dot(const Floats& a, const Floats& b) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kPack; ++i) sum += a[i] * b[i];
    for (int step = lanes / 2; step > 0; step /= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
    return sum;
  }

  // wide = before + factor * terms, in this lane's columns.
  __device__ void store_sum(View<T> wide, Floats before, float factor, const Floats& terms) const {
#pragma unroll
    for (int i = 0; i < kPack; ++i) before[i] += factor * terms[i];
    store(wide.at(row, column), count, before);
  }
};

// A softmax over scores that come one at a time. A weighted sum follows it as sum * kept + weight * term.
struct PromptSoftmax {
  float largest = -INFINITY, total = 0;
  float kept = 0, weight = 0;

  __device__ void add(float score) {
    const float next = fmaxf(largest, score);
    kept = __expf(largest - next);
    weight = __expf(score - next);
    total = total * kept + weight;
    largest = next;
  }
};

template <class T>
__global__ void __launch_bounds__(kPromptThreads)
    prefix_attention_kernel(PromptShape shape, View<T> qkv, View<T> prefix, View<float> gate,
                            View<T> attended, View<T> y) {
  pdl_release_and_wait();
  const PromptedQuery<T> query(shape, prefix);
  const Floats q = query.own(qkv), before = query.own(attended);
  PromptSoftmax softmax;
  Floats sum;
  for (int key = 0; key < shape.length; ++key) {
    const Floats value = query.value(key);
    softmax.add(shape.scale * query.dot(q, query.key(key)));
#pragma unroll
    for (int i = 0; i < kPack; ++i) sum[i] = sum[i] * softmax.kept + softmax.weight * value[i];
  }
  query.store_sum(y, before, *gate.at(0, query.head) / softmax.total, sum);
}

// Adds to the queries' gradient. It leaves each query's gated weights and the gradients of its dot products,
// [rows, heads * length], and its term of the gate's gradient.
template <class T>
__global__ void __launch_bounds__(kPromptThreads)
    prefix_query_kernel(PromptShape shape, View<T> qkv, View<T> prefix, View<float> gates, View<T> dy,
                        View<T> d_qkv, View<float> weights, View<float> gradients, View<float> gate_terms) {
  const PromptedQuery<T> query(shape, prefix);
  const Floats q = query.own(qkv), upstream = query.own(dy);
  PromptSoftmax softmax;
  float delta = 0;
  for (int key = 0; key < shape.length; ++key) {
    softmax.add(shape.scale * query.dot(q, query.key(key)));
    delta = delta * softmax.kept + softmax.weight * query.dot(upstream, query.value(key));
  }
  delta /= softmax.total;
  if (query.is_first_lane) *gate_terms.at(query.row, query.head) = delta;
  const float gate = *gates.at(0, query.head) / softmax.total;
  Floats d_query;
  for (int key = 0; key < shape.length; ++key) {
    const Floats k = query.key(key);
    const float weight = gate * __expf(shape.scale * query.dot(q, k) - softmax.largest);
    const float gradient = shape.scale * weight * (query.dot(upstream, query.value(key)) - delta);
#pragma unroll
    for (int i = 0; i < kPack; ++i) d_query[i] += gradient * k[i];
    if (query.is_first_lane) {
      *weights.at(query.row, query.head * shape.length + key) = weight;
      *gradients.at(query.row, query.head * shape.length + key) = gradient;
    }
  }
  if (d_qkv) query.store_sum(d_qkv, query.own(d_qkv), 1, d_query);
}

// A thread for each pack of each head of the prefix, whose queries get zeros. partials: [chunks of tokens,
// length * total width].
template <class T>
__global__ void __launch_bounds__(kPromptThreads)
    prefix_gradient_kernel(PromptShape shape, int64_t rows, int total_width, View<T> qkv, View<T> dy,
                           View<float> weights, View<float> gradients, View<float> partials) {
  const int thread = static_cast<int>(blockIdx.y) * kPromptThreads + thread_index();
  const int head_column = thread / shape.lanes * shape.width, offset = thread % shape.lanes * kPack;
  const int count = shape.width - offset, first_key = static_cast<int>(blockIdx.z) * kKeysAtOnce;
  if (head_column >= total_width || count <= 0) return;
  const bool is_value = head_column >= shape.value_column;
  const View<T> wide = is_value ? dy : qkv;
  const View<float> factors = is_value ? weights : gradients;
  const int own_head = (head_column - (is_value ? shape.value_column : shape.key_column)) / shape.width;
  const int64_t first_row = int64_t{blockIdx.x} * kTokensAtOnce;
  const int keys = shape.length - first_key;
  Floats sums[kKeysAtOnce];
  for (int head = own_head * shape.group; own_head >= 0 && head < (own_head + 1) * shape.group; ++head) {
    for (int64_t row = first_row; row < first_row + kTokensAtOnce && row < rows; ++row) {
      const Floats values = load(wide.at(row, head * shape.width + offset), count);
      const float* of_keys = factors.at(row, head * shape.length + first_key);
#pragma unroll
      for (int k = 0; k < kKeysAtOnce; ++k) {
        const float factor = k < keys ? of_keys[k] : 0;
#pragma unroll
        for (int i = 0; i < kPack; ++i) sums[k][i] += factor * values[i];
      }
    }
  }
#pragma unroll
  for (int k = 0; k < kKeysAtOnce; ++k) {
    if (k < keys)
      store(partials.at(blockIdx.x, int64_t{first_key + k} * total_width + head_column + offset), count,
            sums[k]);
  }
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
  const PromptShape shape(op, t.y.rows, t.prefix.rows);
  with_type(t.y.dtype, [&]<class T>(T) {
    launch(c, prefix_attention_kernel<T>, shape.grid().with_pdl(), shape, t.qkv, t.prefix, t.gate, t.attended,
           t.y);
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
  const PromptShape shape(op.forward, t.dy.rows, t.prefix.rows);
  const int64_t total_width = op.forward.heads.total_width();
  copy_matrix(t.d_earlier, t.d_qkv, c);
  const Grid columns{.x = w.prefix_partials.rows,
                     .y = ceil_div(total_width / shape.width * shape.lanes, kPromptThreads),
                     .z = ceil_div(shape.length, kKeysAtOnce),
                     .threads = kPromptThreads};
  with_type(t.dy.dtype, [&]<class T>(T) {
    launch(c, prefix_query_kernel<T>, shape.grid(), shape, t.qkv, t.prefix, t.gate, t.dy, t.d_qkv, w.weights,
           w.gradients, w.gate_terms);
    launch(c, prefix_gradient_kernel<T>, columns, shape, t.dy.rows, total_width, t.qkv, t.dy, w.weights,
           w.gradients, w.prefix_partials);
  });
  sum_partials(w.prefix_partials, t.d_prefix, Write::replace, c);
  add_row_sum(w.gate_terms, w.gate_partials, t.d_gate, c);
}

}  // namespace lathe::cuda
