#pragma once

#include <algorithm>

#include "backends/cpu/backend.h"

// Inner loops that compute nothing, and add what they would cost to a counter. Real sizes then run at once,
// and the same on every machine.
namespace lathe {

// Microseconds of a core that does 100 GFLOP/s, and reads 10 GB/s of weights. Only the proportions matter.
inline double counted_work = 0;

inline void count_products(int64_t m, int64_t n, int64_t k) {
  counted_work += static_cast<double>(m * n * k) / 5e4;
}
inline void count_moves(int64_t values) { counted_work += static_cast<double>(values) / 5e3; }
inline void count_exponentials(int64_t values) { counted_work += static_cast<double>(values) / 2e3; }

// With the shapes of AVX2's tiles if `lanes` is 8, and of AVX-512's if it is 16.
inline cpu::VectorKernels counted_kernels(int64_t lanes) {
  using namespace cpu;
  using In = const float*;
  using Out = float*;
  using Size = int64_t;
  VectorKernels k = *instruction_sets().back();
  k.lanes = lanes;
  k.panel_width = lanes == 16 ? 64 : 16;
  k.native_bf16 = lanes == 16;
  // Up to four rows take as long as reading the weight does.
  k.matmul = k.small_matmul = [](const MatmulArgs& p) {
    count_products(p.m > 0 ? std::max<Size>(p.m, 4) : 0, p.n, p.k);
  };
  k.dot_rows = [](In, Size, In, Size, Out, Size, Size m, Size n, Size depth, float) {
    count_products(m, n, depth);
  };
  k.add_outer_products = [](const OuterProductArgs& p) { count_products(p.m, p.n, p.k); };
  k.pack = [](const PackArgs& p) { count_moves(p.k * p.n); };
  k.transpose_panels = [](const PanelTransposeArgs& p) { count_moves(p.k * p.n / 2); };
  k.widen_panel = [](const void*, Size rows, Out) { count_moves(rows * 8); };
  k.transpose = [](const void*, Size, Size rows, Size cols, void*, Size) { count_moves(rows * cols); };
  k.transpose_to_bf16 =
      k.pair_rows = [](In, Size, Size rows, Size cols, void*, Size) { count_moves(rows * cols); };
  k.widen = [](const void*, DType, Size count, Out) { count_moves(count); };
  k.narrow_to_bf16 = [](In, Size count, void*) { count_moves(count); };
  k.add = [](In, In, Size count, Out) { count_moves(count); };
  k.scale = [](In, float, Size count, Out) { count_moves(count); };
  k.dot = [](In, In, Size count) { return count_moves(count), 0.0f; };
  k.rotate = [](In, In, float, Size half, Size, Size heads, Out) { count_moves(2 * half * heads); };
  k.activate = [](Activation, In, In, Size count, Out) { count_exponentials(count); };
  k.activate_to_bf16 = [](Activation, In, In, Size count, uint16_t*) { count_exponentials(count); };
  k.activate_backward = [](Activation, In, In, In, Size count, Out, Out) { count_exponentials(2 * count); };
  k.norm = [](const NormRow& row, In, In, Out) { count_moves(2 * row.width); };
  k.norm_to_bf16 = [](const NormRow& row, In, In, uint16_t*) { count_moves(2 * row.width); };
  k.norm_backward = [](const NormRow& row, In, In, In, Out, Out, Out) { count_moves(4 * row.width); };
  k.softmax_tile = [](const ScoreBlock& block, const SoftmaxRows&) {
    count_exponentials(block.rows * block.count);
  };
  k.softmax_backward = [](const ScoreBlock& block, In, In, Out) {
    count_exponentials(block.rows * block.count);
  };
  k.merge_softmax = [](const SoftmaxRows& part, Size rows, const SoftmaxRows&) {
    count_moves(rows * part.width);
  };
  k.largest = [](In, Size count) { return count_moves(count), 0.0f; };
  k.exponentiate = [](In, float, float, Size count, Out) { return count_exponentials(count), 1.0; };
  k.cross_entropy = [](Out, float, Size count, Size, In) { return count_exponentials(2 * count), 0.0f; };
  k.sum_rows = [](In, Size, const int32_t*, In, Size count, Size width, Out) { count_moves(count * width); };
  k.adamw = [](const AdamWStep&, Size count, Out, Out, Out, Out) { count_moves(8 * count); };
  return k;
}

}  // namespace lathe
