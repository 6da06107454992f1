#include "export/calibration.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "core/error.h"
#include "core/interruption.h"
#include "core/progress.h"
#include "data/examples/packing.h"
#include "export/gptq.h"
#include "graph/passes/passes.h"
#include "ops/nn/linear.h"
#include "ops/nn/rope.h"
#include "runtime/session.h"
#include "text/text_file.h"
#include "text/tokenizer/plain_text.h"

namespace lathe {
namespace {

constexpr int64_t kWindow = 512;
// Of a longer text, only this much is looked at.
constexpr size_t kMaxTextBytes = 32 << 20;

// Windows from all over the text, each with the BOS that the model expects.
std::vector<Batch> read_batches(const Model& model, const CalibrationOptions& options,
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

// The text waits on the host, as the one activation that is alive between two parts of a block. For each
// layer, a short program runs from there to the layer's input, so only its weights are ever on the device.
class Calibrator {
 public:
  Calibrator(ParameterReader read, const Model& model, DType stored, std::vector<Batch> batches,
             DeviceContext& device, Backend& host)
      : read_(std::move(read)),
        graph_(model.graph()),
        stored_(stored),
        batches_(std::move(batches)),
        streams_(batches_.size()),
        device_(device),
        backend_(*device.backend),
        host_(host),
        compute_dtype_(stored == DType::f32 ? stored : backend_.default_compute_dtype()) {
    specialise(graph_, Purpose::score);  // which also takes the head out of the linear ops
    for (size_t i = 0; i < graph_.nodes.size(); ++i) {
      const Node& node = graph_.nodes[i];
      node.each_operand([&](Value value, Access) { last_use_[value.id] = i; });
      if (!node.is<LinearOp>()) continue;
      const int32_t weight = graph_[node.get<LinearOp>().weight].index;
      if (graph_.parameters[weight].quantized) layers_.emplace(weight, i);
    }
    if (layers_.empty())
      fail_input("{}: has no linear layer that is quantized, so leave --calibration out.", model.name);
    check_amount();
  }

  std::vector<float> read(int32_t index) {
    const auto layer = layers_.find(index);
    if (layer == layers_.end()) return read_(index);
    const Parameter& parameter = graph_.parameters[index];
    if (layer->second < start_) fail("{} was asked for after a later layer", parameter.name());
    const Gptq gptq(advance_to(layer->second), parameter.cols, parameter.name(), host_, device_.threads);
    std::vector<float> values = read_(index);
    gptq.round(Tensor::dense(values.data(), parameter.rows, parameter.cols), *parameter.quantized, stored_);
    std::vector<std::byte>& kept = rounded_[index];
    kept.resize(values.size() * size_of(stored_));
    convert(kept.data(), stored_, values.data(), DType::f32, parameter.size());
    return values;
  }

 private:
  void check_amount() const {
    int64_t tokens = 0, widest = 0;
    for (const Batch& batch : batches_) tokens += std::ssize(batch.ids);
    for (const auto& layer : layers_) widest = std::max(widest, graph_.parameters[layer.first].cols);
    note(fmt::format("calibrating on {} tokens", format_count(tokens)));
    if (tokens < 2 * widest) {
      warn(fmt::format(
          "that is few for layers with {} inputs, and may do worse than plain rounding. Give more "
          "text, or raise --calibration-tokens.",
          widest));
    }
  }

  // The last node in [start_, end) after which its result is all that later ones need, if there is one.
  std::optional<std::pair<size_t, Value>> last_cut_point(size_t end) const {
    std::optional<std::pair<size_t, Value>> cut_point;
    std::set<int32_t> alive;
    if (stream_) alive.insert(stream_.id);
    for (size_t i = start_; i < end; ++i) {
      if (graph_.nodes[i].is<RopeTableOp>()) continue;
      graph_.nodes[i].each_operand([&](Value value, Access access) {
        if (access == Access::write) alive.insert(value.id);
      });
      std::erase_if(alive, [&](int32_t id) { return last_use_.at(id) <= i; });
      if (alive.size() == 1 && Value{*alive.begin()} != stream_) cut_point = {i, {*alive.begin()}};
    }
    return cut_point;
  }

  // Nodes [start_, end), and then the sum that makes the Hessian of the input of node `end`. The Hessian and
  // the stream are bound in the way of a KV cache's layers.
  Program compile_part(size_t end, Value output) const {
    Program program{graph_, {.compute_dtype = compute_dtype_, .limits = {kWindow}}};
    RowCounts& capacity = program.options.capacity;
    for (const Batch& batch : batches_) {
      capacity.tokens = std::max(capacity.tokens, std::ssize(batch.ids));
      capacity.sequences = std::max(capacity.sequences, std::ssize(batch.offsets) - 1);
    }
    Graph& part = program.graph;
    part.nodes.clear();
    for (size_t i = 0; i < end; ++i) {
      if (i >= start_ || graph_.nodes[i].is<RopeTableOp>()) part.nodes.push_back(graph_.nodes[i]);
    }
    const Value x = graph_.nodes[end].get<LinearOp>().x;
    const int64_t width = part[x].cols;
    const Value hessian = part.add(ValueInfo{.storage = Storage::cache,
                                             .rows = Rows::fixed,
                                             .cols = width,
                                             .fixed_rows = width,
                                             .always_f32 = true});
    part.nodes.push_back(graph_.nodes[end].with(LinearBackwardOp{}, {.x = x, .dy = x, .d_weight = hessian}));
    if (stream_) part[stream_] = {.storage = Storage::cache, .cols = part[stream_].cols, .index = 1};
    part.output = output ? output : x;
    for (Parameter& parameter : part.parameters) {
      parameter.quantized.reset();
      parameter.stored = parameter.role == Parameter::Role::vector ? DType::f32 : stored_;
    }
    choose_precision(part, program.options, backend_);
    plan_arena(program, backend_);
    return program;
  }

  void fill(const Parameter& parameter, int32_t index, void* to) const {
    if (const auto kept = rounded_.find(index); kept != rounded_.end()) {
      std::memcpy(to, kept->second.data(), kept->second.size());
    } else {
      convert(to, parameter.stored, read_(index).data(), DType::f32, parameter.size());
    }
  }

  // Runs the text up to the linear op at `end`, and gives the Hessian of its input.
  std::vector<float> advance_to(size_t end) {
    const auto cut_point = last_cut_point(end);
    const Program program = compile_part(end, cut_point ? cut_point->second : Value{});
    const int64_t width = graph_[graph_.nodes[end].get<LinearOp>().x].cols;
    const Backend::Memory hessian = backend_.allocate(4 * width * width);
    run_part(program, Tensor::dense(hessian.get(), width, width), cut_point.has_value());
    if (cut_point) {
      start_ = cut_point->first + 1;
      stream_ = cut_point->second;
      std::erase_if(rounded_, [&](const auto& entry) { return layers_.at(entry.first) < start_; });
    }
    std::vector<float> values(width * width);
    backend_.download(values.data(), hessian.get(), 4 * width * width);
    return values;
  }

  void run_part(const Program& program, const Tensor& hessian, bool keeps_output) {
    const DType type = backend_.activation_type(compute_dtype_);
    const int64_t rows = program.options.capacity.tokens, width = stream_ ? graph_[stream_].cols : 1;
    const Backend::Memory stream = backend_.allocate(rows * width * size_of(type));
    const Tensor bound[] = {hessian, Tensor::dense(stream.get(), rows, width, type)};
    Session session(device_, program.graph.parameters, [&](const Parameter& parameter, void* to) {
      fill(parameter, static_cast<int32_t>(&parameter - session.store().parameters().data()), to);
    });
    const std::shared_ptr<Executor> executor = session.bind(program, bound);
    for (size_t i = 0; i < batches_.size(); ++i) {
      InterruptionScope::poll();
      if (stream_) backend_.upload(stream.get(), streams_[i].data(), std::ssize(streams_[i]));
      executor->run(batches_[i]);
      if (!keeps_output) continue;
      streams_[i].resize(executor->output().size() * size_of(type));
      backend_.download(streams_[i].data(), executor->output().data, std::ssize(streams_[i]));
    }
    backend_.synchronize();
  }

  const ParameterReader read_;
  Graph graph_;
  const DType stored_;
  const std::vector<Batch> batches_;
  std::vector<std::vector<std::byte>> streams_;  // by batch: the value `stream_`, which node `start_` finds
  DeviceContext& device_;
  Backend &backend_, &host_;
  const DType compute_dtype_;
  std::map<int32_t, size_t> last_use_;                 // a node, by value
  std::map<int32_t, size_t> layers_;                   // a node, by the parameter to round
  std::map<int32_t, std::vector<std::byte>> rounded_;  // the weights from `start_` on that are done
  size_t start_ = 0;
  Value stream_;
};

}  // namespace

ParameterReader calibrated(ParameterReader read, const Model& model, DType stored,
                           const CalibrationOptions& options, DeviceContext& device, Backend& host) {
  const auto calibrator = std::make_shared<Calibrator>(std::move(read), model, stored,
                                                       read_batches(model, options, device), device, host);
  return [calibrator](int32_t index) { return calibrator->read(index); };
}

}  // namespace lathe
