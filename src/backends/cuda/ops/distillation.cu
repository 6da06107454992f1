#include <cfloat>

#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/matmul/blocks.h"
#include "backends/cuda/matmul/matmul.h"
#include "backends/cuda/ops/kernels.h"

namespace lathe::cuda {
namespace {

// Of a row that a block shares, by an online softmax.
struct BlockLogSoftmax {
  float row_max, sharpness, log_total;

  __device__ BlockLogSoftmax(const float* logits, int cols, float temperature) : sharpness(1 / temperature) {
    float own_max = -FLT_MAX, own_sum = 0;
    each_own_pack(cols, [&](int col, int count) {
      const Floats values = load(logits + col, count);
      float new_max = own_max;
#pragma unroll
      for (int i = 0; i < kPack; ++i) new_max = i < count ? fmaxf(new_max, values[i]) : new_max;
      own_sum *= __expf((own_max - new_max) * sharpness);
#pragma unroll
      for (int i = 0; i < kPack; ++i) own_sum += i < count ? __expf((values[i] - new_max) * sharpness) : 0;
      own_max = new_max;
    });
    row_max = block_reduce<Max>(own_max);
    log_total = logf(block_reduce(own_sum * __expf((own_max - row_max) * sharpness)));
  }

  __device__ float operator()(float logit) const { return (logit - row_max) * sharpness - log_total; }
};

// A token's term of the loss, and the loss's derivative in its log p, up to a multiple of p.
struct DivergenceTerm {
  float loss, slope;
};

__device__ inline DivergenceTerm divergence_term(float log_p, float log_q, float beta) {
  const float gap = log_q - log_p, p = __expf(log_p), q = __expf(log_q);
  if (beta == 0) return {q * gap, -q};
  if (beta == 1) return {-p * gap, -p * gap};
  // log(m / p), from the larger of p and q, so that nothing overflows.
  const float ratio = __expf(-fabsf(gap));
  const float mixed = fmaxf(gap, 0) + logf(gap > 0 ? (1 - beta) * ratio + beta : (1 - beta) + beta * ratio);
  const float of_student = (beta - 1) * p * mixed;
  return {beta * q * (gap - mixed) + of_student, of_student};
}

// A block for each row. With a `cap`, the logits are capped already, and the gradient is that of the uncapped
// ones.
template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    divergence_kernel(Divergence how, float cap, int cols, View<float> all_logits,
                      View<float> all_teacher_logits, View<float> scale, View<float> losses,
                      View<T> d_logits) {
  const float *logits = all_logits.at(blockIdx.x), *teacher_logits = all_teacher_logits.at(blockIdx.x);
  const BlockLogSoftmax log_p(logits, cols, how.temperature), log_q(teacher_logits, cols, how.temperature);
  float own_loss = 0, own_slope = 0;
  each_own_pack(cols, [&](int col, int count) {
    const Floats student = load(logits + col, count), teacher = load(teacher_logits + col, count);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const DivergenceTerm term = divergence_term(log_p(student[i]), log_q(teacher[i]), how.beta);
      own_loss += i < count ? term.loss : 0;
      own_slope += i < count ? term.slope : 0;
    }
  });
  const float loss = block_reduce(own_loss), total_slope = block_reduce(own_slope);
  if (thread_index() == 0) losses[blockIdx.x] = loss;
  if (!d_logits) return;
  const float factor = scale[blockIdx.x] / how.temperature, inverse_cap = cap > 0 ? 1 / cap : 0;
  each_own_pack(cols, [&](int col, int count) {
    Floats values = load(logits + col, count);
    const Floats teacher = load(teacher_logits + col, count);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const float own = log_p(values[i]), share = values[i] * inverse_cap;
      const float slope = divergence_term(own, log_q(teacher[i]), how.beta).slope;
      values[i] = (slope - __expf(own) * total_slope) * factor * (1 - share * share);
    }
    store(d_logits.at(blockIdx.x, col), count, values);
  });
}

// Logits stay in f32, as in the fused cross-entropy.
struct DistillationChunk {
  Tensor logits, teacher_logits, d_logits;
  void* dequantize_workspace;

  DistillationChunk(const Args<DistillationOp>& t, const Context& c, BumpAllocator& allocator)
      : dequantize_workspace(
            allocator.take(std::max(dequantize_workspace_bytes(t.weight, t.x.dtype, c.device),
                                    dequantize_workspace_bytes(t.teacher_weight, t.x.dtype, c.device)))) {
    const int64_t vocabulary = t.weight.rows, stride = padded_stride(vocabulary);
    const int64_t rows = logit_chunk_rows(t.x.rows, stride * (8 + size_of(t.x.dtype)), c.device);
    logits = allocator.take(rows, stride);
    teacher_logits = allocator.take(rows, stride);
    if (t.dx) d_logits = allocator.take(rows, stride, t.x.dtype);
    logits.cols = teacher_logits.cols = d_logits.cols = vocabulary;
  }
};

}  // namespace

int64_t workspace(const DistillationOp&, const Args<DistillationOp>& t, const Context& c) {
  BumpAllocator allocator;
  const DistillationChunk chunk(t, c, allocator);
  return allocator.used();
}

void run(const DistillationOp& op, const Args<DistillationOp>& t, Context& c) {
  BumpAllocator allocator(c.launch.workspace);
  const DistillationChunk chunk(t, c, allocator);
  const int64_t vocabulary = t.weight.rows;
  for (int64_t first = 0; first < t.x.rows; first += chunk.logits.rows) {
    const int64_t rows = std::min(chunk.logits.rows, t.x.rows - first);
    const Tensor x = t.x.row_range(first, rows), logits = chunk.logits.row_range(0, rows),
                 teacher_logits = chunk.teacher_logits.row_range(0, rows);
    const Tensor d_logits = t.dx ? chunk.d_logits.row_range(0, rows) : Tensor{};
    const auto project = [&](const Tensor& from, const Tensor& weight, float cap, const Tensor& to) {
      matmul({MatmulKind::forward, from, weight, to, Write::replace, chunk.dequantize_workspace}, c);
      if (cap > 0) run(SoftCapOp{cap}, {to, to}, c);
    };
    project(t.teacher_x.row_range(first, rows), t.teacher_weight, op.teacher_cap, teacher_logits);
    project(x, t.weight, op.logit_cap, logits);
    with_type(x.dtype, [&]<class T>(T) {
      launch(c, divergence_kernel<T>, Grid{.x = rows, .threads = threads_for_row(vocabulary)}, op.divergence,
             op.logit_cap, vocabulary, logits, teacher_logits,
             t.dx ? t.scale.row_range(first, rows) : Tensor{}, t.losses.row_range(first, rows), d_logits);
    });
    if (t.dx) {
      matmul({MatmulKind::dgrad, d_logits, t.backward_weight, t.dx.row_range(first, rows), Write::replace,
              chunk.dequantize_workspace},
             c);
    }
    if (t.d_weight) matmul({MatmulKind::wgrad, d_logits, x, t.d_weight, Write::add}, c);
  }
}

}  // namespace lathe::cuda
