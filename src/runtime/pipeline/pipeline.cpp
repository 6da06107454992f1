#include "runtime/pipeline/pipeline.h"

#include "graph/passes/pipeline/schedule.h"

namespace lathe {
namespace {

std::vector<StagePass> passes_of(const Program& program, int64_t micro_batches) {
  std::vector<StagePass> passes = one_forward_one_backward(program.graph.pipeline, micro_batches);
  if (program.options.purpose != Purpose::train)
    std::erase_if(passes, [](const StagePass& pass) { return pass.backward; });
  return passes;
}

// Appends the log-probabilities that `weigh` gets to `seen`.
Weigh recording(Weigh weigh, std::vector<float>& seen) {
  return [weigh = std::move(weigh), &seen](std::span<const float> log_probs, std::span<float> weights) {
    seen.insert(seen.end(), log_probs.begin(), log_probs.end());
    weigh(log_probs, weights);
  };
}

}  // namespace

Pipeline::Pipeline(DeviceContext& device)
    : ranks_(device.mesh.pipeline()),
      trace_(device.trace.get()),
      communicator_(ranks_.size() > 1 ? &device.communicator(MeshAxis::pipeline) : nullptr) {}

void Pipeline::run(Executor& stage, std::span<const Batch> batches, bool ends_step,
                   const WeighFor& weigh_for) {
  const PipelineRank rank = stage.program().graph.pipeline;
  std::vector<float> log_probs;
  Transfer out;
  for (const auto [index, backward] : passes_of(stage.program(), std::ssize(batches))) {
    const Batch& batch = batches[index];
    const bool is_final = ends_step && &batch == &batches.back();
    // One call sends the result of the pass before and receives the input of this one. Neighbours that did
    // these in turn would each wait for the other to receive.
    exchange(out, stage.message(batch, {.sends = false, .backward = backward}));
    if (!rank.is_last()) {
      const int64_t slot = index % most_in_flight(rank);
      backward ? stage.run_backward(batch, slot, is_final) : stage.run_forward(batch, slot);
    } else if (!backward) {  // the last stage goes straight on to the backward pass
      stage.run(batch, is_final, weigh_for ? recording(weigh_for(batch), log_probs) : Weigh());
    }
    out = stage.message(batch, {.sends = true, .backward = backward});
  }
  exchange(out, {});
  if (weigh_for && stages() > 1) share_log_probs(log_probs, batches, weigh_for);
}

void Pipeline::exchange(Transfer out, Transfer in) {
  if (out.bytes == 0 && in.bytes == 0) return;
  Trace::record(trace_, "send_receive", "",
                [&] { communicator_->wait(communicator_->send_receive(out, in)); });
}

void Pipeline::share_log_probs(std::vector<float>& log_probs, std::span<const Batch> batches,
                               const WeighFor& weigh_for) {
  const int last = stages() - 1;
  std::vector<PeerMessage> messages(stages());
  if (ranks_.rank() == last) {
    for (int stage = 0; stage < last; ++stage) messages[stage].out = std::as_bytes(std::span(log_probs));
    return ranks_.exchange(messages);
  }
  for (const Batch& batch : batches) log_probs.resize(log_probs.size() + batch.scored_rows.size());
  messages[last].in = std::as_writable_bytes(std::span(log_probs));
  ranks_.exchange(messages);
  std::span<const float> rest = log_probs;
  for (const Batch& batch : batches) {
    std::vector<float> weights = batch.weights;
    weights.resize(batch.scored_rows.size(), 1);
    weigh_for(batch)(rest.first(weights.size()), weights);
    rest = rest.subspan(weights.size());
  }
}

}  // namespace lathe
