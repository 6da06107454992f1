#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/ops/kernels.h"

namespace lathe::cuda {
namespace {

template <class T>
__global__ void add_kernel(Packs packs, View<T> a, View<T> b, View<T> y) {
  pdl_release_and_wait();
  const Packs::Position p = packs.mine();
  if (p.count == 0) return;
  const Pack<T> left = load_pack(a.at(p.row, p.col), p.count);
  const Floats right = load(b.at(p.row, p.col), p.count);
  Floats sum = left.widened();
#pragma unroll
  for (int i = 0; i < kPack; ++i) sum[i] += right[i];
  store(y.at(p.row, p.col), p.count, sum);
}

template <class T>
__global__ void accumulate_kernel(Packs packs, View<T> x, View<float> total) {
  const Packs::Position p = packs.mine();
  if (p.count == 0) return;
  const Floats terms = load(x.at(p.row, p.col), p.count);
  Floats sum = load(total.at(p.row, p.col), p.count);
#pragma unroll
  for (int i = 0; i < kPack; ++i) sum[i] += terms[i];
  store(total.at(p.row, p.col), p.count, sum);
}

template <class T>
__global__ void dropout_kernel(Packs packs, Dropout dropout, View<T> x, View<uint32_t> row_keys, View<T> y) {
  const Packs::Position p = packs.mine();
  if (p.count == 0) return;
  const DropoutMask mask = dropout ? dropout.mask(row_keys[p.row]) : DropoutMask{};
  Floats values = load(x.at(p.row, p.col), p.count);
#pragma unroll
  for (int i = 0; i < kPack; ++i) values[i] *= dropout_factor(mask, p.col + i);
  store(y.at(p.row, p.col), p.count, values);
}

}  // namespace

void run(const AddOp&, const Args<AddOp>& t, Context& c) {
  const Packs packs(t.y.rows, t.y.cols);
  with_type(t.y.dtype,
            [&]<class T>(T) { launch(c, add_kernel<T>, packs.grid().with_pdl(), packs, t.a, t.b, t.y); });
}

void run(const AccumulateOp&, const Args<AccumulateOp>& t, Context& c) {
  const Packs packs(t.x.rows, t.x.cols);
  with_type(t.x.dtype,
            [&]<class T>(T) { launch(c, accumulate_kernel<T>, packs.grid(), packs, t.x, t.total); });
}

void run(const DropoutOp& op, const Args<DropoutOp>& t, Context& c) {
  const Packs packs(t.y.rows, t.y.cols);
  with_type(t.y.dtype, [&]<class T>(T) {
    launch(c, dropout_kernel<T>, packs.grid(), packs, op.dropout, t.x, t.row_keys, t.y);
  });
}

}  // namespace lathe::cuda
