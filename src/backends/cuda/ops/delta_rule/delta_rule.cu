#include "backends/cuda/ops/delta_rule/delta_rule.cuh"
#include "backends/cuda/ops/kernels.h"

namespace lathe::cuda {
namespace {

// Its heads are the query heads and then the key heads. The warp of a query head also does its group's gates.
template <class T>
__global__ void delta_tokens_kernel(DeltaHeads heads, View<T> qkv, View<T> gates, View<float> a_log,
                                    View<float> dt_bias, DeltaTokens tokens) {
  const TokenHead at;
  if (at.head >= 2 * heads.key) return;
  const int64_t column = at.head * heads.key_width;
  const T* x = qkv.at(at.row, column);
  const float scale = l2_scale(x, heads.key_width, at.head < heads.key);
  for (int64_t j = lane_index(); j < heads.key_width; j += kWarp)
    *tokens.qk.at(at.row, column + j) = scale * widen(x[j]);
  if (at.head >= heads.key) return;
  for (int64_t i = lane_index(); i < heads.group(); i += kWarp) {
    const int64_t head = at.head * heads.group() + i;
    const float a = widen(*gates.at(at.row, heads.a_column(head))) + dt_bias.data[head];
    const float log_decay = -expf(a_log.data[head]) * (fmaxf(a, 0) + log1pf(expf(-fabsf(a))));
    *tokens.beta.at(at.row, head) = delta_sigmoid(widen(*gates.at(at.row, heads.b_column(head))));
    *tokens.log_decay.at(at.row, head) = log_decay;
    *tokens.decay.at(at.row, head) = expf(log_decay);
  }
}

template <class T>
__global__ void delta_scan_kernel(DeltaHeads heads, DeltaTokens tokens, View<T> qkv, View<int32_t> offsets,
                                  View<int32_t> positions, View<int32_t> slots, View<float> states,
                                  View<float> outputs, View<float> deltas) {
  const DeltaScan at(offsets, heads.value_width);
  if (at.first == at.end) return;
  const int64_t width = heads.key_width, column = at.head * heads.value_width + at.index;
  const int64_t query = heads.query_column(at.head), key = heads.key_column(at.head);
  float* kept = states ? states.at(slots[at.sequence], at.head * heads.state_size() + at.index) : nullptr;
  StateSlice state;
  if (kept && at.is_real && positions[at.first] > 0) state = StateSlice::load(kept, width, heads.value_width);
  for (int64_t row = at.first; row < at.end; ++row) {
    const StateSlice q = StateSlice::load(tokens.qk.at(row, query), width),
                     k = StateSlice::load(tokens.qk.at(row, key), width);
    const float v = widen(*qkv.at(row, heads.value_column(0) + column));
    state.scale(*tokens.decay.at(row, at.head));
    const float delta = *tokens.beta.at(row, at.head) * (v - state.dot(k));
    state.add(delta, k);
    const float o = state.dot(q);
    if (at.writes) *outputs.at(row, column) = o;
    if (at.writes && deltas) *deltas.at(row, column) = delta;
  }
  if (kept && at.is_real) state.store(kept, width, heads.value_width);
}

template <class T>
__global__ void delta_gated_norm_kernel(DeltaRuleOp op, View<int32_t> offsets, int64_t sequences,
                                        View<float> outputs, View<T> gates, View<float> weight, View<T> y) {
  const TokenHead at;
  if (at.head >= op.heads.value || at.row >= offsets[sequences]) return;
  const int64_t width = op.heads.value_width, column = at.head * width;
  const float* o = outputs.at(at.row, column);
  const float rstd = output_rstd(op, o);
  for (int64_t j = lane_index(); j < width; j += kWarp) {
    const float z = widen(*gates.at(at.row, column + j));
    *y.at(at.row, column + j) = narrow<T>(o[j] * rstd * weight.data[j] * z * delta_sigmoid(z));
  }
}

struct DeltaForwardBuffers {
  DeltaTokens tokens;
  Tensor outputs;

  DeltaForwardBuffers(const DeltaHeads& heads, const Args<DeltaRuleOp>& t, BumpAllocator& allocator)
      : tokens(heads, t.y.rows, allocator),
        outputs(t.outputs ? t.outputs : allocator.take(t.y.rows, t.y.cols)) {}
};

}  // namespace

void prepare_delta_tokens(const DeltaHeads& heads, const Tensor& qkv, const Tensor& gates,
                          const Tensor& a_log, const Tensor& dt_bias, const DeltaTokens& tokens, Context& c) {
  with_type(qkv.dtype, [&]<class T>(T) {
    launch(c, delta_tokens_kernel<T>, TokenHead::grid(qkv.rows, 2 * heads.key), heads, qkv, gates, a_log,
           dt_bias, tokens);
  });
}

int64_t workspace(const DeltaRuleOp& op, const Args<DeltaRuleOp>& t, const Context&) {
  require_at_most(std::max(op.heads.key_width, op.heads.value_width), StateSlice::kMaxWidth,
                  "columns in a head of a delta net");
  BumpAllocator allocator;
  const DeltaForwardBuffers buffers(op.heads, t, allocator);
  return allocator.used();
}

void run(const DeltaRuleOp& op, const Args<DeltaRuleOp>& t, Context& c) {
  const DeltaHeads& heads = op.heads;
  BumpAllocator allocator(c.launch.workspace);
  const DeltaForwardBuffers buffers(heads, t, allocator);
  prepare_delta_tokens(heads, t.qkv, t.gates, t.a_log, t.dt_bias, buffers.tokens, c);
  with_type(t.y.dtype, [&]<class T>(T) {
    launch(c, delta_scan_kernel<T>, DeltaScan::grid(heads, t.offsets, heads.value_width), heads,
           buffers.tokens, t.qkv, t.offsets, t.positions, t.slots, t.state, buffers.outputs, t.deltas);
    launch(c, delta_gated_norm_kernel<T>, TokenHead::grid(t.y.rows, heads.value), op, t.offsets,
           t.offsets.rows - 1, buffers.outputs, t.gates, t.norm_weight, t.y);
  });
}

}  // namespace lathe::cuda
