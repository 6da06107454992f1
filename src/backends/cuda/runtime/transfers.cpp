#include "backends/cuda/runtime/transfers.h"

#include <cstring>

namespace lathe::cuda {

Event make_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "creating an event");
  return {event, cudaEventDestroy};
}

Transfers::Transfers(cudaStream_t stream) : stream_(stream) {
  void* memory = nullptr;
  check(cudaMallocHost(&memory, kBuffers * kBufferBytes), "pinning host memory");
  pinned_ = {memory, cudaFreeHost};
  for (Event& event : emptied_) event = make_event(cudaEventDisableTiming);
}

std::byte* Transfers::reserve(int64_t bytes) {
  if (used_ + bytes > kBufferBytes) {
    check(cudaEventRecord(emptied_[current_].get(), stream_), "copying");
    current_ = (current_ + 1) % kBuffers;
    used_ = 0;
    check(cudaEventSynchronize(emptied_[current_].get()), "copying");
  }
  std::byte* place = static_cast<std::byte*>(pinned_.get()) + current_ * kBufferBytes + used_;
  used_ += round_up(bytes, 256);
  return place;
}

void Transfers::upload(void* to, const void* from, int64_t bytes) {
  for (int64_t done = 0; done < bytes; done += kBufferBytes) {
    const int64_t count = std::min(kBufferBytes, bytes - done);
    void* staged = std::memcpy(reserve(count), static_cast<const std::byte*>(from) + done, count);
    check(cudaMemcpyAsync(static_cast<std::byte*>(to) + done, staged, count, cudaMemcpyHostToDevice, stream_),
          "copying to the GPU");
  }
}

void Transfers::download(void* to, const void* from, int64_t bytes) {
  for (int64_t done = 0; done < bytes; done += kBufferBytes) {
    const int64_t count = std::min(kBufferBytes, bytes - done);
    void* staged = reserve(count);
    check(cudaMemcpyAsync(staged, static_cast<const std::byte*>(from) + done, count, cudaMemcpyDeviceToHost,
                          stream_),
          "copying from the GPU");
    check(cudaStreamSynchronize(stream_), "running kernels");
    std::memcpy(static_cast<std::byte*>(to) + done, staged, count);
  }
}

}  // namespace lathe::cuda
