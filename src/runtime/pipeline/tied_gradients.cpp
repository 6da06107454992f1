#include "runtime/pipeline/tied_gradients.h"

#include <algorithm>

namespace lathe {

TiedGradients::TiedGradients(Session& session) : device_(session.device()), store_(session.store()) {
  for (int32_t i = 0; i < std::ssize(store_.parameters()); ++i) {
    const Parameter& parameter = store_.parameters()[i];
    if (parameter.trained && parameter.placement == Placement::both_ends)
      tied_.push_back({store_.offset_of(i), store_.sharding().kept(parameter)});
  }
  if (tied_.empty()) return;
  std::ranges::sort(tied_, {}, &ElementRange::first);
  const Ranks& stages = device_.mesh.pipeline();
  ends_ = std::make_unique<Ranks>(stages, std::vector{0, stages.size() - 1}, Overlap::no);
  communicator_ = session.backend().connect(*ends_);
}

void TiedGradients::sum() {
  for (const ElementRange& range : tied_)
    communicator_->wait(communicator_->all_reduce(store_.gradients().row(0) + range.first, range.count));
}

std::vector<ElementRange> TiedGradients::counted_in(ElementRange range) const {
  if (device_.mesh.pipeline().rank() == 0) return {range};
  const int64_t end = range.first + range.count;
  std::vector<ElementRange> counted;
  int64_t next = range.first;
  for (const ElementRange& tied : tied_) {
    if (const int64_t stop = std::min(tied.first, end); stop > next) counted.push_back({next, stop - next});
    next = std::max(next, tied.first + tied.count);
  }
  if (next < end) counted.push_back({next, end - next});
  return counted;
}

void TiedGradients::sum_over_stages(const Tensor& values) {
  if (device_.mesh.pipeline().size() == 1) return;
  Communicator& stages = device_.communicator(MeshAxis::pipeline);
  stages.wait(stages.all_reduce(values.row(0), values.size()));
}

}  // namespace lathe
