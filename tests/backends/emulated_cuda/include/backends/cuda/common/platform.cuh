#pragma once

// Takes the place of src/backends/cuda/common/platform.cuh and of nvcc's built-in functions.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "backends/emulated_cuda/instructions.h"
#include "backends/emulated_cuda/threads.h"
#include "quant/fp8.h"

#undef __device__
#undef __global__
#undef __grid_constant__
#undef __launch_bounds__
#undef __shared__
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

namespace lathe::cuda {

inline const uint3 &threadIdx = emulation::thread_index, &blockIdx = emulation::block_index;
inline const dim3 &blockDim = emulation::block_size, &gridDim = emulation::grid_size;

inline int min(int a, int b) { return std::min(a, b); }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
// As the GPU computes them, rounding of the exponent included.
inline float __expf(float x) { return std::exp2(x * 1.44269504f); }
inline float __fdividef(float a, float b) { return a * (1 / b); }
inline void atomicAdd(float* to, float value) { *to += value; }
inline void atomicMax(uint32_t* to, uint32_t value) { *to = std::max(*to, value); }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t choices) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (choices >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline void __syncthreads() { emulation::sync_block(); }
inline void __syncwarp() { emulation::ballot(false); }
inline unsigned __ballot_sync(unsigned, bool vote) { return emulation::ballot(vote); }
inline float __shfl_sync(unsigned, float value, int lane) { return emulation::shuffle(value, lane); }
inline float __shfl_xor_sync(unsigned, float value, int flip) {
  return emulation::shuffle(value, static_cast<int>(threadIdx.x) ^ flip);
}

inline std::vector<int> architecture_list() { return emulation::gpus.architecture_list; }

template <class... Parameters>
cudaError_t start_kernel(const cudaLaunchConfig_t& config, void (*kernel)(Parameters...),
                         Parameters... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 4096);  // NOLINT(bugprone-sizeof-expression)
  return emulation::launch(config, reinterpret_cast<const void*>(kernel), [=] { kernel(arguments...); });
}

using emulation::shared_memory;

inline void pdl_release() {}
inline void pdl_wait() { emulation::note_pdl_wait(); }

inline uint32_t narrow_to_bf16(float first, float second) {
  return float_to_bf16(first) | uint32_t{float_to_bf16(second)} << 16;
}
inline uint32_t narrow_to_f16(float first, float second) {
  return float_to_f16(first) | uint32_t{float_to_f16(second)} << 16;
}
inline float widen_f16(uint16_t bits) { return f16_to_float(bits); }
inline float exp2_flushed(float x) { return x < -126 ? 0 : std::exp2(x); }
inline uint32_t narrow_to_fp8(bool e4m3, float first, float second) {
  const DType format = e4m3 ? DType::e4m3 : DType::e5m2;
  return float_to_fp8(format, first) | uint32_t{float_to_fp8(format, second)} << 8;
}

inline uint4 load_streaming(const uint4* from) { return *from; }
inline uint2 load_streaming(const uint2* from) { return *from; }
inline void prefetch_to_l2(const void*) {}
inline void cp_async(void* to, const void* from) { emulation::start_copy(to, from); }
inline void cp_async_or_zero(void* to, const void* from, bool present) {
  static constexpr uint4 kZeros{};
  emulation::start_copy(to, present ? from : &kZeros);
}
inline void cp_async_wait() { emulation::finish_copies(); }

template <bool kTransposed>
void ldmatrix_x4(uint32_t (&words)[4], const void* row) {
  emulation::ldmatrix(words, row, kTransposed);
}

template <bool kBf16>
void mma_m16n8k16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulation::mma(sums, a, b0, b1, kBf16);
}

}  // namespace lathe::cuda
