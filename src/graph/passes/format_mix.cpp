#include "graph/passes/format_mix.h"

#include <algorithm>

#include "ops/nn/attention.h"
#include "ops/nn/linear.h"

namespace lathe {
namespace {

bool fits_k_blocks(int64_t cols) { return cols % block_format(BlockType::q4_k).width == 0; }

BlockType main_type(Quantization mix) {
  switch (mix) {
    case Quantization::q4_0: return BlockType::q4_0;
    case Quantization::iq4_nl: return BlockType::iq4_nl;
    case Quantization::q4_k_m: return BlockType::q4_k;
    case Quantization::q5_k_m: return BlockType::q5_k;
    case Quantization::q6_k: return BlockType::q6_k;
    default: return BlockType::q8_0;
  }
}

bool names_module(const Piece& piece, std::initializer_list<std::string_view> modules) {
  return std::ranges::any_of(
      modules, [&](std::string_view module) { return piece.name.find(module) != std::string::npos; });
}

}  // namespace

FormatMix::FormatMix(const Graph& graph, Quantization mix) : mix_(mix) {
  for (const Node& node : graph.nodes) {
    blocks_ = std::max<int64_t>(blocks_, node.block + 1);
    node.each_operand([&](Value value, Access) {
      if (graph[value].storage == Storage::parameter) block_of_[graph[value].index] = node.block;
    });
    if (node.is<LinearOp>()) head_ = graph[node.get<LinearOp>().weight].index;  // the last one
    if (!node.is<AttentionOp>()) continue;
    const Heads& heads = node.op.as<AttentionOp>().heads;
    has_small_values_ = heads.query >= 4 * heads.key_value;
  }
}

const BlockFormat& FormatMix::format_of(int32_t parameter, const Piece& piece) const {
  using enum BlockType;
  const BlockType type = preferred_type(parameter, piece);
  if (fits_k_blocks(piece.cols)) return block_format(type);
  // Blocks of 256 give way to blocks of 32 with a little more precision.
  return block_format(type == q4_k ? q5_0 : type == q5_k ? q5_1 : type == q6_k ? q8_0 : type);
}

BlockType FormatMix::preferred_type(int32_t parameter, const Piece& piece) const {
  const BlockType main = main_type(mix_);
  if (parameter == head_) return main == BlockType::q8_0 ? main : BlockType::q6_k;
  const bool is_value = names_module(piece, {".v_proj."});
  if (mix_ == Quantization::iq4_nl && is_value && has_small_values_) return BlockType::q5_k;
  if (mix_ != Quantization::q4_k_m && mix_ != Quantization::q5_k_m) return main;
  if (names_module(piece, {".qkv_proj.", ".c_attn.", ".query_key_value.", ".in_proj_qkv."}))
    return main == BlockType::q4_k ? BlockType::q5_k : BlockType::q6_k;
  const bool is_down =
      names_module(piece, {".down_proj", ".mlp.c_proj.", ".dense_4h_to_h.", ".output_linear.", ".w2."});
  return (is_value || is_down) && gets_more_bits(block_of_.at(parameter)) ? BlockType::q6_k : main;
}

// Half of the blocks: the first and the last eighth, and every third in between.
bool FormatMix::gets_more_bits(int64_t block) const {
  const int64_t eighth = blocks_ / 8;
  return block < eighth || block >= 7 * blocks_ / 8 || (block - eighth) % 3 == 2;
}

std::vector<const BlockFormat*> candidate_formats(Quantization mix, int64_t cols) {
  using enum BlockType;
  if (mix != Quantization::iq4_nl && mix != Quantization::q4_k_m && mix != Quantization::q5_k_m) return {};
  const BlockType smallest = mix == Quantization::iq4_nl ? iq4_nl : q4_k;
  std::vector<const BlockFormat*> formats;
  for (const BlockType type :
       fits_k_blocks(cols) ? std::vector{smallest, q5_k, q6_k, q8_0} : std::vector{iq4_nl, q5_0, q5_1, q8_0})
    formats.push_back(&block_format(type));
  return formats;
}

}  // namespace lathe
