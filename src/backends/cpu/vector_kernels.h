#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "ops/nn/activation.h"
#include "ops/nn/dropout.h"

// The innermost loops, which exist once for each instruction set. They run on one thread and take raw
// pointers. Strides count elements unless they say otherwise.
namespace lathe::cpu {

// A matmul's B operand is packed into panels of VectorKernels::panel_width columns. A panel is a sequence of
// steps, each holding one row of it, or two for bf16.
enum class PanelFormat : uint8_t {
  f32,
  f16,
  bf16,      // each column's two rows share a 32-bit word; widened in registers
  bf16_dot,  // the same, and A is in bf16 too, with its rows zero-padded to an even length
};

// Panels that the thread will multiply by next, to be prefetched in the meantime.
struct PrefetchHint {
  const void* first = nullptr;
  int64_t stride = 0, bytes = 0;  // from one panel to the next, and to prefetch of each
};

// c[m, n] = a[m, k] * b[k, n], or += with `accumulate`. Each element is summed in order of k, so its bits do
// not depend on the other rows or columns. An f32 or bf16 `b` may be any row-major matrix of words; others
// are whole panels.
struct MatmulArgs {
  const void* a;
  int64_t a_row, a_step;  // in 32-bit words
  const void* b;
  int64_t b_step, b_panel;  // in bytes
  float* c;
  int64_t c_row;
  int64_t m, n, k;
  bool accumulate = false;
  PanelFormat format = PanelFormat::f32;
  PrefetchHint prefetch;
};

// c[m, n] += a[k, m]^T * b[k, n], for a small m and k. `b` is f32 or bf16, and its next k rows are
// prefetched.
struct OuterProductArgs {
  const float* a;
  int64_t a_row;
  const void* b;
  DType b_dtype;
  int64_t b_row;
  float* c;
  int64_t c_row;
  int64_t m, n, k;
};

// Packs b[k, n] into zero-padded panels. One of the two strides is 1.
struct PackArgs {
  const void* b;
  DType dtype;
  int64_t k_stride, n_stride;
  int64_t k, n;
  void* panels;
  int64_t panel_bytes;
  PanelFormat format;
};

// Packs b[k, n] into zero-padded bf16 panels, from the panels of its transpose. In those, b starts at column
// `first`, a multiple of 32.
struct PanelTransposeArgs {
  const void* from;
  int64_t from_panel_bytes, first;
  int64_t k, n;
  void* panels;
  int64_t panel_bytes;
};

struct NormRow {
  bool centre;
  float epsilon;
  int64_t width;
  const float* weight;  // may be null
  float weight_offset = 0;
};

struct RescaleRow {
  const float *scale, *bias;
  int64_t width;
};

// Attention takes this many keys at a time.
constexpr int64_t kTileKeys = 64;

// The columns [first, end) of a row of scores are visible. The rest may hold anything.
struct VisibleKeys {
  int32_t first, end;
};

// Rows of `count` scores, a multiple of the lanes, that lie kTileKeys apart.
struct ScoreBlock {
  float* scores;
  int64_t rows, count;
  const VisibleKeys* visible;  // by row; null if each sees kTileKeys
};

// The state of an online softmax. A row's weights are exp(score - shift), and an empty row's shift is -inf.
struct SoftmaxRows {
  float* shifts;
  float* sums;     // [rows, lanes]: the weights, summed lane by lane
  float* outputs;  // [rows, width]: the values, summed by weight
  int64_t width;
};

// A dense matrix of int8 codes, with a scale for each row or else for each column. Kernels may read up to 16
// bytes past it.
struct ScaledCodes {
  const int8_t* codes;
  int64_t rows, cols;
  const float *row_scales, *col_scales;
};

// A row of DistillationOp. The logits are capped already, and `cap` is the student's.
struct DivergenceRow {
  float beta, temperature, cap;
  int64_t count;
};

struct AdamWStep {
  float clip, beta1, beta2, epsilon;
  float step_size;       // learning rate over the mean's bias correction
  float variance_scale;  // 1 over the variance's bias correction
  float shrink;          // 1 - learning rate * weight decay
};

struct VectorKernels {
  const char* name;
  int64_t lanes;
  int64_t panel_width;
  bool native_bf16;

  void (*matmul)(const MatmulArgs&);
  // c[m, n] = scale * a[m, k] * b[n, k]^T, for a few columns.
  void (*dot_rows)(const float* a, int64_t a_row, const float* b, int64_t b_row, float* c, int64_t c_row,
                   int64_t m, int64_t n, int64_t k, float scale);
  void (*add_outer_products)(const OuterProductArgs&);
  void (*pack)(const PackArgs&);
  void (*transpose_panels)(const PanelTransposeArgs&);
  // `k` rows of one bf16 panel, rounded up to a pair, as an f32 panel.
  void (*widen_panel)(const void* from, int64_t k, float* to);
  // Moves 32-bit words: to[j, i] = from[i, j].
  void (*transpose)(const void* from, int64_t from_row, int64_t rows, int64_t cols, void* to, int64_t to_row);
  // The same from f32 to bf16. The rows of `to` are zero-padded to an even length, and `to_row` counts pairs.
  void (*transpose_to_bf16)(const float* from, int64_t from_row, int64_t rows, int64_t cols, void* to,
                            int64_t to_row);
  void (*widen)(const void* from, DType dtype, int64_t count, float* to);
  void (*narrow_to_bf16)(const float* from, int64_t count, void* to);
  // The nearest f16 values, still as f32.
  void (*round_to_f16)(const float* from, int64_t count, float* to);

  void (*add)(const float* a, const float* b, int64_t count, float* y);
  void (*scale)(const float* x, float factor, int64_t count, float* y);
  float (*dot)(const float* a, const float* b, int64_t count);
  // y = start + the sum over i of a[i] * b[i], element by element. `start` may be null.
  void (*sum_products)(const float* const* a, const float* const* b, int64_t terms, const float* start,
                       int64_t count, float* y);
  void (*dropout)(const float* x, const DropoutMask&, int64_t first_column, int64_t count, float* y);
  // Writes the first 2 * half columns of each head.
  void (*rotate)(const float* x, const float* table, float sine_sign, int64_t half, int64_t width,
                 int64_t heads, float* y);
  // `up` and `d_up` are null without a gate.
  void (*activate)(Activation, const float* x, const float* up, int64_t count, float* y);
  void (*activate_to_bf16)(Activation, const float* x, const float* up, int64_t count, uint16_t* y);
  void (*activate_backward)(Activation, const float* x, const float* up, const float* dy, int64_t count,
                            float* dx, float* d_up);
  void (*rescale)(const RescaleRow&, const float* x, float* y);
  // dx may lie over x or dy.
  void (*rescale_backward)(const RescaleRow&, const float* x, const float* dy, float* dx, float* d_scale,
                           float* d_bias);

  void (*soft_cap)(const float* x, float cap, int64_t count, float* y);
  // cross_entropy() of the capped logits.
  float (*capped_cross_entropy)(float* logits, float cap, float temperature, int64_t count, int64_t target,
                                const float* scale);
  void (*sigmoid_gate)(const float* x, const float* gate, int64_t count, float* y);
  void (*sigmoid_gate_backward)(const float* x, const float* gate, const float* dy, int64_t count, float* dx,
                                float* d_gate);

  // bias, d_sum, d_weight and d_bias may be null.
  void (*norm)(const NormRow&, const float* x, const float* bias, float* y);
  void (*norm_to_bf16)(const NormRow&, const float* x, const float* bias, uint16_t* y);
  void (*norm_backward)(const NormRow&, const float* x, const float* dy, const float* d_sum, float* dx,
                        float* d_weight, float* d_bias);

  // matmul() for a short `k`, where `b` is a row-major matrix of words and the prefetch hint is one range.
  void (*small_matmul)(const MatmulArgs&);
  // One tile of an online softmax: replaces the scores by weights, and adds those to the sums. Where it has
  // to raise a row's shift, it rescales the row's sums and outputs.
  void (*softmax_tile)(const ScoreBlock&, const SoftmaxRows&);
  // Adds the softmax over some other keys to `total`, and empties `part`.
  void (*merge_softmax)(const SoftmaxRows& part, int64_t rows, const SoftmaxRows& total);
  // In place, scores become attention weights, and the weights' gradients become the scores'. A row's `delta`
  // is dy . y.
  void (*softmax_backward)(const ScoreBlock&, const float* logsumexp, const float* delta, float* gradients);
  // Rounds to bf16, and interleaves the rows in pairs. An odd last row is paired with zeros. `to_row` counts
  // pairs.
  void (*pair_rows)(const float* from, int64_t from_row, int64_t rows, int64_t cols, void* to,
                    int64_t to_row);
  // Codes times scales, as a dense matrix in f32, or in bf16 as pair_rows() leaves it.
  void (*widen_codes)(const ScaledCodes&, DType dtype, void* to);

  float (*largest)(const float* x, int64_t count);
  // y = exp((x - shift) * factor); returns the sum.
  double (*exponentiate)(const float* x, float shift, float factor, int64_t count, float* y);
  // Returns the loss. With `scale`, logits become the gradient of *scale times it.
  float (*cross_entropy)(float* logits, float temperature, int64_t count, int64_t target, const float* scale);
  // The same for a divergence from the teacher's logits, which are overwritten.
  float (*divergence)(const DivergenceRow&, float* logits, float* teacher, const float* scale);

  // y = the sum of `count` chosen rows of x, in order, each times its factor. `factors` may be null.
  void (*sum_rows)(const float* x, int64_t x_row, const int32_t* rows, const float* factors, int64_t count,
                   int64_t width, float* y);
  // x holds `count` pairs. dx may lie over it.
  void (*clamped_swiglu)(float alpha, float limit, const float* x, int64_t count, float* y);
  void (*clamped_swiglu_backward)(float alpha, float limit, const float* x, const float* dy, int64_t count,
                                  float* dx);

  void (*adamw)(const AdamWStep&, int64_t count, float* weights, float* gradients, float* mean,
                float* variance);
};

}  // namespace lathe::cpu
