#include <gtest/gtest.h>

#include "backends/conformance.h"
#include "backends/cpu/backend.h"
#include "backends/small_decoder.h"
#include "ops/nn/linear.h"
#include "quant/row_formats.h"
#include "runtime/parameters/parameter_source.h"
#include "support/forwarding_backend.h"
#include "support/random_blocks.h"

namespace lathe {
namespace {

// The second step of each size replays what the first recorded.
void expect_the_same_bits(Backend& recording, Backend& op_by_op, DType compute_dtype, DecoderStyle style,
                          int64_t width, std::optional<DType> quantized) {
  SmallDecoder actual(recording, compute_dtype, style, Purpose::decode, width, quantized);
  SmallDecoder expected(op_by_op, compute_dtype, style, Purpose::decode, width, quantized);
  for (const size_t rows : {1, 3, 1, 7}) {
    actual.poison_arena();
    actual.extend(std::vector<int32_t>(rows, 1));
    expected.extend(std::vector<int32_t>(rows, 1));
    EXPECT_TRUE(actual.output() == expected.output()) << rows << " rows";
  }
}

TEST(DecodingStep, HasTheBitsOfItsOpsOneByOne) {
  using enum DecoderStyle;
  ThreadPool one(1), many(11);
  for (const cpu::VectorKernels* simd : cpu::instruction_sets()) {
    SCOPED_TRACE(simd->name);
    const auto plain = cpu::open(one, *simd, cpu::MatmulProvider::own),
               recording = cpu::open(many, *simd, cpu::MatmulProvider::own);
    ForwardingBackend op_by_op(*plain);
    // The activation is fused at a width of 128, and not at 72. A sum of 832 is cut in two.
    for (const DecoderStyle style : {rotary, learned, adapted, prompted}) {
      SCOPED_TRACE(testing::Message() << "style " << static_cast<int>(style));
      expect_the_same_bits(*recording, op_by_op, DType::f32, style, 72, {});
      expect_the_same_bits(*recording, op_by_op, DType::bf16, style, 128, {});
    }
    expect_the_same_bits(*recording, op_by_op, DType::f32, rotary, 832, {});
    expect_the_same_bits(*recording, op_by_op, DType::f16, rotary, 128, {});
    for (const DType quantized : {DType::int8, DType::int4, DType::blocks}) {
      SCOPED_TRACE(name_of(quantized));
      expect_the_same_bits(*recording, op_by_op, DType::f32, adapted, 256, quantized);
    }
  }
}

TEST(DecodingStep, TakesBlockFormatsThatChangeWithinAPanel) {
  constexpr int64_t kCols = 256;
  const BlockFormat *first = &block_format(BlockType::q4_k), *second = &block_format(BlockType::q6_k);
  ThreadPool threads(3);
  for (const cpu::VectorKernels* simd : cpu::instruction_sets()) {
    const auto backend = cpu::open(threads, *simd);
    for (const auto& [split, rows] : {std::pair<int64_t, int64_t>{64, 83}, {48, 96}, {70, 89}}) {
      const RowFormats* formats = RowFormats::of({{first, 0, split}, {second, split, rows - split}});
      Form form = backend->weight_form(WeightUse::matmul, DType::blocks, DType::f32);
      form.formats = formats;
      const Backend::Memory memory = backend->allocate(backend->weight_bytes(rows, kCols, form));
      const Tensor weight{memory.get(), rows, kCols, kCols, form.dtype, form.layout, formats};
      for (const Segment& part : formats->segments) {
        write_block_rows({part.row, part.rows, random_blocks(*part.format, part.rows * kCols, rows).data()},
                         weight, *backend);
      }
      std::vector<float> x(kCols), y(rows);
      fill_normal(x.data(), 0, kCols, 1, 1);
      const Op op = LinearOp{};
      const auto operands = as_list<LinearOp, Tensor>(
          {.x = Tensor::dense(x.data(), 1, kCols), .weight = weight, .y = Tensor::dense(y.data(), 1, rows)});
      const Backend::Memory workspace = backend->allocate(backend->workspace_bytes(op, operands, {}));
      backend->launch(op, operands, {workspace.get()});
      const std::vector<float> expected = y;
      std::ranges::fill(y, 0.0f);
      const Instruction step{&op, {operands.begin(), operands.end()}, {workspace.get()}};
      backend->record({&step, 1})();
      EXPECT_EQ(y, expected) << simd->name << ", from row " << split;
    }
  }
}

TEST(DecodingStep, IsOneParallelRegion) {
  static int regions = 0;
  ThreadPool counting(2, [](void (*work)(void*), void* argument, unsigned, unsigned) {
    ++regions;
    work(argument);
  });
  const auto backend = cpu::open(counting, cpu::chosen_instruction_set());
  for (const DecoderStyle style : {DecoderStyle::rotary, DecoderStyle::learned, DecoderStyle::adapted}) {
    SmallDecoder model(*backend, DType::f32, style, Purpose::decode, 128);
    model.extend({70, 5});
    regions = 0;
    model.extend({1, 1});
    EXPECT_EQ(regions, 1);
  }
}

}  // namespace
}  // namespace lathe
