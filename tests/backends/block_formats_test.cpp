// The ops that take weights in block formats, against the reference, which unpacks them by the table.
#include <cmath>
#include <numeric>

#include "backends/conformance.h"
#include "ops/nn/cross_entropy.h"
#include "ops/nn/embedding.h"
#include "ops/nn/linear.h"
#include "quant/row_formats.h"

namespace lathe {
namespace {

class BlockFormats : public Conformance {
 protected:
  // A backend may or may not round the weights to the compute dtype.
  double tolerance(int64_t k) const { return tolerance(k, compute_dtype()); }
  static double tolerance(int64_t k, DType type) {
    return (8 + 4 * std::sqrt(static_cast<double>(k))) * 0x1p-23 + (type == DType::f32   ? 0
                                                                    : type == DType::f16 ? 0x1p-11
                                                                                         : 0x1p-8);
  }

  static const RowFormats* only(const BlockFormat& format, int64_t rows) {
    return RowFormats::of({{&format, 0, rows}});
  }

  // As Q, K and V may be, with column orders on an integer format and on one that is unpacked.
  static const RowFormats* mixed() {
    return RowFormats::of({{&block_format(BlockType::q4_k), 0, 70},
                           {&block_format(BlockType::q4_zp), 70, 19, 0},
                           {&block_format(BlockType::bf16), 89, 5},
                           {&block_format(BlockType::fp8), 94, 9, 1},
                           {&block_format(BlockType::q6_k), 103, 17}});
  }

  void check_embedding(const Operand* table) {
    std::vector<int32_t> ids(table->rows);
    std::iota(ids.rbegin(), ids.rend(), 0);
    check(EmbeddingOp{}, {indices(ids), table, output(table->rows, table->cols)}, 0);
  }

  void check_linear(const Operand* w, int64_t rows) {
    // The CPU's forward pass never rounds them, so it is held to the reference in f32.
    check(LinearOp{activation_type()},
          {.x = keep(exact_in_blocks(rows, w->cols)),
           .weight = w,
           .bias = pick({0, 1}) ? floats(1, w->rows) : nullptr,
           .y = output(rows, w->rows)},
          tolerance(w->cols, activation_type()));
    check(LinearBackwardOp{{compute_dtype()}},
          {.weight = w, .dy = activation(rows, w->rows), .dx = output(rows, w->cols)}, tolerance(w->rows));
  }
};

TEST_P(BlockFormats, EveryFormatInBothLayouts) {
  for (const BlockFormat& format : block_formats()) {
    SCOPED_TRACE(format.name);
    for (const bool plain : {false, true}) {
      const Operand* w =
          block_weight(format.width == 256 ? (plain ? 256 : 512) : 288, only(format, 35), plain);
      check_embedding(w);
      check_linear(w, pick({1, 2, 3, 4}));
      if (!plain) check_linear(w, 9);
    }
  }
}

TEST_P(BlockFormats, ManyRowsOnEitherSide) {
  check_linear(block_weight(32, only(block_format(BlockType::q5_0), 20)), 400);
  check_linear(block_weight(32, only(block_format(BlockType::fp8), 70)), 50);
  check_linear(block_weight(32, only(block_format(BlockType::iq4_nl), 1100)), 9);
  check_linear(block_weight(32, only(block_format(BlockType::q8_0), 8)), 0);
}

TEST_P(BlockFormats, PiecesDifferInFormat) {
  for (const bool plain : {false, true}) {
    const Operand* w = block_weight(256, mixed(), plain);
    check_embedding(w);
    check_linear(w, plain ? 9 : 2);
  }
}

TEST_P(BlockFormats, LinearWithLora) {
  constexpr int64_t kRows = 10, kIn = 256, kOut = 120, kRank = 4;
  const LinearOp op{compute_dtype(), {kRank, {{0, 72, 0, 2}, {96, 24, 72, 0.5f}}}};
  const Form low_rank = backend().weight_form(WeightUse::low_rank, DType::f32, compute_dtype());
  const Operand *x = keep(exact_in_blocks(kRows, kIn)), *w = block_weight(kIn, mixed()),
                *a = weight(2 * kRank, kIn, low_rank, 0.1f), *b = weight(kRank, 96, low_rank, 0.3f),
                *low = output(kRows, 2 * kRank);
  check(op, {x, w, floats(1, kOut), a, b, nullptr, output(kRows, kOut), low}, tolerance(kIn));
  check(LinearBackwardOp{op},
        {x, w, a, b, nullptr, low, activation(kRows, kOut), output(kRows, kIn), nullptr, nullptr,
         floats(2 * kRank, kIn), floats(kRank, 96)},
        tolerance(kOut + kRows + kIn));
}

TEST_P(BlockFormats, LinearCrossEntropy) {
  for (const bool gradients : {false, true}) {
    const int64_t rows = gradients ? 9 : 3, width = 256, vocabulary = 45;
    const Operand* w = block_weight(width, only(block_format(BlockType::q6_k), vocabulary));
    // The logits' gradient is rounded to the compute dtype too.
    check(LinearCrossEntropyOp{compute_dtype()},
          {keep(exact_in_blocks(rows, width)), w, gradients ? w : nullptr, random_indices(rows, vocabulary),
           gradients ? floats(rows, 1, 0.25f) : nullptr, output(rows, 1, Operand::Role::f32),
           gradients ? output(rows, width) : nullptr},
          2 * tolerance(width + vocabulary));
  }
}

INSTANTIATE_TEST_SUITE_P(, BlockFormats, testing::ValuesIn(subjects()),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace lathe
