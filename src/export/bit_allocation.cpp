// Rounding errors e in a matrix raise the loss by about the sum of F * e^2 / 2, where F is the diagonal of
// the Fisher information. Each format's errors are measured on a sample of rows, and bits go to the matrices
// in which a byte lowers that sum most.
#include "export/bit_allocation.h"

#include <algorithm>
#include <map>

#include "core/interruption.h"
#include "core/progress.h"
#include "core/random.h"
#include "graph/passes/adapt.h"
#include "graph/passes/format_mix.h"
#include "graph/passes/quantize.h"
#include "models/saved_tensors.h"
#include "runtime/memory_plan.h"

namespace lathe {
namespace {

// These are enough to rank matrices, whose sensitivities differ by factors.
constexpr int64_t kFisherTokens = 4096, kProbeRank = 16, kSampledRows = 32;

using FisherByModule = std::map<std::string, std::vector<float>>;  // for each column, summed over the rows

// With LoRA's A at zero and B random, the model is unchanged, and A's gradient is a random projection of the
// weight's. So its squares estimate the Fisher information, with no gradient as large as a weight.
Model with_probes(Model model) {
  Graph& graph = model.graph();
  dequantize(graph);
  quantize(graph, Quantization::int4);
  const size_t base_count = graph.parameters.size();
  const auto scale_of = [](const std::string& module) {
    return module.find(".experts.") == std::string::npos ? std::optional(1.0f) : std::nullopt;
  };
  add_lora(graph, {.rank = kProbeRank, .scale_of = scale_of});
  for (Parameter& probe : std::span(graph.parameters).subspan(base_count))
    probe.initial = probe.name().ends_with(".lora_A.weight") ? Initial{} : Initial{Initial::Kind::normal, 1};
  return model;
}

// Empty if the model does not fit.
FisherByModule estimate_fisher(const Model& model, std::span<const Batch> batches, DeviceContext& device) {
  const Model probed = with_probes(model);
  const int64_t tokens = std::ssize(batches.front().ids);  // no other batch is larger
  const Program program = compile(probed.graph(),
                                  {.purpose = Purpose::train,
                                   .compute_dtype = device.backend->default_compute_dtype(),
                                   .capacity = {tokens, std::ssize(batches.front().offsets) - 1, tokens},
                                   .limits = {tokens},
                                   .recompute = Recompute::blocks},
                                  *device.backend);
  if (plan_memory({&program}, *device.backend).total() > usable_memory(*device.backend)) return {};
  Session session = probed.make_session(device);
  const std::shared_ptr<Executor> executor = session.bind(program);
  const int64_t count = std::clamp<int64_t>(kFisherTokens / tokens, 1, std::ssize(batches));
  Progress progress("sensitivity", count);
  for (int64_t i = 0; i < count; ++i) {
    InterruptionScope::poll();
    Batch batch = batches[i * std::ssize(batches) / count];
    // Random signs cancel the products of different tokens' gradients.
    batch.weights.resize(batch.targets.size());
    for (size_t t = 0; t < batch.weights.size(); ++t) batch.weights[t] = random_bits(0, i, t) & 1 ? 1 : -1;
    executor->run(batch);
    progress.update(i + 1, "");
  }
  FisherByModule fisher;
  const std::vector<Parameter>& parameters = probed.graph().parameters;
  for (int32_t index = 0; index < std::ssize(parameters); ++index) {
    if (!parameters[index].name().ends_with(".lora_A.weight")) continue;
    const std::vector<float> gradient = session.store().read_gradient(index);
    for (const Piece& piece : parameters[index].pieces) {
      std::vector<float>& columns = fisher[piece.name] = std::vector<float>(piece.cols);
      for (int64_t i = piece.row * piece.cols; i < (piece.row + piece.rows) * piece.cols; ++i)
        columns[i % piece.cols] += gradient[i] * gradient[i];
    }
  }
  return fisher;
}

// The rise of the loss, up to a factor that all matrices share.
double rounding_cost(const Tensor& weight, const std::vector<float>& fisher, const BlockFormat& format) {
  const int64_t count = std::min(kSampledRows, weight.rows);
  std::vector<char> blocks(format.row_bytes(weight.cols));
  std::vector<float> rounded(weight.cols);
  double cost = 0;
  for (int64_t i = 0; i < count; ++i) {
    const float* row = weight.row(shuffled(i, weight.rows, 0));
    format.encode(row, fisher.data(), weight.cols, blocks.data());
    format.unpack(blocks.data(), weight.cols, rounded.data());
    for (int64_t col = 0; col < weight.cols; ++col)
      cost += static_cast<double>(fisher[col]) * (row[col] - rounded[col]) * (row[col] - rounded[col]);
  }
  return cost / static_cast<double>(count);
}

struct FormatOptions {
  Piece* piece;
  std::vector<const BlockFormat*> formats;  // by rising size
  std::vector<double> costs;
  size_t chosen = 0;

  int64_t bytes(size_t option) const { return piece->rows * formats[option]->row_bytes(piece->cols); }
};

// Greedily, by the fall in cost for each byte.
void spend_bytes(std::vector<FormatOptions>& matrices, int64_t spare) {
  while (true) {
    FormatOptions* best = nullptr;
    size_t best_option = 0;
    double best_gain = 0;
    for (FormatOptions& matrix : matrices) {
      for (size_t option = matrix.chosen + 1; option < matrix.formats.size(); ++option) {
        const int64_t more = matrix.bytes(option) - matrix.bytes(matrix.chosen);
        const double gain = (matrix.costs[matrix.chosen] - matrix.costs[option]) / static_cast<double>(more);
        if (more > spare || !(gain > best_gain)) continue;
        best = &matrix;
        best_option = option;
        best_gain = gain;
      }
    }
    if (!best) return;
    spare -= best->bytes(best_option) - best->bytes(best->chosen);
    best->chosen = best_option;
  }
}

}  // namespace

void allocate_bits(Model& model, Quantization mix, std::span<const Batch> batches, DeviceContext& device) {
  std::vector<Parameter>& parameters = model.graph().parameters;
  const auto is_movable = [&](const Parameter& parameter) {
    return parameter.role == Parameter::Role::linear && parameter.in_blocks() &&
           !candidate_formats(mix, parameter.cols).empty();
  };
  const auto spare_bytes = [&](const Piece& piece) {
    const BlockFormat& smallest = *candidate_formats(mix, piece.cols).front();
    return piece.rows * (piece.format->row_bytes(piece.cols) - smallest.row_bytes(piece.cols));
  };
  const auto has_spare_bytes = [&](const Parameter& parameter) {
    return is_movable(parameter) && std::ranges::any_of(parameter.pieces, spare_bytes);
  };
  if (std::ranges::none_of(parameters, has_spare_bytes)) return;
  const FisherByModule fisher = estimate_fisher(model, batches, device);
  if (fisher.empty())
    return note("the whole model does not fit in memory, so the usual matrices get the larger formats.");

  const ParameterReader read = read_weights(model, device.threads);
  std::vector<FormatOptions> matrices;
  int64_t spare = 0;
  for (int32_t index = 0; index < std::ssize(parameters); ++index) {
    Parameter& parameter = parameters[index];
    if (!is_movable(parameter)) continue;
    std::vector<float> values = read(index);
    for (Piece& piece : parameter.pieces) {
      const auto columns = fisher.find(lora_stem({}, module_of(piece)) + ".lora_A.weight");
      if (columns == fisher.end()) continue;  // it lies outside the blocks
      spare += spare_bytes(piece);
      FormatOptions& matrix =
          matrices.emplace_back(FormatOptions{&piece, candidate_formats(mix, piece.cols)});
      matrix.costs.resize(matrix.formats.size());
      const Tensor weight = Tensor::dense(&values[piece.row * piece.cols], piece.rows, piece.cols);
      device.threads.for_each(std::ssize(matrix.formats), [&](int64_t option, int) {
        matrix.costs[option] = rounding_cost(weight, columns->second, *matrix.formats[option]);
      });
    }
  }
  spend_bytes(matrices, spare);
  for (const FormatOptions& matrix : matrices) matrix.piece->format = matrix.formats[matrix.chosen];
}

}  // namespace lathe
