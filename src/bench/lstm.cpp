#include "bench/lstm.h"

#include <algorithm>
#include <cmath>

#include "bench/statistics.h"
#include "core/error.h"
#include "core/progress.h"
#include "core/random.h"
#include "ops/nn/lstm.h"
#include "runtime/memory_plan.h"

namespace lathe {
namespace {

// Dense matrices on a device.
class Matrices {
 public:
  Matrices(Backend& backend, uint64_t seed) : backend_(backend), seed_(seed) {}

  void* bytes(int64_t count) {
    if (count > usable_memory(backend_) - used_)
      fail_input("this LSTM does not fit the {}'s memory. Lower --batch, --seq or --hidden.",
                 backend_.name());
    used_ += count;
    return memory_.emplace_back(backend_.allocate(count)).get();
  }

  Tensor zeros(int64_t rows, int64_t cols, DType dtype = DType::f32) {
    return Tensor::dense(bytes(rows * cols * size_of(dtype)), rows, cols, dtype);
  }

  Tensor uniform(int64_t rows, int64_t cols, float bound, DType dtype = DType::f32) {
    const Tensor matrix = zeros(rows, cols, dtype);
    std::vector<float> values(matrix.size()), converted(matrix.size());
    fill_uniform(values.data(), 0, matrix.size(), random_bits(seed_, memory_.size()), bound);
    convert(converted.data(), dtype, values.data(), DType::f32, matrix.size());
    backend_.upload(matrix.data, converted.data(), matrix.size() * size_of(dtype));
    return matrix;
  }

  Tensor offsets(int64_t sequences, int64_t length) {
    const Tensor matrix = zeros(sequences + 1, 1, DType::i32);
    std::vector<int32_t> values(sequences + 1);
    for (int64_t s = 0; s <= sequences; ++s) values[s] = static_cast<int32_t>(s * length);
    backend_.upload(matrix.data, values.data(), 4 * matrix.size());
    return matrix;
  }

 private:
  Backend& backend_;
  uint64_t seed_;
  int64_t used_ = 0;
  std::vector<Backend::Memory> memory_;
};

template <class Step>
double median_lstm_milliseconds(Backend& backend, int64_t steps, const Step& step) {
  std::vector<double> times;
  for (int64_t i = -ceil_div(steps, 5); i < steps; ++i) {
    backend.synchronize();
    const Stopwatch clock;
    step();
    backend.synchronize();
    if (i >= 0) times.push_back(1e3 * clock.seconds());
  }
  return quantile(times, 0.5);
}

}  // namespace

// The weights are plain, as PyTorch hands them over, so the times include packing them.
Figures bench_lstm(DeviceContext& device, const BenchOptions& options) {
  Backend& backend = *device.backend;
  if (size_of(device.compute_dtype) == 1) fail_input("an LSTM has no FP8 matmuls. Use --dtype f32 or bf16.");
  const int64_t hidden = options.hidden, tokens = options.batch * options.sequence_length, gates = 4 * hidden;
  if (tokens > INT32_MAX) fail_input("an LSTM takes under 2^31 tokens at once. Lower --batch or --seq.");
  const DType type = backend.activation_type(device.compute_dtype);
  const float bound = 1 / std::sqrt(static_cast<float>(hidden));
  Matrices m(backend, options.seed);

  const LstmOp op{device.compute_dtype};
  const Args<LstmOp> inference{.x = m.uniform(tokens, hidden, 1, type),
                               .offsets = m.offsets(options.batch, options.sequence_length),
                               .weight_ih = m.uniform(gates, hidden, bound, type),
                               .weight_hh = m.uniform(gates, hidden, bound, type),
                               .bias_ih = m.uniform(1, gates, bound),
                               .bias_hh = m.uniform(1, gates, bound),
                               .y = m.zeros(tokens, hidden, type),
                               .hn = m.zeros(options.batch, hidden),
                               .cn = m.zeros(options.batch, hidden)};
  Args<LstmOp> t = inference;
  t.gates = m.zeros(tokens, gates);
  t.cells = m.zeros(tokens, hidden);
  const Args<LstmBackwardOp> backward{.x = t.x,
                                      .offsets = t.offsets,
                                      .weight_ih = t.weight_ih,
                                      .weight_hh = t.weight_hh,
                                      .y = t.y,
                                      .gates = t.gates,
                                      .cells = t.cells,
                                      .dy = m.uniform(tokens, hidden, 1, type),
                                      .dx = m.zeros(tokens, hidden, type),
                                      .d_weight_ih = m.zeros(gates, hidden),
                                      .d_weight_hh = m.zeros(gates, hidden),
                                      .d_bias_ih = m.zeros(1, gates),
                                      .d_bias_hh = m.zeros(1, gates)};
  const Limits limits{options.sequence_length};
  const int64_t workspace = std::max(
      backend.workspace_bytes(op, as_list<LstmOp, Tensor>(inference), limits),
      backend.workspace_bytes(LstmBackwardOp{op}, as_list<LstmBackwardOp, Tensor>(backward), limits));
  const Launch how{m.bytes(workspace), limits};

  const double forward =
      median_lstm_milliseconds(backend, options.steps, [&] { backend.run(op, inference, how); });
  const double both = median_lstm_milliseconds(backend, options.steps, [&] {
    backend.run(op, t, how);
    backend.run(LstmBackwardOp{op}, backward, how);
  });
  return {{"forward_ms", forward}, {"forward_backward_ms", both}};
}

}  // namespace lathe
