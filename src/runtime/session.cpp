#include "runtime/session.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "graph/tensor_part.h"

namespace lathe {

Session::Session(DeviceContext& device, std::vector<Parameter> parameters, ParameterSource source,
                 std::optional<int64_t> zero_stage)
    : device_(device),
      arena_(*device.backend),
      store_(*device.backend, std::move(parameters), std::move(source),
             zero_stage ? &device.mesh.data() : nullptr, zero_stage.value_or(0)) {}

std::shared_ptr<Executor> Session::bind(Program program, std::span<const Tensor> caches) {
  std::erase_if(programs_, [](const auto& bound) { return bound.expired(); });
  const TensorRank split = program.graph.tensor;
  const Ranks& group = device_.mesh.tensor();
  if (has_parts(store_.parameters()) ? split.size != group.size() || split.rank != group.rank()
                                     : split.size > 1)
    fail("the program was compiled for another tensor rank than its session's");
  auto executor =
      std::make_shared<Executor>(std::move(program), store_, arena_, device_.trace.get(), caches,
                                 split.size > 1 ? &device_.communicator(MeshAxis::tensor) : nullptr);
  programs_.push_back(executor);
  return executor;
}

void Session::trim_arena(int64_t next_bytes) {
  int64_t largest = next_bytes;
  for (const auto& bound : programs_) {
    if (const auto executor = bound.lock()) largest = std::max(largest, executor->program().arena_bytes);
  }
  if (largest < arena_.size()) arena_.resize(largest);
}

int64_t Session::arena_growth(const Program& program) const {
  return std::max<int64_t>(program.arena_bytes - arena_.size(), 0);
}

}  // namespace lathe
