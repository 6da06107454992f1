#include <cstdlib>
#include <string>

#include "backends/cpu/backend.h"
#include "backends/cpu/matmul/block_kernels.h"
#include "backends/cpu/matmul/quantized_kernels.h"
#include "core/error.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace lathe::cpu {

// clang-format off
namespace portable { extern const VectorKernels kKernels; extern const QuantizedKernels kQuantizedKernels; }
namespace avx2 { extern const VectorKernels kKernels; extern const QuantizedKernels kQuantizedKernels; }
namespace avx512 { extern const VectorKernels kKernels; extern const QuantizedKernels kQuantizedKernels; }
namespace avx512_bf16 { extern const VectorKernels kKernels; }
namespace avx512_vnni { extern const QuantizedKernels kQuantizedKernels; }
namespace portable { extern const BlockKernelSet kBlockKernels; }
namespace avx2 { extern const BlockKernelSet kBlockKernels; }
namespace avx512 { extern const BlockKernelSet kBlockKernels; }
namespace avx512_vnni { extern const BlockKernelSet kBlockKernels; }
// clang-format on

std::vector<const VectorKernels*> instruction_sets() {
  std::vector<const VectorKernels*> sets;
#if defined(__x86_64__)
  // Every CPU with AVX2 and FMA has F16C too.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512vl");
  if (has_avx512 && __builtin_cpu_supports("avx512bf16")) sets.push_back(&avx512_bf16::kKernels);
  if (has_avx512) sets.push_back(&avx512::kKernels);
  if (has_avx2) sets.push_back(&avx2::kKernels);
#endif
  sets.push_back(&portable::kKernels);
  return sets;
}

const QuantizedKernels& quantized_kernels([[maybe_unused]] const VectorKernels& simd) {
#if defined(__x86_64__)
  // VNNI goes with the machine's fastest set, so where that is avx512_bf16, avx512 runs without it.
  static const VectorKernels* const fastest = instruction_sets().front();
  if (&simd == fastest && simd.lanes == 16 && __builtin_cpu_supports("avx512vnni"))
    return avx512_vnni::kQuantizedKernels;
  if (&simd == &avx512_bf16::kKernels || &simd == &avx512::kKernels) return avx512::kQuantizedKernels;
  if (&simd == &avx2::kKernels) return avx2::kQuantizedKernels;
#endif
  return portable::kQuantizedKernels;
}

const BlockKernelSet& block_kernels([[maybe_unused]] const VectorKernels& simd) {
#if defined(__x86_64__)
  const QuantizedKernels* chosen = &quantized_kernels(simd);
  if (chosen == &avx512_vnni::kQuantizedKernels) return avx512_vnni::kBlockKernels;
  if (chosen == &avx512::kQuantizedKernels) return avx512::kBlockKernels;
  if (chosen == &avx2::kQuantizedKernels) return avx2::kBlockKernels;
#endif
  return portable::kBlockKernels;
}

bool has_amx() {
#if defined(__x86_64__)
  constexpr unsigned kAmxBf16 = 1u << 22;
  unsigned a = 0, b = 0, c = 0, d = 0;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) != 0 && (d & kAmxBf16) != 0;
#else
  return false;
#endif
}

const VectorKernels& chosen_instruction_set() {
  const char* variable = std::getenv("LATHE_ISA");
  const std::string wanted = variable ? variable : "";
  std::string names;
  for (const VectorKernels* set : instruction_sets()) {
    if (wanted.empty() || wanted == set->name) return *set;
    names += fmt::format(" {}", set->name);
  }
  fail_input("LATHE_ISA={}: this machine cannot run that instruction set. It has:{}", wanted, names);
}

}  // namespace lathe::cpu
