#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "core/dtype.h"

// PyTorch through the C shim of its stable ABI. The functions are looked up in the libraries that the process
// has loaded, so the build needs nothing of PyTorch, and one binary serves every version from 2.10 on.
namespace lathe::python::torch {

// PyTorch's StableIValue: a number, or a handle that its receiver owns.
using Boxed = uint64_t;
// Takes its arguments from `stack`, and leaves its results there.
using Kernel = void (*)(Boxed* stack, uint64_t arguments, uint64_t results);

bool has_stable_abi();
// For the op lathe::`name`, until the process ends.
void register_kernel(const char* dispatch_key, const char* name, Kernel kernel);
int thread_count();

constexpr int kCpu = -1;  // in place of a GPU's index

// A reference to a tensor. A default one stands for None.
class TensorHandle {
 public:
  TensorHandle() = default;
  explicit TensorHandle(void* owned);
  static TensorHandle empty(std::vector<int64_t> sizes, DType dtype, int device);
  static TensorHandle zeros(std::vector<int64_t> sizes, DType dtype, int device);

  explicit operator bool() const { return handle_ != nullptr; }
  std::vector<int64_t> sizes() const;
  int64_t size() const;
  bool holds(DType dtype) const;
  bool holds_int64() const;
  // Throws unless it is on a CPU or a CUDA GPU.
  int device() const;
  void* data() const;

  // Itself if it is None or contiguous already, and else a copy.
  TensorHandle contiguous() &&;
  TensorHandle copy_to(int device) const;
  Boxed release() { return reinterpret_cast<uintptr_t>(handle_.release()); }

 private:
  struct Delete {
    void operator()(void* handle) const;
  };

  static TensorHandle allocate(std::vector<int64_t> sizes, int32_t type_code, int device);
  int32_t type_code() const;

  std::unique_ptr<void, Delete> handle_;
};

// Takes a kernel's arguments in the order of its schema.
class Arguments {
 public:
  explicit Arguments(const Boxed* stack) : next_(stack) {}

  TensorHandle tensor();
  TensorHandle optional_tensor();
  bool flag() { return static_cast<uint8_t>(*next_++) != 0; }
  std::vector<bool> flags();

 private:
  const Boxed* next_;
};

// A Tensor[] of those that are not None.
Boxed release_list(std::span<TensorHandle> tensors);

// Makes a GPU the calling thread's, until it is destroyed.
std::shared_ptr<void> use_gpu(int index);
void* current_stream(int index);

}  // namespace lathe::python::torch
