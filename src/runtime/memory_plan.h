#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graph/program.h"

namespace lathe {

struct DeviceContext;

// What the programs of one session will allocate on the device, in bytes.
struct MemoryPlan {
  int64_t frozen_weights = 0;
  int64_t trained_weights = 0;  // masters and their derived copies
  int64_t gradients = 0;
  int64_t optimizer = 0;
  int64_t activations = 0;  // the shared arena, so those of the largest program
  int64_t kv_cache = 0;

  int64_t total() const {
    return frozen_weights + trained_weights + gradients + optimizer + activations + kv_cache;
  }
  // The parts above by name, then the total.
  std::vector<std::pair<std::string, int64_t>> parts() const;
  // One indented line for each part that is not empty.
  std::string table() const;
};

// For programs of one session. The KV cache is left to the caller.
MemoryPlan plan_memory(const std::vector<const Program*>& programs, const Backend& backend);

// What plans may fill: the device's free memory, less a margin for buffers that no plan counts.
int64_t usable_memory(const Backend& backend);
// A rank's share of that. CPU ranks on one machine divide its memory.
int64_t usable_memory_of_rank(const DeviceContext& device);
inline int64_t usable_share(int64_t free_bytes) { return free_bytes / 100 * 95; }

// Throws InputError with the plan and `remedy` if it needs more than that, or than `usable`.
void require_fit(const MemoryPlan& plan, const Backend& backend, std::string_view remedy,
                 std::optional<int64_t> usable = {});

// The bytes that each rank sends in a step that runs a training program `micro_batches` times.
int64_t traffic_per_step(const Program& program, int64_t micro_batches);

}  // namespace lathe
