#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/ops/kernels.h"

namespace lathe::cuda {
namespace {

// Its partial sums are then a twelfth of the bytes that a 16-bit backward pass moves.
constexpr int kRescaledRows = 32;

template <class T>
__global__ void rescale_kernel(Packs packs, View<T> x, View<float> scale, View<float> bias, View<T> y) {
  pdl_release_and_wait();
  const Packs::Position p = packs.mine();
  if (p.count == 0) return;
  const Pack<T> inputs = load_pack(x.at(p.row, p.col), p.count);
  const Floats scales = load(scale.at(0, p.col), p.count), biases = load(bias.at(0, p.col), p.count);
  Floats values = inputs.widened();
#pragma unroll
  for (int i = 0; i < kPack; ++i) values[i] = scales[i] * (values[i] + biases[i]);
  store(y.at(p.row, p.col), p.count, values);
}

// A thread takes one pack of kRescaledRows rows. `parts` has a row for each such chunk.
template <class X, class T>
__global__ void rescale_backward_kernel(Packs parts, int64_t rows, View<X> x, View<float> scale,
                                        View<float> bias, View<T> dy, View<T> dx, View<float> scale_sums,
                                        View<float> bias_sums) {
  const Packs::Position p = parts.mine();
  if (p.count == 0) return;
  const Floats scales = load(scale.at(0, p.col), p.count), biases = load(bias.at(0, p.col), p.count);
  Floats d_scale, d_bias;
  for (int64_t row = p.row * kRescaledRows; row < (p.row + 1) * kRescaledRows && row < rows; ++row) {
    const Pack<X> stored = load_pack(x.at(row, p.col), p.count);
    Floats gradients = load(dy.at(row, p.col), p.count);
    const Floats inputs = stored.widened();
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      d_scale[i] += gradients[i] * (inputs[i] + biases[i]);
      d_bias[i] += gradients[i] *= scales[i];
    }
    store(dx.at(row, p.col), p.count, gradients);
  }
  store(scale_sums.at(p.row, p.col), p.count, d_scale);
  store(bias_sums.at(p.row, p.col), p.count, d_bias);
}

}  // namespace

void run(const RescaleOp&, const Args<RescaleOp>& t, Context& c) {
  const Packs packs(t.y.rows, t.y.cols);
  with_type(t.y.dtype, [&]<class T>(T) {
    launch(c, rescale_kernel<T>, packs.grid().with_pdl(), packs, t.x, t.scale, t.bias, t.y);
  });
}

int64_t workspace(const RescaleBackwardOp&, const Args<RescaleBackwardOp>& t, const Context&) {
  return 2 * ceil_div(t.x.rows, kRescaledRows) * t.x.cols * 4;
}

void rescale_backward(const Args<RescaleBackwardOp>& t, void* workspace, Context& c) {
  const Packs parts(ceil_div(t.x.rows, kRescaledRows), t.x.cols);
  const Tensor sums = Tensor::dense(workspace, 2 * parts.rows, parts.cols),
               scale_sums = sums.row_range(0, parts.rows), bias_sums = sums.row_range(parts.rows, parts.rows);
  with_type(t.dy.dtype, [&]<class T>(T) {
    const auto start = [&](auto kernel) {
      launch(c, kernel, parts.grid(), parts, t.x.rows, t.x, t.scale, t.bias, t.dy, t.dx, scale_sums,
             bias_sums);
    };
    t.x.dtype == DType::f32 ? start(rescale_backward_kernel<float, T>) : start(rescale_backward_kernel<T, T>);
  });
  sum_partials(scale_sums, t.d_scale, Write::add, c);
  sum_partials(bias_sums, t.d_bias, Write::add, c);
}

void run(const RescaleBackwardOp&, const Args<RescaleBackwardOp>& t, Context& c) {
  rescale_backward(t, c.launch.workspace, c);
}

}  // namespace lathe::cuda
