#include "torch_abi.h"

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "core/os/shared_library.h"

namespace lathe::python::torch {

// From torch/csrc/inductor/aoti_torch/c/shim.h and torch/csrc/stable/c/shim.h. They give only the types:
// nothing links to them. Most return 0 for success.
int32_t aoti_torch_library_init_impl(const char*, const char* key, const char* file, uint32_t line,
                                     void** made);
int32_t torch_library_impl(void* library, const char* name, Kernel, uint64_t version);
int32_t torch_get_num_threads(uint32_t*);
int32_t aoti_torch_device_type_cpu();
int32_t aoti_torch_device_type_cuda();
int32_t aoti_torch_dtype_float32();
int32_t aoti_torch_dtype_float16();
int32_t aoti_torch_dtype_bfloat16();
int32_t aoti_torch_dtype_int32();
int32_t aoti_torch_dtype_int64();
int32_t aoti_torch_empty_strided(int64_t dims, const int64_t* sizes, const int64_t* strides, int32_t type,
                                 int32_t device_type, int32_t device_index, void** made);
int32_t aoti_torch_delete_tensor_object(void*);
int32_t aoti_torch_is_defined(void*, bool*);
int32_t aoti_torch_is_contiguous(void*, bool*);
int32_t aoti_torch_get_dim(void*, int64_t*);
int32_t aoti_torch_get_numel(void*, int64_t*);
int32_t aoti_torch_get_sizes(void*, int64_t**);
int32_t aoti_torch_get_dtype(void*, int32_t*);
int32_t aoti_torch_get_device_type(void*, int32_t*);
int32_t aoti_torch_get_device_index(void*, int32_t*);
int32_t aoti_torch_get_data_ptr(void*, void**);
int32_t aoti_torch_copy_(void* to, void* from, int32_t non_blocking);
int32_t aoti_torch_zero_(void*);
int32_t torch_new_list_reserve_size(size_t, void** made);
int32_t torch_list_size(void*, size_t*);
int32_t torch_list_get_item(void*, size_t, Boxed*);
int32_t torch_list_push_back(void*, Boxed);
int32_t torch_delete_list(void*);
int32_t aoti_torch_create_cuda_guard(int32_t device_index, void** made);
int32_t aoti_torch_delete_cuda_guard(void*);
int32_t aoti_torch_get_current_cuda_stream(int32_t device_index, void** stream);

namespace {

// The version whose conventions this file follows.
constexpr uint64_t kAbiVersion = uint64_t{2} << 56 | uint64_t{10} << 48;

const SharedLibrary& libtorch() {
  static const SharedLibrary library({"libtorch_cpu.so"});
  return library;
}

const SharedLibrary& libtorch_cuda() {
  static const SharedLibrary library({"libtorch_cuda.so"});
  return library;
}

#define LATHE_TORCH(name) LATHE_IMPORT(libtorch(), name)

// The shim catches PyTorch's exceptions. From 2.13 on, it keeps the message.
void check(int32_t status, const char* otherwise = "a call to PyTorch failed") {
  if (status == 0) return;
  const auto what = libtorch().find<const char*()>("torch_exception_get_what_without_backtrace");
  fail("{}", what ? what() : otherwise);
}

template <class Result>
Result get(int32_t (*getter)(void*, Result*), void* handle) {
  Result result{};
  check(getter(handle, &result));
  return result;
}

int32_t code_of(DType dtype) {
  switch (dtype) {
    case DType::f32: return LATHE_TORCH(aoti_torch_dtype_float32)();
    case DType::f16: return LATHE_TORCH(aoti_torch_dtype_float16)();
    case DType::bf16: return LATHE_TORCH(aoti_torch_dtype_bfloat16)();
    case DType::i32: return LATHE_TORCH(aoti_torch_dtype_int32)();
    default: fail("PyTorch's tensors cannot hold {}", name_of(dtype));
  }
}

}  // namespace

bool has_stable_abi() {
  return libtorch().find<decltype(torch_library_impl)>("torch_library_impl") != nullptr;
}

void register_kernel(const char* dispatch_key, const char* name, Kernel kernel) {
  void* library = nullptr;
  check(LATHE_TORCH(aoti_torch_library_init_impl)("lathe", dispatch_key, "lathe._native", 0, &library));
  check(LATHE_TORCH(torch_library_impl)(library, name, kernel, kAbiVersion));
}

int thread_count() {
  uint32_t threads = 1;
  check(LATHE_TORCH(torch_get_num_threads)(&threads));
  return static_cast<int>(threads);
}

void TensorHandle::Delete::operator()(void* handle) const {
  LATHE_TORCH(aoti_torch_delete_tensor_object)(handle);
}

TensorHandle::TensorHandle(void* owned) : handle_(owned) {
  if (!get(LATHE_TORCH(aoti_torch_is_defined), owned)) handle_.reset();
}

TensorHandle TensorHandle::allocate(std::vector<int64_t> sizes, int32_t type_code, int device) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t i = sizes.size(); i-- > 1;) strides[i - 1] = strides[i] * std::max<int64_t>(sizes[i], 1);
  const int32_t kind =
      device == kCpu ? LATHE_TORCH(aoti_torch_device_type_cpu)() : LATHE_TORCH(aoti_torch_device_type_cuda)();
  void* made = nullptr;
  check(LATHE_TORCH(aoti_torch_empty_strided)(std::ssize(sizes), sizes.data(), strides.data(), type_code,
                                              kind, device, &made),
        device == kCpu ? "PyTorch could not allocate memory"
                       : "CUDA out of memory, or an earlier kernel failed");
  return TensorHandle(made);
}

TensorHandle TensorHandle::empty(std::vector<int64_t> sizes, DType dtype, int device) {
  return allocate(std::move(sizes), code_of(dtype), device);
}

TensorHandle TensorHandle::zeros(std::vector<int64_t> sizes, DType dtype, int device) {
  TensorHandle tensor = empty(std::move(sizes), dtype, device);
  check(LATHE_TORCH(aoti_torch_zero_)(tensor.handle_.get()));
  return tensor;
}

std::vector<int64_t> TensorHandle::sizes() const {
  const int64_t* first = get(LATHE_TORCH(aoti_torch_get_sizes), handle_.get());
  return {first, first + get(LATHE_TORCH(aoti_torch_get_dim), handle_.get())};
}

int64_t TensorHandle::size() const { return get(LATHE_TORCH(aoti_torch_get_numel), handle_.get()); }
int32_t TensorHandle::type_code() const { return get(LATHE_TORCH(aoti_torch_get_dtype), handle_.get()); }
bool TensorHandle::holds(DType dtype) const { return type_code() == code_of(dtype); }
bool TensorHandle::holds_int64() const { return type_code() == LATHE_TORCH(aoti_torch_dtype_int64)(); }
void* TensorHandle::data() const { return get(LATHE_TORCH(aoti_torch_get_data_ptr), handle_.get()); }

int TensorHandle::device() const {
  const int32_t kind = get(LATHE_TORCH(aoti_torch_get_device_type), handle_.get());
  if (kind == LATHE_TORCH(aoti_torch_device_type_cpu)()) return kCpu;
  if (kind != LATHE_TORCH(aoti_torch_device_type_cuda)()) fail("a tensor is on neither a CPU nor a CUDA GPU");
  return get(LATHE_TORCH(aoti_torch_get_device_index), handle_.get());
}

TensorHandle TensorHandle::contiguous() && {
  if (!handle_ || get(LATHE_TORCH(aoti_torch_is_contiguous), handle_.get())) return std::move(*this);
  return copy_to(device());
}

TensorHandle TensorHandle::copy_to(int device) const {
  TensorHandle copy = allocate(sizes(), type_code(), device);
  check(LATHE_TORCH(aoti_torch_copy_)(copy.handle_.get(), handle_.get(), 0));
  return copy;
}

TensorHandle Arguments::tensor() { return TensorHandle(std::bit_cast<void*>(*next_++)).contiguous(); }

// An optional is null, or points to a value on the heap.
TensorHandle Arguments::optional_tensor() {
  auto* box = std::bit_cast<Boxed*>(*next_++);
  if (box == nullptr) return {};
  const Boxed value = *box;
  static const auto free_box =
      libtorch().find<int32_t(Boxed*)>("torch_delete_stable_ivalue");  // from 2.13 on
  free_box ? check(free_box(box)) : std::default_delete<Boxed>()(box);
  return Arguments(&value).tensor();
}

std::vector<bool> Arguments::flags() {
  const std::shared_ptr<void> list(std::bit_cast<void*>(*next_++), LATHE_TORCH(torch_delete_list));
  std::vector<bool> values(get(LATHE_TORCH(torch_list_size), list.get()));
  for (size_t i = 0; i < values.size(); ++i) {
    Boxed value = 0;
    check(LATHE_TORCH(torch_list_get_item)(list.get(), i, &value));
    values[i] = Arguments(&value).flag();
  }
  return values;
}

Boxed release_list(std::span<TensorHandle> tensors) {
  void* list = nullptr;
  check(LATHE_TORCH(torch_new_list_reserve_size)(tensors.size(), &list));
  for (TensorHandle& tensor : tensors) {
    if (tensor) check(LATHE_TORCH(torch_list_push_back)(list, tensor.release()));
  }
  return reinterpret_cast<uintptr_t>(list);
}

std::shared_ptr<void> use_gpu(int index) {
  void* guard = nullptr;
  check(LATHE_IMPORT(libtorch_cuda(), aoti_torch_create_cuda_guard)(index, &guard));
  return {guard, LATHE_IMPORT(libtorch_cuda(), aoti_torch_delete_cuda_guard)};
}

void* current_stream(int index) {
  void* stream = nullptr;
  check(LATHE_IMPORT(libtorch_cuda(), aoti_torch_get_current_cuda_stream)(index, &stream));
  return stream;
}

}  // namespace lathe::python::torch
