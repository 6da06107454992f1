#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/ops/kernels.h"

// The routes stay on the device, so a decoding step can be recorded. No kernel that reads them uses
// programmatic dependent launch, which expects indices not to change.
namespace lathe::cuda {
namespace {

constexpr int kSortThreads = 128;

// A warp for each token. Each round finds the best expert after the last one chosen.
template <class T>
__global__ void choose_experts_kernel(RouteOp op, int experts, View<T> logits, View<float> gates,
                                      View<int32_t> choices, View<float> logsumexp) {
  const int64_t row = blockIdx.x;
  float last = INFINITY, largest = 0, chosen = 0;
  int last_expert = -1;
  for (int j = 0; j < op.top; ++j) {
    float best = -INFINITY;
    int expert = experts;
    for (int e = lane_index(); e < experts; e += kWarp) {
      const float key = fmaxf(widen(*logits.at(row, e)), -INFINITY);  // NaN comes last
      if ((key < last || (key == last && e > last_expert)) && (key > best || expert == experts)) {
        best = key;
        expert = e;
      }
    }
    last = warp_reduce<Max>(best);
    last_expert = -static_cast<int>(warp_reduce<Max>(-static_cast<float>(best == last ? expert : experts)));
    if (j == 0) largest = last;
    chosen += expf(last - largest);
    if (lane_index() > 0) continue;
    *choices.at(row, j) = last_expert;
    *gates.at(row, j) = expf(last - largest);
  }
  float all = 0;
  for (int e = lane_index(); e < experts; e += kWarp) all += expf(widen(*logits.at(row, e)) - largest);
  all = warp_reduce(all);
  if (lane_index() > 0) return;
  logsumexp[row] = largest + logf(all);
  for (int j = 0; j < op.top; ++j) *gates.at(row, j) /= op.renormalise ? chosen : all;
}

// A counting sort, with a block for each expert and a thread for each run of slots. One more block writes the
// last bound.
__global__ void sort_slots_kernel(int count, View<int32_t> choices, View<int32_t> rows, View<int32_t> slots,
                                  View<int32_t> bounds) {
  __shared__ int lower[kSortThreads], own[kSortThreads];
  const int expert = static_cast<int>(blockIdx.x), length = (count + kSortThreads - 1) / kSortThreads;
  const int begin = thread_index() * length, end = min(begin + length, count);
  int below = 0, equal = 0;
  for (int slot = begin; slot < end; ++slot) {
    below += choices.data[slot] < expert;
    equal += choices.data[slot] == expert;
  }
  lower[thread_index()] = below;
  own[thread_index()] = equal;
  __syncthreads();
  int row = 0;
  for (int i = 0; i < kSortThreads; ++i) row += lower[i] + (i < thread_index() ? own[i] : 0);
  if (thread_index() == 0) bounds[expert] = row;
  for (int slot = begin; slot < end; ++slot) {
    if (choices.data[slot] != expert) continue;
    slots[row] = slot;
    rows.data[slot] = row++;
  }
}

// A warp for each token.
template <class T>
__global__ void route_backward_kernel(RouteOp op, int experts, View<T> logits, View<float> gates,
                                      View<int32_t> choices, View<float> logsumexp, View<float> d_gates,
                                      View<float> slopes, View<T> d_logits) {
  const int64_t row = blockIdx.x;
  const auto probability = [&](int e) { return expf(widen(*logits.at(row, e)) - logsumexp[row]); };
  float delta = 0, mean = 0;
  for (int j = 0; j < op.top; ++j) delta += *gates.at(row, j) * *d_gates.at(row, j);
  for (int e = lane_index(); slopes && e < experts; e += kWarp) mean += probability(e) * slopes.data[e];
  mean = warp_reduce(mean) + (op.renormalise ? 0 : delta);
  for (int e = lane_index(); e < experts; e += kWarp) {
    float d = probability(e) * ((slopes ? slopes.data[e] : 0) - mean);
    for (int j = 0; j < op.top; ++j) {
      if (*choices.at(row, j) == e)
        d += *gates.at(row, j) * (*d_gates.at(row, j) - (op.renormalise ? delta : 0));
    }
    *d_logits.at(row, e) = narrow<T>(d);
  }
}

// A block for each expert.
template <class T>
__global__ void expert_load_kernel(int64_t tokens, View<T> logits, View<float> logsumexp,
                                   View<int32_t> bounds, View<float> earlier, View<float> load) {
  const int64_t e = blockIdx.x;
  float sum = 0;
  for (int64_t row = thread_index(); row < tokens; row += thread_count())
    sum += expf(widen(*logits.at(row, e)) - logsumexp[row]);
  sum = block_reduce(sum);
  if (thread_index() > 0) return;
  *load.at(0, e) = static_cast<float>(bounds[e + 1] - bounds[e]) + (earlier ? *earlier.at(0, e) : 0);
  *load.at(1, e) = sum + (earlier ? *earlier.at(1, e) : 0);
}

// One block.
__global__ void balance_loss_kernel(BalanceLossOp op, int experts, int64_t scored, View<float> load,
                                    View<float> scale, View<float> total, View<float> d_probabilities) {
  float sums[3] = {};  // of the counts, of their products with the probabilities, and of the scales
  for (int e = thread_index(); e < experts; e += thread_count()) {
    sums[0] += *load.at(0, e);
    sums[1] += *load.at(0, e) * *load.at(1, e);
  }
  for (int64_t i = thread_index(); i < scored; i += thread_count()) sums[2] += fabsf(scale.data[i]);
  block_reduce(sums);
  const float tokens = sums[0] / static_cast<float>(op.top),
              factor = static_cast<float>(experts) / (tokens * tokens);
  if (thread_index() == 0) total[0] += static_cast<float>(scored) * factor * sums[1];
  for (int e = thread_index(); e < experts; e += thread_count())
    d_probabilities.data[e] = op.weight * sums[2] * factor * *load.at(0, e);
}

}  // namespace

void run(const RouteOp& op, const Args<RouteOp>& t, Context& c) {
  require_at_most(t.choices.size(), INT32_MAX / 2, "routed rows at once");
  with_type(t.logits.dtype, [&]<class T>(T) {
    launch(c, choose_experts_kernel<T>, {.x = t.logits.rows, .threads = kWarp}, op, t.logits.cols, t.logits,
           t.gates, t.choices, t.logsumexp);
  });
  launch(c, sort_slots_kernel, {.x = t.logits.cols + 1, .threads = kSortThreads}, t.choices.size(), t.choices,
         t.routes.rows, t.routes.slots, t.routes.bounds);
}

void run(const RouteBackwardOp& op, const Args<RouteBackwardOp>& t, Context& c) {
  with_type(t.logits.dtype, [&]<class T>(T) {
    launch(c, route_backward_kernel<T>, {.x = t.logits.rows, .threads = kWarp}, op.forward, t.logits.cols,
           t.logits, t.gates, t.choices, t.logsumexp, t.d_gates, t.d_probabilities, t.d_logits);
  });
}

void run(const ExpertLoadOp&, const Args<ExpertLoadOp>& t, Context& c) {
  with_type(t.logits.dtype, [&]<class T>(T) {
    launch(c, expert_load_kernel<T>, {.x = t.logits.cols}, t.logits.rows, t.logits, t.logsumexp, t.bounds,
           t.earlier, t.load);
  });
}

void run(const BalanceLossOp& op, const Args<BalanceLossOp>& t, Context& c) {
  launch(c, balance_loss_kernel, {}, op, t.load.cols, t.scale.size(), t.load, t.scale, t.total,
         t.d_probabilities);
}

}  // namespace lathe::cuda
