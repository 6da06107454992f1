#pragma once

#include "backends/cpu/ops/attention/operands.h"
#include "backends/cpu/ops/attention/spans.h"

namespace lathe::cpu {

// Each run of this many tiles gets a softmax of its own, and those are merged in order. So threads can share
// out the keys of a long context (split-KV), and the bits are the same as if one thread had taken them all.
constexpr int64_t kSplitTiles = 4;

// Both are paired.
struct KeyTile {
  Tensor keys;    // [width, keys]
  Tensor values;  // [keys, width]
};

// What to prefetch during each of a tile's two matmuls.
struct NextTile {
  PrefetchHint keys, values;
};

// Copies the keys and values of `count` rows of qkv into a tile, from `slot` on.
void fill_tile(Context& c, int thread, const Heads& heads, const Tensor& qkv, int64_t row, int64_t count,
               int64_t head, const KeyTile& tile, int64_t slot);

// The size of the online softmax of a span, and its parts in so much memory.
int64_t softmax_floats(const VectorKernels& simd, const Span& span, int64_t width);
SoftmaxRows softmax_at(const VectorKernels& simd, const Span& span, int64_t width, float* memory);

// Flash attention's forward pass for one span. It uses the thread's scratch.
class SpanAttention {
 public:
  // `rotates` is for the keys of an int8 cache. The result goes to `memory`, or else stays in the scratch.
  SpanAttention(Context& c, int thread, const AttentionOp& op, const Args<AttentionOp>& t, const Span& span,
                bool rotates = false, float* memory = nullptr);

  // Takes the span's tiles in order.
  void add(int64_t tile, const KeyTile& keys, NextTile next);
  const SoftmaxRows& finish();

 private:
  const VectorKernels& simd_;
  const AttentionOp& op_;
  const Span& span_;
  const Tensor row_keys_;
  Tensor queries_, scores_;
  void* rounded_weights_ = nullptr;
  SoftmaxRows total_{}, part_{};
  bool has_tiles_ = false, has_part_ = false;
};

// Writes the span's rows of y and logsumexp.
void write_attention(const VectorKernels& simd, const Args<AttentionOp>& t, const Span& span,
                     const SoftmaxRows& softmax);

}  // namespace lathe::cpu
