#pragma once

#include <vector>

#include "runtime/device_context.h"
#include "runtime/parameters/parameter_store.h"

namespace lathe {

// The gradients of what several tensor ranks hold alike: norms, routers, one of LoRA's two matrices, and KV
// heads if there are fewer of those than ranks. The backward pass leaves each of those ranks only a term.
class SharedGradients {
 public:
  // It is idle unless the store holds a tensor rank's parts.
  SharedGradients(DeviceContext& device, ParameterStore& store);

  // Sums the terms, after the store has summed over the data ranks. All holders get the same bits.
  void sum();

  // The parts of `range`, in the store's gradients(), that this rank adds to the norm. Of the ranks that
  // share an element, only the first does.
  std::vector<ElementRange> counted_in(ElementRange range) const;
  // Sums f32 values on the device over the tensor ranks.
  void sum_over_ranks(const Tensor& values);

 private:
  struct Shared {
    ElementRange range;  // in the store's gradients()
    int64_t place = 0;   // in the buffer
    bool counted = false;
  };

  ParameterStore& store_;
  Communicator* communicator_ = nullptr;
  std::vector<Shared> shared_;  // rising
  Backend::Memory buffer_;
  int64_t buffer_size_ = 0;
};

// The most memory that it takes for these parameters, on one of so many tensor ranks.
int64_t shared_gradient_bytes(const std::vector<Parameter>& parameters, int64_t ranks);

}  // namespace lathe
