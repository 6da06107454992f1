#include "export/calibration.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "core/progress.h"
#include "data/examples/packing.h"
#include "export/rounding.h"
#include "graph/passes/passes.h"
#include "graph/passes/quantize.h"
#include "ops/nn/linear.h"
#include "text/text_file.h"
#include "text/tokenizer/plain_text.h"

namespace lathe {
namespace {

constexpr int64_t kWindow = 512;
// Of a longer text, only this much is looked at.
constexpr size_t kMaxTextBytes = 32 << 20;

// The graph that the text runs through. It reads rounded weights as floats.
Graph graph_in_floats(Graph graph, DType stored) {
  specialise(graph, Purpose::score);  // which also takes the head out of the linear ops
  dequantize(graph);
  for (Parameter& parameter : graph.parameters)
    parameter.stored = parameter.role == Parameter::Role::vector ? DType::f32 : stored;
  return graph;
}

}  // namespace

std::vector<Batch> read_calibration_batches(const Model& model, const CalibrationOptions& options,
                                            DeviceContext& device) {
  const Tokenizer& tokenizer = *model.required_text().tokenizer;
  const std::vector<TokenId> opening = encode_opening(tokenizer, "").ids;
  const std::vector<TokenId> ids =
      encode_long_text(tokenizer, TextStream(options.text).read(kMaxTextBytes), device.threads);
  if (ids.size() < opening.size() + 2)
    fail_input("{}: has fewer than two tokens. Calibrate on text like the model's own.",
               options.text.string());
  model.check_ids(ids, options.text.string());
  const int64_t length = std::min({kWindow, model.architecture.context_length, options.tokens});
  std::vector<std::vector<TokenId>> windows = windows_of(ids, length);
  const int64_t count = std::min(std::ssize(windows), options.tokens / length);
  const int64_t in_batch = std::max<int64_t>(device.backend->full_speed_tokens() / length, 1);
  std::vector<Batch> batches(ceil_div(count, in_batch));
  for (int64_t i = 0; i < count; ++i) {
    std::vector<TokenId>& window = windows[i * std::ssize(windows) / count];
    std::copy_n(opening.begin(), std::min(opening.size(), window.size()), window.begin());
    batches[i / in_batch].add(fully_trained(window), 0);
  }
  return batches;
}

Calibrator::Calibrator(ParameterReader read, const Model& model, DType stored, std::vector<Batch> batches,
                       DeviceContext& device, Backend& host, ColumnPlaces column_places)
    : read_(std::move(read)),
      parameters_(model.graph().parameters),
      stored_(stored),
      device_(device),
      host_(host),
      column_places_(std::move(column_places)),
      run_(graph_in_floats(model.graph(), stored), std::move(batches),
           stored == DType::f32 ? stored : device.backend->default_compute_dtype(), device) {
  const Graph& graph = run_.graph();
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    if (!graph.nodes[i].is<LinearOp>()) continue;
    const int32_t weight = graph[graph.nodes[i].get<LinearOp>().weight].index;
    if (parameters_[weight].quantized || parameters_[weight].in_blocks()) layers_.emplace(weight, i);
  }
  if (layers_.empty())
    fail_input("{}: has no linear layer that is quantized, so leave --calibration out.", model.name);
  check_amount(run_.tokens());
}

void Calibrator::check_amount(int64_t tokens) const {
  int64_t widest = 0;
  for (const auto& layer : layers_) widest = std::max(widest, parameters_[layer.first].cols);
  note(fmt::format("calibrating on {} tokens", format_count(tokens)));
  if (tokens < 2 * widest) {
    warn(
        fmt::format("that is few for layers with {} inputs, and may do worse than plain rounding. Give more "
                    "text, or raise --calibration-tokens.",
                    widest));
  }
}

std::vector<float> Calibrator::read(int32_t index) {
  blocks_.clear();
  const auto layer = layers_.find(index);
  if (layer == layers_.end()) return read_(index);
  const Parameter& parameter = parameters_[index];
  if (layer->second < run_.start()) fail("{} was asked for after a later layer", parameter.name());
  const Gptq gptq(advance_to(layer->second), parameter.cols, parameter.name(), host_, device_.threads);
  std::vector<float> values = read_(index);
  const Tensor weight = Tensor::dense(values.data(), parameter.rows, parameter.cols);
  if (parameter.quantized) {
    round_on_plain_grid(gptq, weight, *parameter.quantized, stored_, host_);
  } else {
    for (const Piece& piece : parameter.pieces) {
      blocks_[piece.name] = round_to_blocks(gptq, weight.row_range(piece.row, piece.rows), *piece.format,
                                            column_places_(piece), device_.threads);
    }
  }
  std::vector<std::byte>& kept = rounded_[index];
  kept.resize(values.size() * size_of(stored_));
  convert(kept.data(), stored_, values.data(), DType::f32, parameter.size());
  return values;
}

const std::string* Calibrator::blocks_of(const Piece& piece) const {
  const auto found = blocks_.find(piece.name);
  return found == blocks_.end() ? nullptr : &found->second;
}

void Calibrator::fill(const Parameter& parameter, int32_t index, void* to) const {
  if (const auto kept = rounded_.find(index); kept != rounded_.end()) {
    std::memcpy(to, kept->second.data(), kept->second.size());
  } else {
    convert(to, parameter.stored, read_(index).data(), DType::f32, parameter.size());
  }
}

// Runs the text up to the linear op at `end`, and gives the Hessian of its input. That is summed in a second
// layer of the cache.
std::vector<float> Calibrator::advance_to(size_t end) {
  const Node& layer = run_.graph().nodes[end];
  Graph part = run_.part_before(end);
  const Value x = part.output = layer.get<LinearOp>().x;
  const int64_t width = part[x].cols;
  const Value sum = part.add(ValueInfo{.storage = Storage::cache,
                                       .rows = Rows::fixed,
                                       .cols = width,
                                       .fixed_rows = width,
                                       .index = 1,
                                       .always_f32 = true});
  part.nodes.push_back(layer.with(LinearBackwardOp{}, {.x = x, .dy = x, .d_weight = sum}));

  Backend& backend = *device_.backend;
  const Backend::Memory memory = backend.allocate(4 * width * width);
  const Tensor hessian = Tensor::dense(memory.get(), width, width);
  const std::vector<LayerwiseRun::CutPoint> cut_points = run_.cut_points(end);
  Session session(device_, part.parameters, [&](const Parameter& parameter, void* to) {
    fill(parameter, static_cast<int32_t>(&parameter - session.store().parameters().data()), to);
  });
  run_.run(std::move(part), cut_points.empty() ? std::nullopt : std::optional(cut_points.back()), session,
           {&hessian, 1});
  std::erase_if(rounded_, [&](const auto& entry) { return layers_.at(entry.first) < run_.start(); });
  std::vector<float> values(width * width);
  backend.download(values.data(), memory.get(), 4 * width * width);
  return values;
}

}  // namespace lathe
