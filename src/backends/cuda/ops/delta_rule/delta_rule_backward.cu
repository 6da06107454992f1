// Let S be a state after its decay and before its token's update, and dS the gradient that later tokens send
// to the updated state. One scan over columns gives the deltas' gradients. Two over rows then give
//   S do, S dv and dS delta,
// from which the gradients of q, k and the decays follow. No state is ever stored.
#include "backends/cuda/ops/delta_rule/delta_rule.cuh"
#include "backends/cuda/ops/kernels.h"

namespace lathe::cuda {
namespace {

// All f32, with a row for each token.
struct DeltaGradients {
  DeltaTokens tokens;
  View<float> d_outputs, d_deltas;                // [values_width]
  View<float> state_do, state_dv, d_state_delta;  // [value heads * key_width]
  View<float> delta_do, d_log_decay_steps;        // [value heads]

  DeltaGradients(const DeltaHeads& heads, int64_t rows, BumpAllocator& allocator)
      : tokens(heads, rows, allocator) {
    for (View<float>* view : {&d_outputs, &d_deltas}) *view = allocator.take(rows, heads.values_width());
    for (View<float>* view : {&state_do, &state_dv, &d_state_delta})
      *view = allocator.take(rows, heads.value * heads.key_width);
    for (View<float>* view : {&delta_do, &d_log_decay_steps}) *view = allocator.take(rows, heads.value);
  }
};

// The terms and partial sums of the parameters' gradients, where those are wanted.
struct DeltaParameterSums {
  Tensor weight_terms, weight, a_log, dt_bias;

  DeltaParameterSums(const DeltaHeads& heads, const Args<DeltaRuleBackwardOp>& t, BumpAllocator& allocator) {
    if (t.d_a_log) a_log = allocator.take(t.offsets.rows - 1, heads.value);
    if (t.d_dt_bias) dt_bias = allocator.take(t.offsets.rows - 1, heads.value);
    if (!t.d_norm_weight) return;
    weight_terms = allocator.take(t.dy.rows * heads.value, heads.value_width);
    weight = allocator.take(row_sum_parts(weight_terms.rows), heads.value_width);
  }
};

template <class T>
__global__ void delta_gated_norm_backward_kernel(DeltaRuleOp op, View<float> outputs, View<T> gates,
                                                 View<float> weight, View<T> dys, View<T> d_gates,
                                                 View<float> d_outputs, View<float> weight_terms) {
  const TokenHead at;
  if (at.head >= op.heads.value) return;
  const int64_t width = op.heads.value_width, column = at.head * width;
  const float* o = outputs.at(at.row, column);
  float* d_o = d_outputs.at(at.row, column);
  const float rstd = output_rstd(op, o);
  const float along = warp_sum_of(width, [&](int64_t j) {
    const float z = widen(*gates.at(at.row, column + j)), sigmoid = delta_sigmoid(z), silu = z * sigmoid;
    const float dy = widen(*dys.at(at.row, column + j)), normalised = o[j] * rstd;
    *d_gates.at(at.row, column + j) =
        narrow<T>(dy * normalised * weight.data[j] * (sigmoid + silu * (1 - sigmoid)));
    if (weight_terms) *weight_terms.at(at.row * op.heads.value + at.head, j) = dy * silu * normalised;
    d_o[j] = dy * silu * weight.data[j];
    return d_o[j] * normalised;
  });
  for (int64_t j = lane_index(); j < width; j += kWarp)
    d_o[j] = rstd * (d_o[j] - o[j] * rstd * along / static_cast<float>(width));
}

__global__ void delta_column_scan_kernel(DeltaHeads heads, DeltaGradients g, View<int32_t> offsets) {
  const DeltaScan at(offsets, heads.value_width);
  const int64_t column = at.head * heads.value_width + at.index;
  const int64_t query = heads.query_column(at.head), key = heads.key_column(at.head);
  StateSlice d_state;
  for (int64_t row = at.end - 1; row >= at.first; --row) {
    const StateSlice k = StateSlice::load(g.tokens.qk.at(row, key), heads.key_width);
    d_state.add(*g.d_outputs.at(row, column), StateSlice::load(g.tokens.qk.at(row, query), heads.key_width));
    const float d_delta = d_state.dot(k);
    if (at.writes) *g.d_deltas.at(row, column) = d_delta;
    d_state.add(-*g.tokens.beta.at(row, at.head) * d_delta, k);
    d_state.scale(*g.tokens.decay.at(row, at.head));
  }
}

// Carries a row of S forwards, or a row of dS backwards.
template <bool kForwards>
__global__ void delta_row_scan_kernel(DeltaHeads heads, DeltaGradients g, View<int32_t> offsets,
                                      View<float> deltas) {
  const DeltaScan at(offsets, heads.key_width);
  const int64_t width = heads.value_width, column = at.head * heads.key_width + at.index;
  const int64_t query = heads.query_column(at.head) + at.index, key = heads.key_column(at.head) + at.index;
  StateSlice state;
  for (int64_t step = 0; step < at.end - at.first; ++step) {
    const int64_t row = kForwards ? at.first + step : at.end - 1 - step;
    const StateSlice delta = StateSlice::load(deltas.at(row, at.head * width), width),
                     d_o = StateSlice::load(g.d_outputs.at(row, at.head * width), width),
                     d_delta = StateSlice::load(g.d_deltas.at(row, at.head * width), width);
    const float k = *g.tokens.qk.at(row, key), beta = *g.tokens.beta.at(row, at.head),
                decay = *g.tokens.decay.at(row, at.head);
    if constexpr (kForwards) {
      state.scale(decay);
      const float state_do = state.dot(d_o), state_dv = beta * state.dot(d_delta);
      if (at.writes) *g.state_do.at(row, column) = state_do;
      if (at.writes) *g.state_dv.at(row, column) = state_dv;
      state.add(k, delta);
    } else {
      const float d_state_delta = state.dot(delta);
      if (at.writes) *g.d_state_delta.at(row, column) = d_state_delta;
      state.add(*g.tokens.qk.at(row, query), d_o);
      state.add(-beta * k, d_delta);
      state.scale(decay);
    }
  }
}

// The gradients of v and b, and how much that of the next token's log decay exceeds this token's.
template <class T>
__global__ void delta_value_gradient_kernel(DeltaHeads heads, DeltaGradients g, View<float> deltas,
                                            View<T> d_qkv, View<T> d_gates) {
  const TokenHead at;
  if (at.head >= heads.value) return;
  const int64_t row = at.row, width = heads.value_width;
  const float *delta = deltas.at(row, at.head * width), *d_delta = g.d_deltas.at(row, at.head * width),
              *d_o = g.d_outputs.at(row, at.head * width), beta = *g.tokens.beta.at(row, at.head);
  for (int64_t j = lane_index(); j < width; j += kWarp)
    *d_qkv.at(row, heads.value_column(at.head) + j) = narrow<T>(beta * d_delta[j]);
  const float db = (1 - beta) * warp_sum_of(width, [&](int64_t j) { return delta[j] * d_delta[j]; });
  const float delta_do = warp_sum_of(width, [&](int64_t j) { return delta[j] * d_o[j]; });
  const float *q = g.tokens.qk.at(row, heads.query_column(at.head)),
              *k = g.tokens.qk.at(row, heads.key_column(at.head));
  const float step = warp_sum_of(heads.key_width, [&](int64_t i) {
    const int64_t column = at.head * heads.key_width + i;
    return k[i] * (*g.d_state_delta.at(row, column) + *g.state_dv.at(row, column)) -
           q[i] * *g.state_do.at(row, column);
  });
  if (lane_index() != 0) return;
  *d_gates.at(row, heads.b_column(at.head)) = narrow<T>(db);
  *g.delta_do.at(row, at.head) = delta_do;
  *g.d_log_decay_steps.at(row, at.head) = step;
}

// Its heads are the query heads and then the key heads.
template <class T>
__global__ void delta_key_gradient_kernel(DeltaHeads heads, DeltaGradients g, View<T> qkv, View<T> d_qkv) {
  const TokenHead at;
  if (at.head >= 2 * heads.key) return;
  const bool is_query = at.head < heads.key;
  const int64_t row = at.row, width = heads.key_width, first_head = at.head % heads.key * heads.group();
  const float *own = g.tokens.qk.at(row, at.head * width),
              *other = g.tokens.qk.at(row, (at.head + heads.key) % (2 * heads.key) * width);
  const auto gradient = [&](int64_t i) {
    float sum = 0;
    for (int64_t head = first_head; head < first_head + heads.group(); ++head) {
      const int64_t column = head * width + i;
      sum += other[i] * *g.delta_do.at(row, head) +
             (is_query ? *g.state_do.at(row, column)
                       : *g.d_state_delta.at(row, column) - *g.state_dv.at(row, column));
    }
    return sum;
  };
  const float scale = l2_scale(qkv.at(row, at.head * width), width, is_query);
  const float along = static_cast<float>(is_query ? width : 1) *
                      warp_sum_of(width, [&](int64_t i) { return own[i] * gradient(i); });
  for (int64_t i = lane_index(); i < width; i += kWarp)
    *d_qkv.at(row, at.head * width + i) = narrow<T>(scale * (gradient(i) - along * own[i]));
}

// A block for each sequence, and a thread for each head.
template <class T>
__global__ void delta_decay_gradient_kernel(DeltaHeads heads, DeltaGradients g, View<int32_t> offsets,
                                            View<T> gates, View<float> a_log, View<float> dt_bias,
                                            View<T> d_gates, View<float> a_log_sums,
                                            View<float> dt_bias_sums) {
  const int64_t sequence = blockIdx.x;
  for (int64_t head = thread_index(); head < heads.value; head += thread_count()) {
    const float rate = expf(a_log.data[head]);
    float d_log_decay = 0, d_a_log = 0, d_dt_bias = 0;
    for (int64_t row = offsets[sequence]; row < offsets[sequence + 1]; ++row) {
      // The gradient has the decay as a factor. Below this, the running sum holds only its rounding errors.
      if (*g.tokens.decay.at(row, head) < 0x1p-24f) d_log_decay = 0;
      const float a = widen(*gates.at(row, heads.a_column(head))) + dt_bias.data[head];
      const float da = -d_log_decay * rate * delta_sigmoid(a);
      *d_gates.at(row, heads.a_column(head)) = narrow<T>(da);
      d_dt_bias += da;
      d_a_log += d_log_decay * *g.tokens.log_decay.at(row, head);
      d_log_decay += *g.d_log_decay_steps.at(row, head);
    }
    if (a_log_sums) *a_log_sums.at(sequence, head) = d_a_log;
    if (dt_bias_sums) *dt_bias_sums.at(sequence, head) = d_dt_bias;
  }
}

}  // namespace

int64_t workspace(const DeltaRuleBackwardOp& op, const Args<DeltaRuleBackwardOp>& t, const Context&) {
  BumpAllocator allocator;
  const DeltaGradients gradients(op.forward.heads, t.dy.rows, allocator);
  const DeltaParameterSums sums(op.forward.heads, t, allocator);
  return allocator.used();
}

void run(const DeltaRuleBackwardOp& op, const Args<DeltaRuleBackwardOp>& t, Context& c) {
  const DeltaHeads& heads = op.forward.heads;
  const int64_t rows = t.dy.rows;
  if (rows == 0) return;
  BumpAllocator allocator(c.launch.workspace);
  const DeltaGradients g(heads, rows, allocator);
  const DeltaParameterSums sums(heads, t, allocator);
  prepare_delta_tokens(heads, t.qkv, t.gates, t.a_log, t.dt_bias, g.tokens, c);
  with_type(t.dy.dtype, [&]<class T>(T) {
    const Grid value_heads = TokenHead::grid(rows, heads.value),
               row_scan = DeltaScan::grid(heads, t.offsets, heads.key_width);
    launch(c, delta_gated_norm_backward_kernel<T>, value_heads, op.forward, t.outputs, t.gates, t.norm_weight,
           t.dy, t.d_gates, g.d_outputs, sums.weight_terms);
    launch(c, delta_column_scan_kernel, DeltaScan::grid(heads, t.offsets, heads.value_width), heads, g,
           t.offsets);
    launch(c, delta_row_scan_kernel<true>, row_scan, heads, g, t.offsets, t.deltas);
    launch(c, delta_row_scan_kernel<false>, row_scan, heads, g, t.offsets, t.deltas);
    launch(c, delta_value_gradient_kernel<T>, value_heads, heads, g, t.deltas, t.d_qkv, t.d_gates);
    launch(c, delta_key_gradient_kernel<T>, TokenHead::grid(rows, 2 * heads.key), heads, g, t.qkv, t.d_qkv);
    launch(c, delta_decay_gradient_kernel<T>, {.x = t.offsets.rows - 1, .threads = kWarp}, heads, g,
           t.offsets, t.gates, t.a_log, t.dt_bias, t.d_gates, sums.a_log, sums.dt_bias);
  });
  if (t.d_norm_weight) add_row_sum(sums.weight_terms, sums.weight, t.d_norm_weight, c);
  if (t.d_a_log) sum_partials(sums.a_log, t.d_a_log, Write::add, c);
  if (t.d_dt_bias) sum_partials(sums.dt_bias, t.d_dt_bias, Write::add, c);
}

}  // namespace lathe::cuda
