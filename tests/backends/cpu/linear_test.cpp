// The ways in which the CPU runs linear ops and the loss only at some sizes, or only in bf16.
#include "ops/nn/linear.h"

#include <cmath>

#include "backends/conformance.h"
#include "backends/cpu/backend.h"
#include "core/random.h"
#include "ops/nn/activation.h"
#include "ops/nn/cross_entropy.h"
#include "ops/nn/norm.h"
#include "ops/parameters/derive.h"

namespace lathe {
namespace {

// Each addition may lose an epsilon, and the losses add like a random walk.
double sum_error(int64_t terms) { return (8 + 4 * std::sqrt(static_cast<double>(terms))) * 0x1p-23; }

TEST_P(Conformance, InputsOfLinearOpsInBf16) {
  const bool narrows = compute_dtype() == DType::bf16;
  const auto narrow = [&](const Operand* operand) {
    Operand* copy = keep(*operand);
    if (narrows) copy->dtype = DType::bf16;
    return copy;
  };
  // With a stride of 1,024, or an odd width, x is copied. Otherwise it is read where it lies.
  for (const int64_t in : {70, 33, 1016}) {
    constexpr int64_t kRank = 7, kOut = 56;
    const int64_t rows = in > 100 ? 9 : 27;
    const double rounding = narrows ? 0x1p-7 : sum_error(in);  // at worst, the neighbouring bf16
    check(NormOp{.epsilon = 1e-5f},
          {.x = activation(rows, in), .weight = floats(1, in), .y = narrow(output(rows, in))}, rounding);
    check(ActivationOp{.gated = true}, {activation(rows, 2 * in), narrow(output(rows, in))}, rounding);

    const LinearOp op{compute_dtype(), {kRank, {{0, 8, 0, 2}, {8, 48, 8, 1}}, {in == 33 ? 0.25f : 0, 9}}};
    const Form low_rank = backend().weight_form(WeightUse::low_rank, DType::f32, compute_dtype());
    const Operand *x = narrow(activation(rows, in)), *low = output(rows, 2 * kRank),
                  *keys = op.lora.dropout ? random_indices(rows, 1 << 30) : nullptr,
                  *w = weight(kOut, in,
                              backend().weight_form(WeightUse::matmul, DType::bf16, compute_dtype()), 0.1f),
                  *a = weight(2 * kRank, in, low_rank, 0.1f), *b = weight(kRank, kOut, low_rank, 0.3f);
    check(op, {x, w, nullptr, a, b, keys, output(rows, kOut), low}, sum_error(in));
    check(LinearBackwardOp{op},
          {x, nullptr, a, b, keys, low, activation(rows, kOut), nullptr, nullptr, nullptr,
           floats(2 * kRank, in), floats(kRank, kOut)},
          sum_error(kOut + rows + in));
    check(LinearBackwardOp{{compute_dtype()}},
          {.x = x, .dy = activation(rows, kOut), .d_weight = floats(kOut, in)}, sum_error(rows));
  }
}

TEST_P(Conformance, LossOfAFrozenHeadOverSeveralSlabs) {
  constexpr int64_t kWidth = 6, kVocabulary = 6200;
  const std::vector<int32_t> targets{0, 3071, 3072, 6143, 6144, kVocabulary - 1, 9};
  const int64_t rows = std::ssize(targets);
  for (const DType stored : {DType::f32, DType::bf16}) {
    const auto form = [&](WeightUse use) { return backend().weight_form(use, stored, compute_dtype()); };
    const Operand* w = weight(kVocabulary, kWidth, form(WeightUse::matmul), 2);
    // The logits' gradient enters a matmul, which rounds it to the compute dtype.
    check(LinearCrossEntropyOp{.compute_dtype = compute_dtype(), .temperature = 0.7f},
          {activation(rows, kWidth), w, same_weight(w, form(WeightUse::backward_matmul)), indices(targets),
           floats(rows, 1), output(rows, 1, Operand::Role::f32), output(rows, kWidth)},
          sum_error(kVocabulary) + (compute_dtype() == DType::f32 ? 0 : 2 * 0x1p-8));
  }
}

// Runs ops on a frozen bf16 weight with some number of threads, and collects what they write.
class FrozenWeight {
 public:
  FrozenWeight(const cpu::VectorKernels& simd, int threads, int64_t out, int64_t in)
      : threads_(threads), backend_(cpu::open(threads_, simd, cpu::MatmulProvider::own)) {
    const Form form{DType::bf16, Layout::packed};
    memory_ = backend_->allocate(backend_->weight_bytes(out, in, form));
    packed = {memory_.get(), out, in, in, form.dtype, form.layout};
    backend_->run(DeriveOp{}, {matrix(out, in), packed});
  }

  Tensor matrix(int64_t rows, int64_t cols) {
    std::vector<float>& values = matrices.emplace_back(rows * cols);
    fill_normal(values.data(), 0, rows * cols, matrices.size(), 0.3f);
    return Tensor::dense(values.data(), rows, cols);
  }

  template <class Kind>
  void run(const Kind& op, const Args<Kind>& t) {
    const Backend::Memory workspace =
        backend_->allocate(backend_->workspace_bytes(op, as_list<Kind, Tensor>(t), {}));
    backend_->run(op, t, {workspace.get()});
  }

  Tensor packed;
  std::vector<std::vector<float>> matrices;

 private:
  ThreadPool threads_;
  std::unique_ptr<Backend> backend_;
  Backend::Memory memory_;
};

// The tasks of packing, of the matmuls and of LoRA all depend on the number of threads.
TEST(FrozenWeight, GradientsDoNotDependOnTheThreads) {
  constexpr int64_t kRows = 331, kIn = 150, kOut = 3200, kRank = 8;
  std::vector<int32_t> targets(kRows);
  for (int32_t i = 0; i < kRows; ++i) targets[i] = static_cast<int32_t>(random_bits(1, i) % kOut);
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const auto results = [&](int threads) {
      FrozenWeight w(cpu::chosen_instruction_set(), threads, kOut, kIn);
      const Tensor x = w.matrix(kRows, kIn);
      w.run(LinearBackwardOp{{dtype, {kRank, {{0, kOut, 0, 2}}}}}, {x,
                                                                    w.packed,
                                                                    w.matrix(kRank, kIn),
                                                                    w.matrix(kRank, kOut),
                                                                    {},
                                                                    w.matrix(kRows, kRank),
                                                                    w.matrix(kRows, kOut),
                                                                    w.matrix(kRows, kIn),
                                                                    {},
                                                                    {},
                                                                    w.matrix(kRank, kIn),
                                                                    w.matrix(kRank, kOut)});
      w.run(LinearCrossEntropyOp{dtype},
            {x, w.packed, w.packed, Tensor::dense(targets.data(), kRows, 1, DType::i32), w.matrix(kRows, 1),
             w.matrix(kRows, 1), w.matrix(kRows, kIn)});
      return w.matrices;
    };
    const std::vector<std::vector<float>> alone = results(1);
    for (const int threads : {2, 7, 40})
      EXPECT_TRUE(results(threads) == alone) << name_of(dtype) << ", " << threads;
  }
}

}  // namespace
}  // namespace lathe
