#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/matmul/blocks.h"
#include "backends/cuda/ops/kernels.h"
#include "ops/fp8.h"
#include "quant/blocks.h"

namespace lathe::cuda {
namespace {

template <class From, class To>
__global__ void copy_kernel(Packs packs, View<From> from, View<To> to) {
  const Packs::Position p = packs.mine();
  if (p.count > 0) store(to.at(p.row, p.col), p.count, load(from.at(p.row, p.col), p.count));
}

}  // namespace

void copy_matrix(const Tensor& from, const Tensor& to, Context& c) {
  if (from.data == to.data) return;
  const Packs packs(to.rows, to.cols);
  with_type(from.dtype, [&]<class From>(From) {
    with_type(to.dtype,
              [&]<class To>(To) { launch(c, copy_kernel<From, To>, packs.grid(), packs, from, to); });
  });
}

// cuBLASLt reads plain weights transposed or not, so only FP8 has a layout of its own.
void run(const DeriveOp&, const Args<DeriveOp>& t, Context& c) {
  if (is_fp8(t.copy.dtype)) return run(Fp8CastOp{}, {t.weight, fp8_parts(t.copy)}, c);
  if (is_quantized(t.copy.dtype)) return encode_blocks(t.weight, t.copy, c);
  copy_matrix(t.weight, t.copy, c);
}

std::vector<int> built_architectures() {
  std::vector<int> architectures = architecture_list();
  for (int& architecture : architectures) architecture /= 10;
  return architectures;
}

int compiled_architecture() {
  void (*const kernel)(Packs, View<float>, View<float>) = copy_kernel<float, float>;
  cudaFuncAttributes attributes{};
  if (cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel)) == cudaSuccess)
    return attributes.ptxVersion;
  cudaGetLastError();
  return 0;
}

}  // namespace lathe::cuda
