#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/ops/kernels.h"

namespace lathe::cuda {
namespace {

// A block for each head, and a thread for each token in turn.
template <class T>
__global__ void sinks_backward_kernel(int64_t tokens, int width, View<float> sinks, View<T> y,
                                      View<float> logsumexp, View<T> dy, View<float> d_sinks) {
  const int64_t head = blockIdx.x;
  float sum = 0;
  for (int64_t row = thread_index(); row < tokens; row += thread_count()) {
    float delta = 0;
    for (int col = 0; col < width; col += kPack) {
      const Floats outputs = load(y.at(row, head * width + col), width - col),
                   gradients = load(dy.at(row, head * width + col), width - col);
#pragma unroll
      for (int i = 0; i < kPack; ++i) delta += outputs[i] * gradients[i];
    }
    sum += expf(sinks.data[head] - *logsumexp.at(row, head)) * delta;
  }
  sum = block_reduce(sum);
  if (thread_index() == 0) d_sinks.data[head] -= sum;
}

}  // namespace

void run(const SinksBackwardOp&, const Args<SinksBackwardOp>& t, Context& c) {
  with_type(t.y.dtype, [&]<class T>(T) {
    launch(c, sinks_backward_kernel<T>, {.x = t.sinks.cols}, t.y.rows, t.y.cols / t.sinks.cols, t.sinks, t.y,
           t.logsumexp, t.dy, t.d_sinks);
  });
}

}  // namespace lathe::cuda
