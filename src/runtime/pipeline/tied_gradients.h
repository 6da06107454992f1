#pragma once

#include <memory>
#include <vector>

#include "runtime/session.h"

namespace lathe {

// The first and the last stage of a pipeline each hold an embedding that is tied to the head. Both get the
// sum of its two gradients, so they make the same update and their copies stay equal.
class TiedGradients {
 public:
  explicit TiedGradients(Session& session);

  // After the sums over the other axes.
  void sum();

  // The parts of `range`, in the store's gradients(), that this stage adds to the norm. A tied gradient
  // counts on the first stage only.
  std::vector<ElementRange> counted_in(ElementRange range) const;
  // Sums f32 values on the device over the stages.
  void sum_over_stages(const Tensor& values);

 private:
  DeviceContext& device_;
  ParameterStore& store_;
  std::vector<ElementRange> tied_;  // in the store's gradients(), rising
  std::unique_ptr<Ranks> ends_;
  std::unique_ptr<Communicator> communicator_;
};

}  // namespace lathe
