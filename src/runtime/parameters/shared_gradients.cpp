#include "runtime/parameters/shared_gradients.h"

#include <algorithm>

#include "graph/tensor_part.h"

namespace lathe {
namespace {

// As stripes of the rank's own elements.
Stripes shared_elements(const Parameter& parameter, int64_t ranks) {
  if (!parameter.part) return {{0, parameter.size(), ranks}};
  const Stripes& stripes = parameter.part->stripes;
  const bool by_rows = parameter.part->axis == TensorPart::Axis::rows;
  Stripes shared;
  for (const Stripe& stripe : stripes) {
    if (stripe.sharers == 1) continue;
    const int64_t first = held_below(stripes, stripe.first), unit = by_rows ? parameter.cols : 1;
    for (int64_t row = 0; row < (by_rows ? 1 : parameter.rows); ++row)
      shared.push_back({row * parameter.cols + first * unit, stripe.count * unit, stripe.sharers});
  }
  return shared;
}

}  // namespace

// Ranks that share elements have parts of one shape, so ZeRO leaves each of them the same ones. In the
// buffer, each group of sharers has a place of its own, and one all-reduce serves them all.
SharedGradients::SharedGradients(DeviceContext& device, ParameterStore& store) : store_(store) {
  const std::vector<Parameter>& parameters = store.parameters();
  if (!has_parts(parameters)) return;
  communicator_ = &device.communicator(MeshAxis::tensor);
  const Ranks& group = device.mesh.tensor();
  for (int32_t i = 0; i < std::ssize(parameters); ++i) {
    if (!parameters[i].trained) continue;
    const ElementRange held = store.held_by(device.mesh.data().rank(), i);
    for (const Stripe& s : clipped(shared_elements(parameters[i], group.size()), held.first, held.count)) {
      shared_.push_back({{store.offset_of(i) + s.first - held.first, s.count},
                         buffer_size_ + group.rank() / s.sharers * s.count,
                         group.rank() % s.sharers == 0});
      buffer_size_ += group.size() / s.sharers * s.count;
    }
  }
  std::ranges::sort(shared_, {}, [](const Shared& shared) { return shared.range.first; });
  buffer_ = store.backend().allocate(4 * buffer_size_);
}

void SharedGradients::sum() {
  if (shared_.empty()) return;
  Backend& backend = store_.backend();
  const Tensor gradients = store_.gradients(), buffer = Tensor::dense(buffer_.get(), 1, buffer_size_);
  backend.zero(buffer.data, 4 * buffer_size_);
  for (const Shared& s : shared_)
    backend.copy(buffer.address(0, s.place), gradients.address(0, s.range.first), 4 * s.range.count);
  sum_over_ranks(buffer);
  for (const Shared& s : shared_)
    backend.copy(gradients.address(0, s.range.first), buffer.address(0, s.place), 4 * s.range.count);
}

std::vector<ElementRange> SharedGradients::counted_in(ElementRange range) const {
  const int64_t end = range.first + range.count;
  std::vector<ElementRange> counted;
  int64_t next = range.first;
  for (const Shared& s : shared_) {
    if (s.counted || s.range.first < range.first || s.range.first >= end) continue;
    if (s.range.first > next) counted.push_back({next, s.range.first - next});
    next = s.range.first + s.range.count;
  }
  if (next < end) counted.push_back({next, end - next});
  return counted;
}

void SharedGradients::sum_over_ranks(const Tensor& values) {
  if (communicator_) communicator_->wait(communicator_->all_reduce(values.row(0), values.size()));
}

int64_t shared_gradient_bytes(const std::vector<Parameter>& parameters, int64_t ranks) {
  int64_t bytes = 0;
  for (const Parameter& parameter : parameters) {
    if (ranks == 1 || !parameter.trained) continue;
    for (const Stripe& stripe : shared_elements(parameter, ranks))
      bytes += 4 * (ranks / stripe.sharers) * stripe.count;
  }
  return bytes;
}

}  // namespace lathe
