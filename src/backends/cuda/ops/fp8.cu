#include "backends/cuda/ops/fp8.cuh"
#include "backends/cuda/ops/kernels.h"

namespace lathe::cuda {

Caster::Caster(const Tensor& shape, const Fp8<Tensor>& y, Context& c, int parts)
    : to_{y.cast,       y.transposed, y.scale.row(0),
          format_of(y), shape.rows,   static_cast<int>(shape.cols / parts),
          parts},
      c_(c) {
  if (shape.cols % kFp8Multiple != 0 || !has_aligned_rows(shape) || !has_aligned_rows(y.transposed))
    throw Error("a cast to FP8 needs aligned rows, and a width that is a multiple of 16");
  check(cudaMemsetAsync(amax(), 0, sizeof(uint32_t), c.stream), "zeroing memory");
  c.after_own_kernel = false;
}

void Caster::cast_stored(const Tensor& x) const {
  Caster whole = *this;
  whole.to_.cols = static_cast<int>(x.cols);
  whole.to_.parts = 1;
  with_type(x.dtype, [&]<class T>(T) { whole.cast(StoredSource<T>{x}); });
}

void run(const Fp8CastOp&, const Args<Fp8CastOp>& t, Context& c) {
  const Caster caster(t.x, t.y, c);
  with_type(t.x.dtype, [&]<class T>(T) { caster.find_amax(StoredSource<T>{t.x}); });
  caster.cast_stored(t.x);
}

}  // namespace lathe::cuda
