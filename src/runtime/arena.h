#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/backend.h"

namespace lathe {

// The device memory for temporaries and workspaces. Programs run one at a time, so they can all share one.
// Its contents are undefined when a run begins, and only the run's output is left in it at the end.
class Arena {
 public:
  explicit Arena(Backend& backend) : backend_(backend) {}
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  std::byte* data() const { return static_cast<std::byte*>(memory_.get()); }
  int64_t size() const { return size_; }

  // Waits for the device, and discards the contents. The old block is freed first, so two never coexist. If
  // the allocation throws, the arena is left empty.
  void resize(int64_t bytes);

  // Changes whenever the contents are discarded, by resize() or for a new run.
  uint64_t version() const { return version_; }
  uint64_t begin_run() { return ++version_; }

 private:
  Backend& backend_;
  Backend::Memory memory_;
  int64_t size_ = 0;
  uint64_t version_ = 1;
};

}  // namespace lathe
