#pragma once

#include <memory>
#include <vector>

#include "backends/backend.h"
#include "backends/cpu/vector_kernels.h"
#include "core/threads.h"

namespace lathe::cpu {

// The instruction sets that this machine can run, fastest first.
std::vector<const VectorKernels*> instruction_sets();

bool has_amx();

// The fastest, unless the environment variable LATHE_ISA names another.
const VectorKernels& chosen_instruction_set();

enum class MatmulProvider : uint8_t {
  fastest,  // oneDNN where the CPU has AMX, unless LATHE_PRODUCTS says "own" or "onednn"
  own,
  onednn,  // for every block that it supports
};

std::unique_ptr<Backend> open(ThreadPool& threads, const VectorKernels& simd,
                              MatmulProvider provider = MatmulProvider::fastest);

bool uses_onednn(const Backend& backend);

}  // namespace lathe::cpu
