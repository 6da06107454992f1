// The calls of the CUDA runtime that the backend makes. Streams share one queue, except those with a
// priority.
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "backends/emulated_cuda/threads.h"

using Clock = std::chrono::steady_clock;

namespace lathe::emulation {

struct Queue {
  std::deque<std::function<void()>> work;
  std::atomic<int64_t> done = 0;

  int64_t end() const { return done + std::ssize(work); }
  void run_until(int64_t place) {
    for (; done < place; ++done, work.pop_front()) work.front()();
  }
};

const std::shared_ptr<Queue> common_queue = std::make_shared<Queue>();

}  // namespace lathe::emulation

struct CUstream_st {
  std::shared_ptr<lathe::emulation::Queue> queue = lathe::emulation::common_queue;
};
struct CUevent_st : CUstream_st {
  int64_t place = 0;  // it has happened once this much work is done
  std::shared_ptr<Clock::time_point> time = std::make_shared<Clock::time_point>();
};
struct CUgraph_st {
  std::vector<std::function<void()>> work;
};
struct CUgraphExec_st : CUgraph_st {};

namespace lathe::emulation {
namespace {

// An H100's instructions, with few SMs and the shared memory of the smallest GPUs.
constexpr int kSmCount = 8;
constexpr size_t kSharedBytes = 99 << 10;
// Static shared arrays count against a kernel's limit; this many bytes of them are assumed.
constexpr size_t kStaticBytes = 2 << 10;

std::unique_ptr<CUgraph_st> capture;
std::map<const void*, size_t> shared_limits;

Queue& queue_of(cudaStream_t stream) { return stream ? *stream->queue : *common_queue; }

cudaError_t wait_for(Queue& queue, int64_t place) {
  if (capture) return cudaErrorStreamCaptureUnsupported;
  counters.waits += queue.done < place;
  queue.run_until(place);
  return cudaSuccess;
}

template <class T>
cudaError_t give(T* to, std::type_identity_t<T> value) {
  *to = value;
  return cudaSuccess;
}

template <class T>
cudaError_t destroy(T* object) {
  delete object;
  return cudaSuccess;
}

}  // namespace

void enqueue(std::function<void()> work, cudaStream_t stream) {
  if (capture) return capture->work.push_back(std::move(work));
  queue_of(stream).work.push_back(std::move(work));
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, std::function<void()> body) {
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (grid.x == 0 || grid.x > INT32_MAX || grid.y == 0 || grid.y > 65535 || grid.z == 0 || grid.z > 65535 ||
      block.x == 0 || block.x > 1024 || block.x % kLanes != 0 || block.y * block.z != 1) {
    return cudaErrorInvalidConfiguration;
  }
  const size_t shared = config.dynamicSmemBytes;
  if (shared > (shared_limits.contains(kernel) ? shared_limits[kernel] : (48 << 10) - kStaticBytes))
    return cudaErrorInvalidValue;
  bool overlapped = false;
  unsigned carveout = 0;
  for (const cudaLaunchAttribute& attribute : std::span(config.attrs, config.numAttrs)) {
    overlapped |= attribute.id == cudaLaunchAttributeProgrammaticStreamSerialization;
#if CUDART_VERSION >= 12080
    if (attribute.id == cudaLaunchAttributePreferredSharedMemoryCarveout)
      carveout = attribute.val.sharedMemCarveout;
#endif
  }
  if (carveout > 100 || (carveout > 0 && gpus.driver_version < 12080)) return cudaErrorInvalidValue;
  if (overlapped && capture && gpus.driver_version < 12030) return cudaErrorStreamCaptureUnsupported;
  counters.carveouts.insert(carveout);
  ++counters.kernels;
  counters.overlapped_kernels += overlapped;
  enqueue([=, body = std::move(body)] { run_grid(grid, block, shared, overlapped, body); });
  return cudaSuccess;
}

}  // namespace lathe::emulation

using namespace lathe::emulation;

const char* cudaGetErrorString(cudaError_t) { return "the emulated GPU refused"; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return give(version, gpus.driver_version); }
cudaError_t cudaGetDeviceCount(int* count) {
  return gpus.status == cudaSuccess ? give(count, gpus.count) : gpus.status;
}
cudaError_t cudaGetDevice(int* device) { return give(device, gpus.current); }
cudaError_t cudaSetDevice(int device) {
  return device < gpus.count ? give(&gpus.current, device) : cudaErrorInvalidDevice;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) {
  return name == cudaDevAttrClockRate ? give(value, 1'000'000) : cudaErrorInvalidValue;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {.name = "emulated GPU"};
  properties->uuid.bytes[0] = static_cast<char>(device);
  properties->major = gpus.architecture / 10;
  properties->minor = gpus.architecture % 10;
  properties->multiProcessorCount = kSmCount;
  properties->sharedMemPerBlockOptin = kSharedBytes;
  return give(&properties->totalGlobalMem, gpus.memory_bytes);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  cudaError_t status = cudaErrorNoKernelImageForDevice;
  for (const int built : gpus.architecture_list) {
    if (built / 10 <= gpus.architecture) status = give(&attributes->ptxVersion, built / 10);
  }
  return status;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute name, int value) {
  if (name != cudaFuncAttributeMaxDynamicSharedMemorySize || value + kStaticBytes > kSharedBytes)
    return cudaErrorInvalidValue;
  return give(&shared_limits[kernel], value);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return give(free, *total = gpus.memory_bytes); }

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  ++counters.allocations;
  return bytes > Gpus{}.memory_bytes ? cudaErrorMemoryAllocation : give(memory, allocate_guarded(bytes, 256));
}

cudaError_t cudaFree(void* memory) {
  const cudaError_t status = cudaStreamSynchronize(nullptr);
  free_guarded(memory);
  return status;
}

cudaError_t cudaMallocHost(void** memory, size_t bytes) {
  ++counters.allocations;
  return give(memory, std::malloc(bytes));
}

cudaError_t cudaFreeHost(void* memory) {
  std::free(memory);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  enqueue([=] { std::memcpy(to, from, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  enqueue([=] { std::memset(to, value, bytes); });
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return give(stream, new CUstream_st);
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return destroy(stream); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return wait_for(queue_of(stream), queue_of(stream).end());
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return give(stream, new CUstream_st{std::make_shared<Queue>()});
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  enqueue([queue = event->queue, place = event->place] { queue->run_until(place); }, stream);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return give(event, new CUevent_st); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return destroy(event); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for(*event->queue, event->place); }
cudaError_t cudaEventQuery(cudaEvent_t event) {
  return event->queue->done < event->place ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  enqueue([time = event->time] { *time = Clock::now(); }, stream);
  event->queue = stream ? stream->queue : common_queue;
  return give(&event->place, event->queue->end());
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (cudaEventQuery(start) != cudaSuccess || cudaEventQuery(end) != cudaSuccess) return cudaErrorNotReady;
  return give(milliseconds, std::chrono::duration<float, std::milli>(*end->time - *start->time).count());
}

cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) {
  if (capture) return cudaErrorIllegalState;
  capture = std::make_unique<CUgraph_st>();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) { return give(graph, capture.release()); }
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return destroy(graph); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return destroy(graph); }

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph, unsigned long long) {
  return give(ready, new CUgraphExec_st{*graph});
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t) {
  ++counters.replays;
  for (const auto& work : graph->work) enqueue(work);
  return cudaSuccess;
}
