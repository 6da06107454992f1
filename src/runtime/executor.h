#pragma once

#include <functional>
#include <map>
#include <vector>

#include "graph/program.h"
#include "runtime/batch.h"
#include "runtime/parameter_store.h"
#include "runtime/trace.h"

namespace lathe {

// A program bound to memory. After construction a run allocates nothing on the device and never waits for it.
// Where the backend can, a step that adds one token to each sequence is recorded once and then replayed.
class Executor {
 public:
  // `caches` are a KV cache's layers, for a program that decodes. `trace` may be null.
  Executor(Program program, ParameterStore& store, Trace* trace, std::span<const Tensor> caches = {});
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;

  const Program& program() const { return program_; }

  // On many ranks, a batch may be empty, and gradients are summed in the run that `ends_step`.
  void run(const Batch& batch, bool ends_step = true);

  // The last run's logits or losses, on the device.
  Tensor output() const;
  // These wait for the device.
  std::vector<float> read_output() const;
  // The sum of all losses since the last call.
  double take_loss_sum();

 private:
  Tensor bind(Value value, std::span<const Tensor> caches);
  void upload(const Batch& batch);
  void size_instructions();
  bool is_decoding_step(const Batch& batch) const;
  void replay(const Batch& batch);

  const Program program_;
  ParameterStore& store_;
  Backend& backend_;
  Trace* trace_;
  Backend::Memory arena_, loss_sum_, input_memory_;
  std::vector<Value> inputs_;  // in the order in which they lie in input_memory_
  std::vector<std::byte> staged_inputs_;
  std::vector<Tensor> tensors_;  // by value
  std::vector<Instruction> instructions_;
  RowCounts counts_;    // as launched
  int64_t scored_ = 0;  // without the rows that fill up a recorded step
  Batch filled_step_;
  std::map<int64_t, std::function<void()>> recordings_;  // by row count
};

}  // namespace lathe
