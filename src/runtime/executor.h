#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "graph/program.h"
#include "ops/boundary.h"
#include "runtime/arena.h"
#include "runtime/batch.h"
#include "runtime/parameters/parameter_store.h"
#include "runtime/tensor_group.h"
#include "runtime/trace.h"

namespace lathe {

// Gets the log-probability of each scored row's target, and may change that row's weight in the gradient.
using Weigh = std::function<void(std::span<const float> log_probs, std::span<float> weights)>;

// A program bound to memory. After construction a run allocates nothing on the device, and waits for it only
// to call a Weigh. Where the backend can, a step that adds one token to each sequence is recorded once and
// then replayed.
class Executor {
 public:
  // Session::bind() makes these. `trace` may be null, and so may `tensor_group` unless the graph is split.
  Executor(Program program, ParameterStore& store, Arena& arena, Trace* trace,
           std::span<const Tensor> caches = {}, Communicator* tensor_group = nullptr);
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;

  const Program& program() const { return program_; }

  // On many ranks, a batch may be empty, and gradients are summed in the run that `ends_step`.
  // `weigh` is called once, even for an empty batch: between the forward and backward passes if the program
  // `weighs_tokens`, and otherwise at the end, when the weights no longer count.
  void run(const Batch& batch, bool ends_step = true, const Weigh& weigh = {});

  // The halves of run() on a stage of a pipeline other than the last. The activations wait in `slot`, while
  // other micro-batches run.
  void run_forward(const Batch& batch, int64_t slot);
  void run_backward(const Batch& batch, int64_t slot, bool ends_step);
  // What a pass leaves for a neighbouring stage, or where it expects that stage's values. It may be empty.
  Transfer message(const Batch& batch, BoundaryOp which);

  // The last run's logits or losses, on the device. They lie in the arena, so they last only until any
  // program of the session runs, or the arena is resized. Calling this later throws.
  Tensor output() const;
  // These wait for the device.
  std::vector<float> read_output() const;
  // The sum of all losses since the last call. It is kept outside the arena.
  double take_loss_sum(Loss loss = Loss::tokens);

 private:
  Tensor bind(Value value, std::span<const Tensor> caches);
  void bind_to_arena();
  void select_slot(int64_t slot);
  std::byte* message_buffer(bool sends) const;
  RowCounts counts_of(const Batch& batch) const;
  void begin_run(const Batch& batch);
  void upload(const Batch& batch);
  void launch(size_t begin, size_t end, bool ends_step);
  void await_weights(const Node& node);
  void cross_boundary(size_t index, int64_t& position);
  void size_instructions();
  bool is_decoding_step(const Batch& batch) const;
  void replay(const Batch& batch);

  const Program program_;
  ParameterStore& store_;
  Backend& backend_;
  Arena& arena_;
  Trace* trace_;
  std::optional<TensorGroup> tensor_group_;
  const std::byte* arena_address_ = nullptr;  // what the tensors, instructions and recordings point into
  uint64_t arena_version_ = 0;                // of the last run
  Backend::Memory loss_sum_, input_memory_;
  std::vector<Value> inputs_;  // in the order in which they lie in input_memory_
  std::vector<std::byte> staged_inputs_;
  std::vector<float> weights_, scales_;  // by scored row
  OwnIds own_ids_;
  std::vector<Tensor> tensors_;  // by value
  std::vector<Instruction> instructions_;
  RowCounts counts_;    // as launched
  int64_t scored_ = 0;  // without the rows that pad a recorded step
  Batch padded_step_;
  std::map<int64_t, std::function<void()>> recordings_;  // by row count
};

}  // namespace lathe
