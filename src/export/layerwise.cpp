#include "export/layerwise.h"

#include <algorithm>
#include <set>

#include "core/interruption.h"
#include "graph/passes/passes.h"
#include "ops/nn/rope.h"

namespace lathe {

LayerwiseRun::LayerwiseRun(Graph graph, std::vector<Batch> batches, DType compute_dtype,
                           DeviceContext& device)
    : graph_(std::move(graph)),
      batches_(std::move(batches)),
      compute_dtype_(compute_dtype),
      backend_(*device.backend),
      streams_(batches_.size()) {
  for (size_t i = 0; i < graph_.nodes.size(); ++i)
    graph_.nodes[i].each_operand([&](Value value, Access) { last_use_[value.id] = i; });
}

int64_t LayerwiseRun::tokens() const {
  int64_t count = 0;
  for (const Batch& batch : batches_) count += std::ssize(batch.ids);
  return count;
}

std::vector<LayerwiseRun::CutPoint> LayerwiseRun::cut_points(size_t end) const {
  std::vector<CutPoint> found;
  std::set<int32_t> alive;
  if (stream_) alive.insert(stream_.id);
  for (size_t i = start_; i < end; ++i) {
    if (graph_.nodes[i].is<RopeTableOp>()) continue;
    graph_.nodes[i].each_operand([&](Value value, Access access) {
      if (access == Access::write) alive.insert(value.id);
    });
    std::erase_if(alive, [&](int32_t id) { return last_use_.at(id) <= i; });
    if (alive.size() != 1) continue;
    const Value only{*alive.begin()};
    if (only != stream_ && graph_[only].rows == Rows::tokens) found.push_back({i, only});
  }
  return found;
}

Graph LayerwiseRun::part_before(size_t end) const {
  Graph part = graph_;
  part.nodes.clear();
  for (size_t i = 0; i < end; ++i) {
    if (i >= start_ || graph_.nodes[i].is<RopeTableOp>()) part.nodes.push_back(graph_.nodes[i]);
  }
  if (stream_) part[stream_] = {.storage = Storage::cache, .cols = part[stream_].cols};
  return part;
}

void LayerwiseRun::run(Graph part, const std::optional<CutPoint>& cut_point, Session& session,
                       std::span<const Tensor> more_caches,
                       const std::function<void(const Executor&)>& after_batch) {
  Program program{std::move(part), {.compute_dtype = compute_dtype_}};
  if (cut_point) program.graph.output = cut_point->stream;
  RowCounts& capacity = program.options.capacity;
  int64_t& longest = program.options.limits.sequence_length;
  for (const Batch& batch : batches_) {
    capacity.tokens = std::max(capacity.tokens, std::ssize(batch.ids));
    capacity.sequences = std::max(capacity.sequences, std::ssize(batch.offsets) - 1);
    for (const int32_t position : batch.positions) longest = std::max<int64_t>(longest, position + 1);
  }
  capacity.scored = capacity.tokens;
  choose_precision(program.graph, program.options, backend_);
  plan_arena(program, backend_);

  const DType type = backend_.activation_type(compute_dtype_);
  const int64_t rows = capacity.tokens, width = stream_ ? graph_[stream_].cols : 1;
  const Backend::Memory stream = backend_.allocate(rows * width * size_of(type));
  std::vector<Tensor> caches{Tensor::dense(stream.get(), rows, width, type)};
  caches.insert(caches.end(), more_caches.begin(), more_caches.end());
  const std::shared_ptr<Executor> executor = session.bind(std::move(program), caches);
  for (size_t i = 0; i < batches_.size(); ++i) {
    InterruptionScope::poll();
    if (stream_) backend_.upload(stream.get(), streams_[i].data(), std::ssize(streams_[i]));
    executor->run(batches_[i]);
    if (after_batch) after_batch(*executor);
    if (!cut_point) continue;
    streams_[i].resize(executor->output().size() * size_of(type));
    backend_.download(streams_[i].data(), executor->output().data, std::ssize(streams_[i]));
  }
  backend_.synchronize();
  if (!cut_point) return;
  start_ = cut_point->node + 1;
  stream_ = cut_point->stream;
}

}  // namespace lathe
