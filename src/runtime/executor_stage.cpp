// The part of Executor that only the stages of a pipeline need.
#include "graph/passes/pipeline/stages.h"
#include "runtime/executor.h"

namespace lathe {

void Executor::run_forward(const Batch& batch, int64_t slot) {
  begin_run(batch);
  upload(batch);
  select_slot(slot);
  launch(0, backward_start(program_.graph), /*ends_step=*/false);
}

void Executor::run_backward(const Batch& batch, int64_t slot, bool ends_step) {
  begin_run(batch);
  upload(batch);
  select_slot(slot);
  launch(backward_start(program_.graph), instructions_.size(), ends_step);
}

void Executor::select_slot(int64_t slot) {
  for (size_t id = 0; id < tensors_.size(); ++id) {
    if (program_.graph.values[id].storage == Storage::temporary &&
        program_.offsets[id] >= program_.slot_offset)
      tensors_[id].data = arena_.data() + program_.offsets[id] + slot * program_.slot_bytes;
  }
  size_instructions();
}

std::byte* Executor::message_buffer(bool sends) const {
  return arena_.data() + program_.arena_bytes - (sends ? 1 : 2) * program_.message_bytes;
}

Transfer Executor::message(const Batch& batch, BoundaryOp which) {
  const int64_t bytes = batch.ids.empty() ? 0 : message_bytes(program_.graph, which, counts_of(batch));
  if (bytes == 0) return {};
  bind_to_arena();
  const int peer = program_.graph.pipeline.stage + (which.sends == which.backward ? -1 : 1);
  return {peer, message_buffer(which.sends), bytes};
}

void Executor::cross_boundary(size_t index, int64_t& position) {
  if (counts_.tokens == 0) return;
  const Node& node = program_.graph.nodes[index];
  const bool sends = node.op.as<BoundaryOp>().sends;
  const Value value = sends ? node.get<BoundaryOp>().sent : node.get<BoundaryOp>().received;
  const ValueInfo& info = program_.graph[value];
  void *in_arena = tensors_[value.id].data, *in_message = message_buffer(sends) + position;
  Trace::record(trace_, name_of(node.op), node.name, [&] {
    backend_.copy(sends ? in_message : in_arena, sends ? in_arena : in_message,
                  info.row_count(counts_) * info.cols * size_of(info.form.dtype));
  });
  position += bytes_in_message(info, counts_);
}

}  // namespace lathe
