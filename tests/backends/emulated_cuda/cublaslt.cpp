// D = alpha * op(A) * op(B) + beta * C + bias over column-major matrices, in plain loops.
#include <cublasLt.h>

#include <algorithm>
#include <cstring>
#include <new>
#include <vector>

#include "backends/emulated_cuda/threads.h"
#include "quant/fp8.h"

namespace {

using lathe::DType;

struct Layout {
  DType dtype;
  int64_t rows, cols, leading;

  bool operator==(const Layout&) const = default;

  // Dense, column by column.
  std::vector<float> read(const void* data) const {
    std::vector<float> values(rows * cols);
    for (int64_t j = 0; j < cols; ++j) {
      const uint8_t* column = static_cast<const uint8_t*>(data) + j * leading * size_of(dtype);
      if (!is_fp8(dtype)) lathe::convert(&values[j * rows], DType::f32, column, dtype, rows);
      for (int64_t i = 0; i < rows && is_fp8(dtype); ++i)
        values[i + j * rows] = fp8_to_float(dtype, column[i]);
    }
    return values;
  }
};

struct Operation {
  int32_t transpose_a = CUBLAS_OP_N, transpose_b = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void* bias = nullptr;
  const float *a_scale = nullptr, *b_scale = nullptr;
  int8_t fast_accumulation = 0;
};

// An algorithm may rely on all that the preference promised, so it is a copy of it.
struct Preference {
  uint64_t workspace = 0;
  uint32_t reductions = 0;
  uint32_t alignments[4] = {256, 256, 256, 256};
};

template <class T>
T& inside(void* opaque) {
  return *static_cast<T*>(opaque);
}

template <class T>
cublasStatus_t create(void* opaque, size_t size, const T& value) {
  if (size < sizeof value) return CUBLAS_STATUS_ALLOC_FAILED;
  new (opaque) T(value);
  return CUBLAS_STATUS_SUCCESS;
}

template <class T>
cublasStatus_t assign(T& field, const void* value, size_t size) {
  if (size != sizeof(T)) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(&field, value, size);
  return CUBLAS_STATUS_SUCCESS;
}

struct Problem {
  Operation op;
  Layout a, b, c, d;

  Problem(void* op, void* a, void* b, void* c, void* d)
      : op(inside<Operation>(op)),
        a(inside<Layout>(a)),
        b(inside<Layout>(b)),
        c(inside<Layout>(c)),
        d(inside<Layout>(d)) {}

  int64_t depth() const { return op.transpose_a == CUBLAS_OP_T ? a.rows : a.cols; }

  cublasStatus_t status() const {
    const bool transpose_a = op.transpose_a == CUBLAS_OP_T, transpose_b = op.transpose_b == CUBLAS_OP_T;
    if (c != d || d.rows != (transpose_a ? a.cols : a.rows) || d.cols != (transpose_b ? b.rows : b.cols) ||
        depth() != (transpose_b ? b.cols : b.rows) ||
        (op.epilogue == CUBLASLT_EPILOGUE_BIAS) != (op.bias != nullptr)) {
      return CUBLAS_STATUS_INVALID_VALUE;
    }
    const bool has_types = a.dtype == b.dtype && (d.dtype == a.dtype || d.dtype == DType::f32) && !op.a_scale;
    return (is_fp8(a.dtype) ? suits_fp8() : has_types) ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
  }

  bool is_aligned() const {
    const auto bytes = [](const Layout& m) { return (m.rows | m.leading) * size_of(m.dtype); };
    return (bytes(a) | bytes(b) | bytes(d)) % 16 == 0;
  }

  bool suits_fp8() const {
    const bool has_types = is_fp8(b.dtype) && (a.dtype == DType::e4m3 || b.dtype == DType::e4m3) &&
                           (d.dtype == DType::bf16 || (d.dtype == DType::f32 && !op.bias));
    const int64_t lengths = depth() | a.leading | b.leading | (d.rows | d.leading) * size_of(d.dtype);
    return has_types && op.transpose_a == CUBLAS_OP_T && op.transpose_b == CUBLAS_OP_N && lengths % 16 == 0 &&
           op.a_scale && op.b_scale && lathe::emulation::gpus.architecture >= 89;
  }

  void solve(float alpha, const void* a_data, const void* b_data, float beta, const void* c_data,
             void* d_data) const {
    const std::vector<float> left = a.read(a_data), right = b.read(b_data), before = c.read(c_data);
    const std::vector<float> bias =
        op.bias ? Layout{d.dtype, d.rows, 1, d.rows}.read(op.bias) : std::vector<float>(d.rows);
    const bool transpose_a = op.transpose_a == CUBLAS_OP_T, transpose_b = op.transpose_b == CUBLAS_OP_T;
    if (op.a_scale) alpha *= *op.a_scale * *op.b_scale;
    std::vector<float> column(d.rows);
    for (int64_t j = 0; j < d.cols; ++j) {
      for (int64_t i = 0; i < d.rows; ++i) {
        double sum = 0;
        for (int64_t k = 0; k < depth(); ++k)
          sum += double{left[transpose_a ? k + i * a.rows : i + k * a.rows]} *
                 right[transpose_b ? j + k * b.rows : k + j * b.rows];
        column[i] =
            static_cast<float>(alpha * sum + (beta == 0 ? 0 : beta * before[i + j * d.rows]) + bias[i]);
      }
      lathe::convert(static_cast<char*>(d_data) + j * d.leading * size_of(d.dtype), d.dtype, column.data(),
                     DType::f32, d.rows);
    }
  }
};

}  // namespace

const char* cublasLtGetStatusString(cublasStatus_t) { return "the emulated cuBLASLt refused"; }
cublasStatus_t cublasLtCreate(cublasLtHandle_t*) { return CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t) { return CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasLtMatmulDescInit_internal(cublasLtMatmulDesc_t operation, size_t size,
                                               cublasComputeType_t compute, cudaDataType_t scale) {
  if (compute != CUBLAS_COMPUTE_32F || scale != CUDA_R_32F) return CUBLAS_STATUS_NOT_SUPPORTED;
  return create(operation, size, Operation{});
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t name, const void* value,
                                              size_t size) {
  auto& op = inside<Operation>(operation);
  switch (name) {
    case CUBLASLT_MATMUL_DESC_TRANSA: return assign(op.transpose_a, value, size);
    case CUBLASLT_MATMUL_DESC_TRANSB: return assign(op.transpose_b, value, size);
    case CUBLASLT_MATMUL_DESC_EPILOGUE: return assign(op.epilogue, value, size);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER: return assign(op.bias, value, size);
    case CUBLASLT_MATMUL_DESC_A_SCALE_POINTER: return assign(op.a_scale, value, size);
    case CUBLASLT_MATMUL_DESC_B_SCALE_POINTER: return assign(op.b_scale, value, size);
    case CUBLASLT_MATMUL_DESC_FAST_ACCUM: return assign(op.fast_accumulation, value, size);
    default: return CUBLAS_STATUS_NOT_SUPPORTED;
  }
}

cublasStatus_t cublasLtMatrixLayoutInit_internal(cublasLtMatrixLayout_t layout, size_t size,
                                                 cudaDataType type, uint64_t rows, uint64_t cols,
                                                 int64_t leading) {
  if (rows == 0 || cols == 0 || leading < static_cast<int64_t>(rows)) return CUBLAS_STATUS_INVALID_VALUE;
  const DType dtype = type == CUDA_R_16BF      ? DType::bf16
                      : type == CUDA_R_16F     ? DType::f16
                      : type == CUDA_R_8F_E4M3 ? DType::e4m3
                      : type == CUDA_R_8F_E5M2 ? DType::e5m2
                                               : DType::f32;
  return create(layout, size, Layout{dtype, static_cast<int64_t>(rows), static_cast<int64_t>(cols), leading});
}

cublasStatus_t cublasLtMatmulPreferenceInit_internal(cublasLtMatmulPreference_t preference, size_t size) {
  return create(preference, size, Preference{});
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t name,
                                                    const void* value, size_t size) {
  auto& p = inside<Preference>(preference);
  switch (name) {
    case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: return assign(p.workspace, value, size);
    case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: return assign(p.reductions, value, size);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: return assign(p.alignments[0], value, size);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: return assign(p.alignments[1], value, size);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: return assign(p.alignments[2], value, size);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: return assign(p.alignments[3], value, size);
    default: return CUBLAS_STATUS_NOT_SUPPORTED;
  }
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int,
                                              cublasLtMatmulHeuristicResult_t results[], int* found) {
  ++lathe::emulation::counters.heuristics;
  const cublasStatus_t status = Problem(operation, a, b, c, d).status();
  *found = status == CUBLAS_STATUS_SUCCESS;
  return *found ? create(&results[0].algo, sizeof results[0].algo, inside<Preference>(preference)) : status;
}

cublasStatus_t cublasLtMatmulAlgoCheck(cublasLtHandle_t, cublasLtMatmulDesc_t operation,
                                       cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                       cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                       const cublasLtMatmulAlgo_t*, cublasLtMatmulHeuristicResult_t*) {
  return Problem(operation, a, b, c, d).status();
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t operation, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace, size_t workspace_bytes,
                              cudaStream_t) {
  const Problem problem(operation, a_layout, b_layout, c_layout, d_layout);
  if (problem.status() != CUBLAS_STATUS_SUCCESS) return problem.status();
  const auto& promised = *reinterpret_cast<const Preference*>(algorithm);
  const void* matrices[] = {a, b, c, d};
  for (int i = 0; i < 4; ++i) {
    if (reinterpret_cast<uintptr_t>(matrices[i]) % promised.alignments[i] != 0)
      return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  if (workspace_bytes < promised.workspace) return CUBLAS_STATUS_INVALID_VALUE;
  lathe::emulation::counters.unaligned_matmuls +=
      !problem.is_aligned() && std::min({problem.d.rows, problem.d.cols, problem.depth()}) >= 8;
  lathe::emulation::enqueue(
      [=, alpha = *static_cast<const float*>(alpha), beta = *static_cast<const float*>(beta)] {
        std::memset(workspace, 0xff, 4096);
        problem.solve(alpha, a, b, beta, c, d);
      });
  return CUBLAS_STATUS_SUCCESS;
}
