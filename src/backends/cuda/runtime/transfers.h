#pragma once

#include <array>
#include <memory>

#include "backends/cuda/runtime/context.h"

namespace lathe::cuda {

using Event = std::shared_ptr<CUevent_st>;
Event make_event(unsigned flags);

// Copies between host and device through a ring of pinned buffers. An upload waits only when the whole ring
// is still in flight, so the host can fill one buffer while the device takes another.
class Transfers {
 public:
  explicit Transfers(cudaStream_t stream);

  void upload(void* to, const void* from, int64_t bytes);
  void download(void* to, const void* from, int64_t bytes);

 private:
  // Long enough to reach the bus's speed; pinning more would only delay the start.
  static constexpr int64_t kBufferBytes = 8 << 20;
  static constexpr int kBuffers = 4;

  std::byte* reserve(int64_t bytes);

  cudaStream_t stream_;
  std::shared_ptr<void> pinned_;
  std::array<Event, kBuffers> emptied_;
  int current_ = 0;
  int64_t used_ = 0;  // of the current buffer
};

}  // namespace lathe::cuda
