#include "backends/cuda/matmul/matmul.h"

#include <cublasLt.h>

#include <array>
#include <bit>
#include <map>
#include <optional>

#include "backends/cuda/matmul/blocks.h"
#include "core/error.h"
#include "ops/fp8.h"
#include "quant/blocks.h"

namespace lathe::cuda {
namespace {

void check_blas(cublasStatus_t status, std::string_view doing) {
  if (status != CUBLAS_STATUS_SUCCESS)
    fail("cuBLASLt failed while {}: {}", doing, cublasLtGetStatusString(status));
}

cudaDataType_t blas_type(DType type) {
  if (is_fp8(type)) return type == DType::e4m3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;
  return type == DType::bf16 ? CUDA_R_16BF : type == DType::f16 ? CUDA_R_16F : CUDA_R_32F;
}

uint32_t alignment_of(const Tensor& tensor) {
  return 1u << std::countr_zero(reinterpret_cast<uintptr_t>(tensor.data) | 256);
}

// cuBLASLt's matrices are column-major, so it sees each of ours transposed. It is therefore asked for out^T,
// with our `b` as its A and our `a` as its B.
struct Description {
  cublasLtMatmulDescOpaque_t operation{};
  cublasLtMatrixLayoutOpaque_t first{}, second{}, out{};

  explicit Description(const MatmulArgs& p) {
    const auto set = [&](cublasLtMatmulDescAttributes_t name, const auto& value) {
      check_blas(cublasLtMatmulDescSetAttribute(&operation, name, &value, sizeof value),
                 "describing a matmul");
    };
    const auto lay_out = [](cublasLtMatrixLayoutOpaque_t& layout, const Tensor& t) {
      check_blas(cublasLtMatrixLayoutInit(&layout, blas_type(t.dtype), t.cols, t.rows, t.stride),
                 "describing a matrix");
    };
    check_blas(cublasLtMatmulDescInit(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F), "describing a matmul");
    const bool fp8 = is_fp8(p.a.dtype);
    set(CUBLASLT_MATMUL_DESC_TRANSA, fp8 || p.kind == MatmulKind::forward ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_TRANSB, !fp8 && p.kind == MatmulKind::wgrad ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (fp8) {
      set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, p.b_scale.data);
      set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, p.a_scale.data);
      // Fast accumulation keeps fewer bits, which the long sums of gradients cannot spare.
      set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, static_cast<int8_t>(p.kind == MatmulKind::forward));
    }
    if (p.bias) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, p.bias.data);
    }
    lay_out(first, p.b);
    lay_out(second, p.a);
    lay_out(out, p.out);
  }
};

// Asking the heuristic for an algorithm takes longer than most matmuls, so token counts share one by bucket:
// eight buckets to each doubling. It is always chosen for the bucket's own size, so the order of the batches
// cannot change it.
MatmulArgs at_bucket_size(MatmulArgs p) {
  const auto bucket = [](int64_t tokens, int64_t min_step) {
    return round_up(
        tokens, std::max(static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(tokens)) / 8), min_step));
  };
  if (is_fp8(p.a.dtype) && p.kind == MatmulKind::wgrad) {
    p.a.cols = p.b.cols = std::min({bucket(p.a.cols, kFp8Multiple), p.a.stride, p.b.stride});
    return p;
  }
  p.a.rows = bucket(p.a.rows, 8);
  (p.kind == MatmulKind::wgrad ? p.b : p.out).rows = p.a.rows;
  return p;
}

// The weight's rows, or its gradient's.
int64_t outputs_of(const MatmulArgs& p) { return (p.kind == MatmulKind::wgrad ? p.out : p.b).rows; }

// The part of a matmul that concerns `count` of them.
MatmulArgs output_range(MatmulArgs p, int64_t first, int64_t count) {
  Tensor& weight = p.kind == MatmulKind::wgrad ? p.out : p.b;
  Tensor& activation = p.kind == MatmulKind::forward ? p.out : p.a;
  weight = weight.row_range(first, count);
  activation = activation.col_range(first, count);
  return p;
}

}  // namespace

class CublasLt {
 public:
  CublasLt() { check_blas(cublasLtCreate(&handle_), "starting"); }
  CublasLt(const CublasLt&) = delete;
  CublasLt& operator=(const CublasLt&) = delete;
  ~CublasLt() { cublasLtDestroy(handle_); }

  void matmul(const MatmulArgs& p, Context& c) {
    Description d(p);
    const cublasLtMatmulAlgo_t* algorithm = choose(at_bucket_size(p));
    if (!algorithm || !suits(*algorithm, d)) algorithm = choose(p);
    if (!algorithm) {
      fail("cuBLASLt has no {} matmul of [{}, {}] and [{}, {}]", name_of(p.a.dtype), p.a.rows, p.a.cols,
           p.b.rows, p.b.cols);
    }
    const float one = 1, kept = p.write == Write::add ? 1 : 0;
    check_blas(cublasLtMatmul(handle_, &d.operation, &one, p.b.data, &d.first, p.a.data, &d.second, &kept,
                              p.out.data, &d.out, p.out.data, &d.out, algorithm, c.scratch,
                              Context::kScratchBytes, c.stream),
               "multiplying");
    c.after_own_kernel = false;
  }

 private:
  using Key = std::array<int64_t, 17>;

  static Key key_of(const MatmulArgs& p) {
    Key key{static_cast<int64_t>(p.kind), p.bias ? alignment_of(p.bias) : 0};
    size_t next = 2;
    for (const Tensor& t : {p.a, p.b, p.out}) {
      for (const int64_t part :
           {t.rows, t.cols, t.stride, static_cast<int64_t>(t.dtype), int64_t{alignment_of(t)}})
        key[next++] = part;
    }
    return key;
  }

  const cublasLtMatmulAlgo_t* choose(const MatmulArgs& p) {
    const auto [entry, is_new] = algorithms_.try_emplace(key_of(p));
    // The other split-K reductions round the partial sums to the output's type, so they are the last resort.
    if (is_new) entry->second = ask(p, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    if (is_new && !entry->second) entry->second = ask(p, CUBLASLT_REDUCTION_SCHEME_MASK);
    return entry->second ? &*entry->second : nullptr;
  }

  std::optional<cublasLtMatmulAlgo_t> ask(const MatmulArgs& p, uint32_t reductions) const {
    cublasLtMatmulPreferenceOpaque_t preference{};
    check_blas(cublasLtMatmulPreferenceInit(&preference), "choosing an algorithm");
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t name, const auto& value) {
      check_blas(cublasLtMatmulPreferenceSetAttribute(&preference, name, &value, sizeof value),
                 "choosing an algorithm");
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{Context::kScratchBytes});
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reductions);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(p.b));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(p.a));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(p.out));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(p.out));
    Description d(p);
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        handle_, &d.operation, &d.first, &d.second, &d.out, &d.out, &preference, 1, &best, &found);
    if (status != CUBLAS_STATUS_NOT_SUPPORTED) check_blas(status, "choosing an algorithm");
    return found > 0 ? std::optional(best.algo) : std::nullopt;
  }

  bool suits(const cublasLtMatmulAlgo_t& algorithm, Description& d) const {
    cublasLtMatmulHeuristicResult_t result{};
    return cublasLtMatmulAlgoCheck(handle_, &d.operation, &d.first, &d.second, &d.out, &d.out, &algorithm,
                                   &result) == CUBLAS_STATUS_SUCCESS &&
           result.workspaceSize <= Context::kScratchBytes;
  }

  cublasLtHandle_t handle_ = nullptr;
  std::map<Key, std::optional<cublasLtMatmulAlgo_t>> algorithms_;
};

void matmul(const MatmulArgs& args, Context& c) {
  if (has_blocks(args.b.dtype)) return quantized_matmul(args, c);
  const int64_t outputs = outputs_of(args), rest = outputs % kFastMultiple;
  const bool aligned = has_aligned_rows(args.a) && has_aligned_rows(args.b) && has_aligned_rows(args.out);
  if (rest == 0 || rest == outputs || size_of(args.a.dtype) != 2 || args.bias || !aligned)
    return c.cublaslt->matmul(args, c);
  // The last few rows of an odd vocabulary get a matmul of their own. Padding the weight instead would not
  // help its gradient, which lies in the optimizer's flat vector. They go first, so that dgrad rounds its
  // large sum only once.
  c.cublaslt->matmul(output_range(args, outputs - rest, rest), c);
  MatmulArgs most = output_range(args, 0, outputs - rest);
  if (args.kind == MatmulKind::dgrad) most.write = Write::add;
  c.cublaslt->matmul(most, c);
}

std::shared_ptr<CublasLt> open_cublaslt() { return std::make_shared<CublasLt>(); }

}  // namespace lathe::cuda
