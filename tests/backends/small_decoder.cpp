#include "backends/small_decoder.h"

#include <cmath>

#include "core/random.h"
#include "graph/builder.h"
#include "graph/passes/adapt.h"
#include "graph/passes/llama_adapter.h"
#include "graph/passes/quantize.h"
#include "graph/passes/token_rows.h"
#include "support/random_blocks.h"

namespace lathe {
namespace {

constexpr int64_t kVocabulary = 51, kTokens = 320;

Graph build(DecoderStyle style, int64_t width, std::optional<DType> quantized) {
  const bool learned = style == DecoderStyle::learned, adapted = style == DecoderStyle::adapted;
  const Heads heads = learned ? Heads{2, 2, 24} : Heads{2, 1, 64};
  const NormStyle norm_style{learned ? NormKind::layer : NormKind::rms};
  const LinearStyle linear_style{.bias = learned};
  Graph graph;
  const Scope root{graph, "model"};
  const int32_t tokens = table(root / "tokens", kVocabulary, width, 1);
  Value x = embedding(root, tokens, Input::ids), angles;
  if (learned) {
    x = add(root, x,
            embedding(root, table(root / "places", SmallDecoder::kLongest, width, 1), Input::positions));
  } else {
    RopeTableOp op;
    for (int64_t j = 0; j < heads.width; j += 2) op.frequencies.push_back(std::pow(0.9, j));
    angles = rope_table(root, op);
  }
  for (int64_t block = 0; block < SmallDecoder::kBlocks; ++block) {
    const Scope s = root[block];
    Value qkv = linear_group(
        s, norm(s / "first_norm", x, norm_style),
        {{"q", heads.query_width()}, {"k", heads.key_value_width()}, {"v", heads.key_value_width()}},
        linear_style);
    if (adapted) qkv = head_norm(s / "q_norm", s / "k_norm", qkv, heads, {1e-6f});
    if (!learned) qkv = rope(s, qkv, angles, heads);
    x = add(s, x,
            linear(s / "o", attention(s, qkv, {heads, 0.125f, adapted ? 40 : 0}, 0), width, linear_style));
    const Value wide =
        linear(s / "up", norm(s / "second_norm", x, norm_style), round_up(width, 16), linear_style);
    const ActivationOp function{learned ? Activation::gelu_tanh : Activation::silu, !learned};
    x = add(s, x, linear(s / "down", activation(s, wide, function), width, linear_style));
  }
  logits(root, norm(root / "norm", x, norm_style), tokens);
  if (adapted) {
    add_lora(graph, {.rank = 4, .dropout = 0.1f, .scale_of = [](const std::string&) { return 0.5f; }});
  } else if (style == DecoderStyle::low_rank) {
    const auto scale_of = [](const std::string& module) -> std::optional<float> {
      if (module.ends_with(".k")) return {};
      return module.ends_with(".q") ? 0.25f : 0.5f;
    };
    add_lora(graph, {.rank = 35, .scale_of = scale_of});
  } else if (style == DecoderStyle::prompted) {
    add_llama_adapter(graph, {.length = 3, .first_layer = 1, .rescales = true});
  } else if (style == DecoderStyle::token_rows) {
    train_token_rows(graph, tokens, 3, {"rows", "table", "own_part", "new_part"});
  } else if (!quantized) {
    train_everything(graph);
  }
  if (quantized) {
    using enum Quantization;
    quantize(graph, quantized == DType::int8 ? int8 : quantized == DType::int4 ? int4 : q4_k_m);
  }
  return graph;
}

// Nothing starts at zero or one, where a fault could hide.
void fill(const Parameter& parameter, void* to) {
  auto* values = static_cast<float*>(to);
  const bool is_norm_weight = parameter.role == Parameter::Role::vector && parameter.initial.scale == 1;
  fill_normal(values, 0, parameter.size(), hash_text(parameter.name()), 0.1f);
  for (int64_t i = 0; i < parameter.size() && is_norm_weight; ++i) values[i] += 1;
}

void give_random_blocks(const Parameter& parameter, const ParameterSource::TakeBlocks& take) {
  for (const Piece& piece : parameter.pieces)
    take({piece.row, piece.rows,
          random_blocks(*piece.format, piece.rows * piece.cols, hash_text(piece.name)).data()});
}

}  // namespace

SmallDecoder::SmallDecoder(Backend& backend, DType compute_dtype, DecoderStyle style, Purpose purpose,
                           int64_t width, std::optional<DType> quantized)
    : arena_(backend) {
  constexpr int64_t kPages = kSequences * kLongest / kPageTokens;
  Program program =
      compile(build(style, width, quantized),
              {purpose, compute_dtype, {kTokens, kSequences, kTokens, kPages}, {kLongest}}, backend);
  store_.emplace(backend, program.graph.parameters, ParameterSource(fill, give_random_blocks));
  cache_.emplace(backend, program, CacheCapacity{kPages, kSequences});
  sequences_.assign(kSequences, KvCache::Sequence(*cache_));
  executor_.emplace(std::move(program), *store_, arena_, nullptr, cache_->layers());
}

void SmallDecoder::train(const std::vector<int32_t>& lengths) {
  Batch batch;
  for (const int32_t length : lengths) {
    for (int32_t position = 0; position < length; ++position) {
      const uint64_t bits = random_bits(1, rng_counter_++);
      if (position % 5 != 1) {
        batch.scored_rows.push_back(static_cast<int32_t>(batch.ids.size()));
        batch.targets.push_back(static_cast<int32_t>((bits >> 32) % kVocabulary));
      }
      batch.ids.push_back(static_cast<int32_t>(bits % kVocabulary));
      batch.positions.push_back(position);
      batch.row_keys.push_back(static_cast<uint32_t>(bits));
    }
    batch.offsets.push_back(static_cast<int32_t>(batch.ids.size()));
  }
  executor_->run(batch);
}

void SmallDecoder::extend(const std::vector<int32_t>& counts) {
  Batch batch;
  for (size_t s = 0; s < counts.size(); ++s) {
    KvCache::Sequence& sequence = sequences_[s];
    sequence.reserve(counts[s]);
    for (int32_t i = 0; i < counts[s]; ++i) {
      batch.ids.push_back(static_cast<int32_t>(random_bits(1, rng_counter_++) % kVocabulary));
      batch.positions.push_back(static_cast<int32_t>(sequence.length()) + i);
    }
    sequence.append(std::span(batch.ids).last(counts[s]));
    batch.pages.insert(batch.pages.end(), sequence.pages().begin(), sequence.pages().end());
    batch.offsets.push_back(static_cast<int32_t>(batch.ids.size()));
    batch.page_offsets.push_back(static_cast<int32_t>(batch.pages.size()));
    batch.scored_rows.push_back(batch.offsets.back() - 1);
  }
  executor_->run(batch);
}

void SmallDecoder::poison_arena() {
  store_->backend().upload(arena_.data(), std::vector<uint8_t>(arena_.size(), 0xff).data(), arena_.size());
}

std::vector<std::vector<float>> SmallDecoder::gradients() {
  std::vector<std::vector<float>> all;
  for (int32_t i = 0; i < std::ssize(store_->parameters()); ++i) {
    if (store_->parameters()[i].trained) all.push_back(store_->read_gradient(i));
  }
  return all;
}

}  // namespace lathe
