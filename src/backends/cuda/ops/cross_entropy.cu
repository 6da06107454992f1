#include <cfloat>

#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/matmul/blocks.h"
#include "backends/cuda/matmul/matmul.h"
#include "backends/cuda/ops/kernels.h"

namespace lathe::cuda {
namespace {

// A block for each row, with an online softmax. The first `kept` logits are cached in shared memory for the
// second pass. With a `cap`, the logits are capped already, and the gradient is that of the uncapped ones.
// `sharpness` is 1 over the temperature.
template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    cross_entropy_kernel(View<float> all_logits, int cols, int kept, float cap, float sharpness,
                         View<int32_t> targets, View<float> scale, View<float> losses, View<T> d_logits) {
  auto* kept_logits = reinterpret_cast<float*>(shared_memory());
  const float* logits = all_logits.at(blockIdx.x);
  const int target = targets[blockIdx.x];
  float own_max = -FLT_MAX, own_sum = 0;
  each_own_pack(cols, [&](int col, int count) {
    const Floats values = load(logits + col, count);
    if (col < kept) store(kept_logits + col, kPack, values);
    float row_max = own_max;
#pragma unroll
    for (int i = 0; i < kPack; ++i) row_max = i < count ? fmaxf(row_max, values[i]) : row_max;
    own_sum *= __expf((own_max - row_max) * sharpness);
#pragma unroll
    for (int i = 0; i < kPack; ++i) own_sum += i < count ? __expf((values[i] - row_max) * sharpness) : 0;
    own_max = row_max;
  });
  const float row_max = block_reduce<Max>(own_max),
              sum = block_reduce(own_sum * __expf((own_max - row_max) * sharpness));
  if (thread_index() == 0) losses[blockIdx.x] = logf(sum) + (row_max - logits[target]) * sharpness;
  if (!d_logits) return;
  const float loss_scale = scale[blockIdx.x] * sharpness, inverse_sum = 1 / sum, inverse_cap = 1 / cap;
  each_own_pack(cols, [&](int col, int count) {
    Floats values = col < kept ? load(kept_logits + col, kPack) : load(logits + col, count);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const float share = cap > 0 ? values[i] * inverse_cap : 0, slope = 1 - share * share;
      values[i] =
          loss_scale * slope *
          (__expf((values[i] - row_max) * sharpness) * inverse_sum - (col + i == target ? 1.0f : 0.0f));
    }
    store(d_logits.at(blockIdx.x, col), count, values);
  });
}

// Logits stay in f32: rounded to bf16, a logit near 20 would move its probability by up to 6%.
struct LogitChunk {
  Tensor logits, d_logits;
  Tensor raw_logits;  // before a RescaleOp. It is `logits` unless backward needs both
  void *dequantize_workspace, *rescale_workspace = nullptr;

  LogitChunk(const Args<LinearCrossEntropyOp>& t, const Context& c, BumpAllocator& allocator)
      : dequantize_workspace(allocator.take(dequantize_workspace_bytes(t.weight, t.x.dtype, c.device))) {
    const int64_t vocabulary = t.weight.rows, stride = padded_stride(vocabulary);
    const int64_t rows =
        logit_chunk_rows(t.x.rows, stride * ((t.d_logit_scale ? 8 : 4) + size_of(t.x.dtype)), c.device);
    raw_logits = logits = allocator.take(rows, stride);
    if (t.dx) d_logits = allocator.take(rows, stride, t.x.dtype);
    if (t.d_logit_scale) {
      raw_logits = allocator.take(rows, stride);
      rescale_workspace = allocator.take(workspace(RescaleBackwardOp{}, {.x = raw_logits}, c));
    }
    raw_logits.cols = logits.cols = d_logits.cols = vocabulary;
  }
};

}  // namespace

int64_t workspace(const LinearCrossEntropyOp&, const Args<LinearCrossEntropyOp>& t, const Context& c) {
  BumpAllocator allocator;
  const LogitChunk chunk(t, c, allocator);
  return allocator.used();
}

void run(const LinearCrossEntropyOp& op, const Args<LinearCrossEntropyOp>& t, Context& c) {
  BumpAllocator allocator(c.launch.workspace);
  const LogitChunk chunk(t, c, allocator);
  const int64_t vocabulary = t.weight.rows;
  const int64_t kept =
      t.dx ? kPack * std::min(ceil_div(vocabulary, kPack), c.device.shared_bytes / 4 / kPack) : 0;
  for (int64_t first = 0; first < t.x.rows; first += chunk.logits.rows) {
    const int64_t rows = std::min(chunk.logits.rows, t.x.rows - first);
    const Tensor x = t.x.row_range(first, rows), logits = chunk.logits.row_range(0, rows);
    const Tensor d_logits = t.dx ? chunk.d_logits.row_range(0, rows) : Tensor{};
    const Tensor raw_logits = chunk.raw_logits.row_range(0, rows);
    matmul({MatmulKind::forward, x, t.weight, raw_logits, Write::replace, chunk.dequantize_workspace}, c);
    if (t.logit_scale) run(RescaleOp{}, {raw_logits, t.logit_scale, t.logit_bias, logits}, c);
    if (op.logit_cap > 0) run(SoftCapOp{op.logit_cap}, {logits, logits}, c);
    const Grid grid{.x = rows, .threads = threads_for_row(vocabulary), .shared_bytes = 4 * kept};
    with_type(x.dtype, [&]<class T>(T) {
      launch(c, cross_entropy_kernel<T>, grid, logits, vocabulary, kept, op.logit_cap, 1 / op.temperature,
             t.targets.row_range(first, rows), t.dx ? t.scale.row_range(first, rows) : Tensor{},
             t.losses.row_range(first, rows), d_logits);
    });
    if (t.d_logit_scale) {
      rescale_backward(
          {raw_logits, t.logit_scale, t.logit_bias, d_logits, d_logits, t.d_logit_scale, t.d_logit_bias},
          chunk.rescale_workspace, c);
    }
    if (t.dx)
      matmul({MatmulKind::dgrad, d_logits, t.backward_weight, t.dx.row_range(first, rows), Write::replace,
              chunk.dequantize_workspace},
             c);
    if (t.d_weight) matmul({MatmulKind::wgrad, d_logits, x, t.d_weight, Write::add}, c);
  }
}

}  // namespace lathe::cuda
