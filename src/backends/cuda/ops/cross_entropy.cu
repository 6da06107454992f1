#include <cfloat>

#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/matmul/blocks.h"
#include "backends/cuda/matmul/matmul.h"
#include "backends/cuda/ops/kernels.h"

namespace lathe::cuda {
namespace {

// A block for each row. Its first `kept` logits wait in shared memory for the second pass.
template <class T>
__global__ void __launch_bounds__(kMostThreads)
    cross_entropy_kernel(View<float> all_logits, int cols, int kept, View<int32_t> targets, View<float> scale,
                         View<float> losses, View<T> d_logits) {
  auto* kept_logits = reinterpret_cast<float*>(shared_memory());
  const float* logits = all_logits.at(blockIdx.x);
  const int target = targets[blockIdx.x];
  float own_peak = -FLT_MAX, own_sum = 0;
  each_own_pack(cols, [&](int col, int count) {
    const Floats values = load(logits + col, count);
    if (col < kept) store(kept_logits + col, kPack, values);
    float peak = own_peak;
#pragma unroll
    for (int i = 0; i < kPack; ++i) peak = i < count ? fmaxf(peak, values[i]) : peak;
    own_sum *= __expf(own_peak - peak);
#pragma unroll
    for (int i = 0; i < kPack; ++i) own_sum += i < count ? __expf(values[i] - peak) : 0;
    own_peak = peak;
  });
  const float peak = block_reduce<Largest>(own_peak), sum = block_reduce(own_sum * __expf(own_peak - peak));
  if (thread_index() == 0) losses[blockIdx.x] = logf(sum) + (peak - logits[target]);
  if (!d_logits) return;
  const float loss_scale = scale[0], share = 1 / sum;
  each_own_pack(cols, [&](int col, int count) {
    Floats values = col < kept ? load(kept_logits + col, kPack) : load(logits + col, count);
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      values[i] = loss_scale * (__expf(values[i] - peak) * share - (col + i == target ? 1.0f : 0.0f));
    store(d_logits.at(blockIdx.x, col), count, values);
  });
}

// Logits stay in f32: rounded to bf16, a logit near 20 would move its probability by up to 6%.
struct LogitChunk {
  Tensor logits, d_logits;
  Tensor product;  // before a RescaleOp. It is `logits` unless backward needs both
  void *room, *rescale_room = nullptr;

  LogitChunk(const Args<LinearCrossEntropyOp>& t, const Context& c, BumpAllocator& allocator)
      : room(allocator.take(room_for_blocks(t.weight, t.x.dtype, c.device))) {
    const int64_t vocabulary = t.weight.rows, stride = round_up(vocabulary, 64);
    // Each chunk reads and writes all of d_weight, which takes thousands of rows to hide behind the product.
    const int64_t affordable =
        c.device.memory_bytes / 24 / (stride * ((t.d_logit_scale ? 8 : 4) + size_of(t.x.dtype)));
    const int64_t rows = std::min(t.x.rows, std::clamp<int64_t>(affordable / 256 * 256, 256, 8192));
    product = logits = allocator.take(rows, stride);
    if (t.dx) d_logits = allocator.take(rows, stride, t.x.dtype);
    if (t.d_logit_scale) {
      product = allocator.take(rows, stride);
      rescale_room = allocator.take(workspace(RescaleBackwardOp{}, {.x = product}, c));
    }
    product.cols = logits.cols = d_logits.cols = vocabulary;
  }
};

}  // namespace

int64_t workspace(const LinearCrossEntropyOp&, const Args<LinearCrossEntropyOp>& t, const Context& c) {
  BumpAllocator allocator;
  const LogitChunk chunk(t, c, allocator);
  return allocator.used();
}

void run(const LinearCrossEntropyOp&, const Args<LinearCrossEntropyOp>& t, Context& c) {
  BumpAllocator allocator(c.launch.workspace);
  const LogitChunk chunk(t, c, allocator);
  const int64_t vocabulary = t.weight.rows;
  const int64_t kept =
      t.dx ? kPack * std::min(ceil_div(vocabulary, kPack), c.device.shared_bytes / 4 / kPack) : 0;
  for (int64_t first = 0; first < t.x.rows; first += chunk.logits.rows) {
    const int64_t rows = std::min(chunk.logits.rows, t.x.rows - first);
    const Tensor x = t.x.row_range(first, rows), logits = chunk.logits.row_range(0, rows);
    const Tensor d_logits = t.dx ? chunk.d_logits.row_range(0, rows) : Tensor{};
    const Tensor product = chunk.product.row_range(0, rows);
    multiply({Flow::forward, x, t.weight, product, Write::replace, chunk.room}, c);
    if (t.logit_scale) run(RescaleOp{}, {product, t.logit_scale, t.logit_bias, logits}, c);
    const Grid grid{.x = rows, .threads = threads_for_row(vocabulary), .shared_bytes = 4 * kept};
    with_type(x.dtype, [&]<class T>(T) {
      launch(c, cross_entropy_kernel<T>, grid, logits, vocabulary, kept, t.targets.row_range(first, rows),
             t.scale, t.losses.row_range(first, rows), d_logits);
    });
    if (t.d_logit_scale) {
      rescale_backward(
          {product, t.logit_scale, t.logit_bias, d_logits, d_logits, t.d_logit_scale, t.d_logit_bias},
          chunk.rescale_room, c);
    }
    if (t.dx)
      multiply({Flow::to_input, d_logits, t.backward_weight, t.dx.row_range(first, rows), Write::replace,
                chunk.room},
               c);
    if (t.d_weight) multiply({Flow::to_weight, d_logits, x, t.d_weight, Write::add}, c);
  }
}

}  // namespace lathe::cuda
