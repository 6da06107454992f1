// What ops declare, and what the passes make of it.
#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

#include "backends/reference/backend.h"
#include "graph/builder.h"
#include "graph/flops.h"
#include "graph/passes/adapt.h"
#include "graph/passes/quantize.h"
#include "graph/program.h"
#include "lathe/error.h"
#include "ops/ops.h"

namespace lathe {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr int64_t kVocabulary = 96, kWidth = 64;
constexpr Heads kHeads{4, 2, 16};
constexpr int64_t kBlockWeights = kWidth * (kHeads.total_width() + kHeads.query_width());

Graph attention_model(int64_t blocks) {
  Graph graph;
  const Scope root{graph, "model"};
  Value x = embedding(root, table(root / "tokens", kVocabulary, kWidth, 1), Input::ids);
  x = add(root, x, embedding(root, table(root / "positions", 32, kWidth, 1), Input::positions));
  for (int64_t block = 0; block < blocks; ++block) {
    const Scope s = root[block];
    const Value qkv = linear(s / "qkv", norm(s / "norm", x, {}), kHeads.total_width(), {});
    x = add(s, x, linear(s / "o", attention(s, qkv, {kHeads}, 0.1f), kWidth, {}));
  }
  logits(root, x, table(root / "head", kVocabulary, kWidth, 1));
  return graph;
}

Graph compiled(const Graph& model, CompileOptions options) {
  options.capacity = {32, 2, 32};
  options.limits = {32};
  return compile(model, options, *reference::open()).graph;
}

// The input of each block's first linear op comes from a norm. The second's is read by attention's backward
// too.
TEST(Precision, OnlyLinearOpsReadBf16OnABackendOfF32Activations) {
  const auto narrow_values = [](const Graph& model, const CompileOptions& options) {
    const Graph graph = compiled(model, options);
    int64_t count = 0;
    for (const Node& node : graph.nodes) {
      node.each_operand([&](Value value, Access access) {
        if (graph[value].storage != Storage::temporary || graph[value].form.dtype != DType::bf16) return;
        count += access == Access::write;
        EXPECT_TRUE(access == Access::write ? node.is<NormOp>()
                                            : node.is<LinearOp>() || node.is<LinearBackwardOp>());
      });
    }
    return count;
  };
  Graph model = attention_model(2);
  for (Parameter& parameter : model.parameters) parameter.trained = true;
  EXPECT_EQ(narrow_values(model, {Purpose::train, DType::bf16}), 2);
  EXPECT_EQ(narrow_values(model, {Purpose::score, DType::bf16}), 2);
  EXPECT_EQ(narrow_values(model, {Purpose::train, DType::f32}), 0);
  EXPECT_EQ(narrow_values(model, {Purpose::train, DType::f16}), 0);
  EXPECT_EQ(narrow_values(model, {Purpose::decode, DType::bf16}), 0);
  Graph quantized = attention_model(2);
  quantize(quantized, Quantization::int8);
  EXPECT_EQ(narrow_values(quantized, {Purpose::score, DType::bf16}), 0);
}

TEST(Node, AskingForAnotherKindFails) {
  const Node lookup = attention_model(1).nodes.front();
  // An add has as many operands as an embedding, so only the kind tells them apart.
  EXPECT_THAT([&] { lookup.get<AddOp>(); },
              ThrowsMessage<Error>(HasSubstr("expected the op add, got embedding")));
  EXPECT_EQ(lookup.op.get_if<AddOp>(), nullptr);
}

TEST(Op, ACopyIsIndependent) {
  const Op original = LinearBackwardOp{};
  Op copy = original;
  copy.set_compute_dtype(DType::bf16);
  EXPECT_EQ(copy.as<LinearBackwardOp>().forward.compute_dtype, DType::bf16);
  EXPECT_EQ(original.as<LinearBackwardOp>().forward.compute_dtype, DType::f32);
}

TEST(Op, NestedOperandsKeepTheirDeclarations) {
  const auto names = by_name<Fp8LinearBackwardOp, OperandInfo>(Op(Fp8LinearBackwardOp{}).operands());
  EXPECT_EQ(names.linear.weight.role, OperandRole::backward_weight);
  EXPECT_EQ(names.linear.dx.access, Access::write);
  EXPECT_EQ(names.linear.d_weight.access, Access::update);
  EXPECT_EQ(names.dy.scale.access, Access::read);
}

TEST(Op, TheWrongNumberOfOperandsFails) {
  const std::vector<Tensor> two(2);
  EXPECT_THAT([&] { (by_name<AddOp, Tensor>(two)); },
              ThrowsMessage<Error>(HasSubstr("expected 3 operands, got 2")));
}

TEST(Tensor, ReadingAnotherTypeFails) {
  uint16_t bits[2] = {};
  const Tensor narrow = Tensor::dense(bits, 1, 2, DType::bf16);
  EXPECT_EQ(narrow.row<uint16_t>(0), bits);
  EXPECT_THAT([&] { narrow.row(0); }, ThrowsMessage<Error>(HasSubstr("type bf16")));
  EXPECT_THAT([&] { narrow.row<int32_t>(0); }, ThrowsMessage<Error>(HasSubstr("type bf16")));
  for (const DType type : {DType::int8, DType::int4})
    EXPECT_THAT([&] { size_of(type); }, ThrowsMessage<Error>(HasSubstr("stored in blocks")));
}

RC_GTEST_PROP(Flops, TrainingCostsThreeForwardPassesHoweverItIsPlanned, ()) {
  const int64_t blocks = *rc::gen::inRange(1, 4), ranks = *rc::gen::inRange(1, 4);
  Graph model = attention_model(blocks);
  train_everything(model);
  const Flops forward = flops_of(compiled(model, {Purpose::score}));
  RC_ASSERT(forward.per_token == static_cast<double>(2 * (blocks * kBlockWeights + kVocabulary * kWidth)));
  RC_ASSERT(forward.per_squared_length == static_cast<double>(2 * blocks * kHeads.query_width()));

  const Flops training =
      flops_of(compiled(model, {.purpose = Purpose::train,
                                .compute_dtype = *rc::gen::element(DType::f32, DType::bf16, DType::e4m3),
                                .recompute = static_cast<Recompute>(*rc::gen::inRange(0, 3)),
                                .sharding = {ranks, *rc::gen::inRange(0, 4)}}));
  RC_ASSERT(training.per_token == 3 * forward.per_token);
  RC_ASSERT(training.per_squared_length == 3 * forward.per_squared_length);
}

TEST(Quantize, GoesByEachParametersRole) {
  Graph model = attention_model(1);
  quantize(model, Quantization::int4);
  std::vector<std::pair<std::string, DType>> held;
  held.reserve(model.parameters.size());
  for (const Parameter& parameter : model.parameters)
    held.emplace_back(parameter.name(), parameter.held_type());
  using testing::Pair;
  EXPECT_THAT(held, testing::ElementsAre(
                        Pair("model.tokens.weight", DType::int8), Pair("model.positions.weight", DType::f32),
                        Pair("model.0.norm.weight", DType::f32), Pair("model.0.qkv.weight", DType::int4),
                        Pair("model.0.o.weight", DType::int4), Pair("model.head.weight", DType::int8)));
}

TEST(Specialise, FindsTheHeadWhereverItStands) {
  Graph model = attention_model(1);
  const Value stream = model.nodes.front().get<EmbeddingOp>().y;
  linear(Scope{model, "probe"}, stream, 8, {});
  const Graph scoring = compiled(model, {Purpose::score});
  const auto loss = scoring.nodes[scoring.producer_of(scoring.output)].get<LinearCrossEntropyOp>();
  EXPECT_EQ(scoring.parameters[scoring[loss.weight].index].name(), "model.head.weight");
}

TEST(Specialise, ScoringHasNoDropout) {
  const Graph scoring = compiled(attention_model(2), {Purpose::score});
  for (const Node& node : scoring.nodes) {
    node.each_role([](Value, OperandRole role) { EXPECT_NE(role, OperandRole::dropout_keys); });
    if (const auto* op = node.op.get_if<AttentionOp>()) {
      EXPECT_FALSE(op->dropout);
    }
  }
}

}  // namespace
}  // namespace lathe
