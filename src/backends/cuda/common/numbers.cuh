#pragma once

#include <cmath>
#include <type_traits>

#include "backends/cuda/common/platform.cuh"
#include "core/tensor.h"

// How kernels read and write f32, bf16 and fp16. All arithmetic outside the tensor cores is f32.
namespace lathe::cuda {

enum class Bf16 : uint16_t {};
enum class F16 : uint16_t {};

// Calls f with a value of the type that `dtype` names.
template <class Function>
void with_type(DType dtype, Function f) {
  if (dtype == DType::bf16) return f(Bf16{});
  if (dtype == DType::f16) return f(F16{});
  f(float{});
}

// A Tensor as a kernel's parameter.
template <class T>
struct View {
  T* data = nullptr;
  int64_t stride = 0;

  View() = default;
  View(const Tensor& tensor) : data(static_cast<T*>(tensor.data)), stride(tensor.stride) {}

  __device__ explicit operator bool() const { return data != nullptr; }
  __device__ T* at(int64_t row, int64_t col = 0) const { return data + row * stride + col; }
  __device__ T& operator[](int64_t row) const { return *at(row); }
};

__device__ inline float widen(float value) { return value; }
__device__ inline float widen(Bf16 value) { return __uint_as_float(static_cast<uint32_t>(value) << 16); }
__device__ inline float widen(F16 value) { return widen_f16(static_cast<uint16_t>(value)); }

template <class T>
__device__ uint32_t narrow_pair(float first, float second) {
  return std::is_same_v<T, Bf16> ? narrow_to_bf16(first, second) : narrow_to_f16(first, second);
}

template <class T>
__device__ T narrow(float value) {
  if constexpr (sizeof(T) == 4) {
    return value;
  } else {
    return static_cast<T>(static_cast<uint16_t>(narrow_pair<T>(value, 0)));
  }
}

template <class T>
__device__ float rounded(float value) {
  return widen(narrow<T>(value));
}

// Vectorized access: a thread moves a pack of eight neighbouring elements at a time: the widest access, 16
// bytes, of a 16-bit type.
constexpr int kPack = 8;

struct Floats {
  float values[kPack] = {};

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

// Eight elements as they lie in memory.
template <class T>
struct Pack {
  static constexpr int kVectors = sizeof(T) / 2;

  uint32_t words[4 * kVectors] = {};

  __device__ void set_vector(int i, uint4 vector) {
    words[4 * i] = vector.x;
    words[4 * i + 1] = vector.y;
    words[4 * i + 2] = vector.z;
    words[4 * i + 3] = vector.w;
  }

  __device__ Floats widened() const {
    Floats result;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if constexpr (sizeof(T) == 4) {
        result[i] = __uint_as_float(words[i]);
      } else if constexpr (std::is_same_v<T, Bf16>) {
        result[i] = __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
      } else {
        result[i] = widen_f16(static_cast<uint16_t>(words[i / 2] >> (i % 2 * 16)));
      }
    }
    return result;
  }
};

__device__ inline bool is_aligned(const void* address, int bytes = 16) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

template <class T>
__device__ Pack<T> load_aligned(const T* from) {
  Pack<T> pack;
#pragma unroll
  for (int i = 0; i < Pack<T>::kVectors; ++i) pack.set_vector(i, reinterpret_cast<const uint4*>(from)[i]);
  return pack;
}

// The first `count` of eight elements, at any address; the rest are zero. Load all of a step's operands
// before widening any, so that the loads are in flight together.
template <class T>
__device__ Pack<T> load_pack(const T* from, int64_t count) {
  if (count >= kPack && is_aligned(from)) return load_aligned(from);
  Pack<T> pack;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (i >= count) continue;
    if constexpr (sizeof(T) == 4) {
      pack.words[i] = __float_as_uint(from[i]);
    } else {
      pack.words[i / 2] |= static_cast<uint32_t>(from[i]) << (i % 2 * 16);
    }
  }
  return pack;
}

// In place of a count, where the eight are known to be there and aligned.
struct WholePack {};

template <class T>
__device__ Pack<T> load_pack(const T* from, WholePack) {
  return load_aligned(from);
}

template <class T>
__device__ Floats load(const T* from, int64_t count) {
  return load_pack(from, count).widened();
}

template <class T>
__device__ void store(T* to, int64_t count, const Floats& v) {
  if (count < kPack || !is_aligned(to)) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (i < count) to[i] = narrow<T>(v[i]);
    }
  } else if constexpr (sizeof(T) == 4) {
    reinterpret_cast<float4*>(to)[0] = float4{v[0], v[1], v[2], v[3]};
    reinterpret_cast<float4*>(to)[1] = float4{v[4], v[5], v[6], v[7]};
  } else {
    *reinterpret_cast<uint4*>(to) = uint4{narrow_pair<T>(v[0], v[1]), narrow_pair<T>(v[2], v[3]),
                                          narrow_pair<T>(v[4], v[5]), narrow_pair<T>(v[6], v[7])};
  }
}

// The output of a linear op: activations, or f32 logits.
template <class T>
struct Output {
  View<T> narrow_view;
  View<float> wide_view;

  Output(const Tensor& tensor) {
    if (tensor.dtype == DType::f32) {
      wide_view = tensor;
    } else {
      narrow_view = tensor;
    }
  }

  __device__ float get(int64_t row, int64_t col) const {
    return wide_view ? *wide_view.at(row, col) : widen(*narrow_view.at(row, col));
  }
  __device__ void set(int64_t row, int64_t col, float value) const {
    if (wide_view) {
      *wide_view.at(row, col) = value;
    } else {
      *narrow_view.at(row, col) = narrow<T>(value);
    }
  }
  __device__ void set(int64_t row, int64_t col, int64_t count, const Floats& values) const {
    if (wide_view) return store(wide_view.at(row, col), count, values);
    store(narrow_view.at(row, col), count, values);
  }
};

}  // namespace lathe::cuda
