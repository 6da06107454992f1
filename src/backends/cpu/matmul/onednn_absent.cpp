#include "backends/cpu/matmul/onednn.h"

namespace lathe::cpu {

std::unique_ptr<MatmulLibrary> open_onednn(const VectorKernels&, int) { return nullptr; }

}  // namespace lathe::cpu
