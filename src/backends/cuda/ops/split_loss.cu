#include <cfloat>

#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/ops/kernels.h"

// Both kernels have a block for each row. `sharpness` is 1 over the temperature.
namespace lathe::cuda {
namespace {

__global__ void __launch_bounds__(kMaxThreads)
    logit_stats_kernel(View<float> all_logits, int cols, int first_token, float sharpness,
                       View<int32_t> targets, View<float> stats) {
  const float* logits = all_logits.at(blockIdx.x);
  float own_max = -FLT_MAX, own_sum = 0;
  each_own_pack(cols, [&](int col, int count) {
    const Floats values = load(logits + col, count);
    float largest = own_max;
    for (int i = 0; i < kPack; ++i) largest = i < count ? fmaxf(largest, values[i]) : largest;
    own_sum *= __expf((own_max - largest) * sharpness);
    for (int i = 0; i < kPack; ++i) own_sum += i < count ? __expf((values[i] - largest) * sharpness) : 0;
    own_max = largest;
  });
  const float row_max = block_reduce<Max>(own_max),
              sum = block_reduce(own_sum * __expf((own_max - row_max) * sharpness));
  if (thread_index() != 0) return;
  const int target = targets[blockIdx.x] - first_token;
  *stats.at(blockIdx.x, 0) = row_max;
  *stats.at(blockIdx.x, 1) = sum;
  *stats.at(blockIdx.x, 2) = target >= 0 && target < cols ? logits[target] : 0;
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    logit_loss_kernel(View<float> logits, int64_t rows, int cols, int ranks, int first_token, float cap,
                      float sharpness, View<int32_t> targets, View<float> stats, View<float> scale,
                      View<float> losses, View<T> d_logits) {
  const int64_t row = blockIdx.x;
  float row_max = -FLT_MAX, sum = 0, chosen = 0;
  for (int rank = 0; rank < ranks; ++rank) row_max = fmaxf(row_max, *stats.at(rank * rows + row, 0));
  for (int rank = 0; rank < ranks; ++rank) {
    const float* theirs = stats.at(rank * rows + row);
    sum += theirs[1] * __expf((theirs[0] - row_max) * sharpness);
    chosen += theirs[2];
  }
  if (thread_index() == 0) losses[row] = logf(sum) + (row_max - chosen) * sharpness;
  if (!d_logits) return;
  const int target = targets[row] - first_token;
  const float loss_scale = scale[row] * sharpness, inverse_sum = 1 / sum, inverse_cap = cap > 0 ? 1 / cap : 0;
  each_own_pack(cols, [&](int col, int count) {
    Floats values = load(logits.at(row, col), count);
    for (int i = 0; i < kPack; ++i) {
      const float share = values[i] * inverse_cap;
      values[i] =
          loss_scale * (1 - share * share) *
          (__expf((values[i] - row_max) * sharpness) * inverse_sum - (col + i == target ? 1.0f : 0.0f));
    }
    store(d_logits.at(row, col), count, values);
  });
}

}  // namespace

void run(const LogitStatsOp& op, const Args<LogitStatsOp>& t, Context& c) {
  launch(c, logit_stats_kernel, Grid{.x = t.logits.rows, .threads = threads_for_row(t.logits.cols)}, t.logits,
         t.logits.cols, op.first_token, 1 / op.temperature, t.targets, t.stats);
}

void run(const LogitLossOp& op, const Args<LogitLossOp>& t, Context& c) {
  const int64_t rows = t.logits.rows;
  if (rows == 0) return;
  const Grid grid{.x = rows, .threads = t.d_logits ? threads_for_row(t.logits.cols) : kWarp};
  with_type(t.d_logits.dtype, [&]<class T>(T) {
    launch(c, logit_loss_kernel<T>, grid, t.logits, rows, t.logits.cols, t.stats.rows / rows,
           op.own.first_token, op.logit_cap, 1 / op.own.temperature, t.targets, t.stats, t.scale, t.losses,
           t.d_logits);
  });
}

}  // namespace lathe::cuda
