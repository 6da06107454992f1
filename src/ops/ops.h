#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <variant>
#include <vector>

#include "core/dtype.h"
#include "ops/dropout.h"
#include "ops/lstm.h"

// Every op: its attributes, its operands, and how it treats each of them. In kAccess, one letter an operand:
//   r  read      w  written      u  updated in place (state, such as gradient accumulators)
//   o  read, and the op's first written operand may lie over it
// Operands hold graph values while compiling and tensors while running. Those marked "optional" may be
// absent. Indices are i32. Gains, biases, accumulators and whatever is marked f32 are f32 in every precision.
namespace lathe {

// Queries, keys and values lie side by side in one row: [query heads | key heads | value heads].
struct Heads {
  int64_t query = 0;
  int64_t key_value = 0;
  int64_t width = 0;

  constexpr int64_t group() const { return query / key_value; }
  constexpr int64_t query_width() const { return query * width; }
  constexpr int64_t key_value_width() const { return key_value * width; }
  constexpr int64_t total_width() const { return query_width() + 2 * key_value_width(); }
  constexpr int64_t key_column(int64_t head) const { return query_width() + head * width; }
  constexpr int64_t value_column(int64_t head) const { return key_column(key_value + head); }
};

// y[i] = table[ids[i]]. It also picks the scored rows of an activation.
struct EmbeddingOp {
  static constexpr std::string_view kName = "embedding", kAccess = "rrw";
  template <class T>
  struct Operands {
    T ids, table, y;
  };
};

// d_table[ids[i]] += dy[i]
struct EmbeddingBackwardOp {
  static constexpr std::string_view kName = "embedding_backward", kAccess = "rru";
  template <class T>
  struct Operands {
    T ids, dy, d_table;
  };
};

// y[rows[i]] = x[i], and zero elsewhere. `rows` rises strictly.
struct ScatterRowsOp {
  static constexpr std::string_view kName = "scatter_rows", kAccess = "rrw";
  template <class T>
  struct Operands {
    T rows, x, y;
  };
};

struct AddOp {
  static constexpr std::string_view kName = "add", kAccess = "oow";
  template <class T>
  struct Operands {
    T a, b, y;
  };
};

// Its own backward.
struct DropoutOp {
  Dropout dropout;

  static constexpr std::string_view kName = "dropout", kAccess = "orw";
  template <class T>
  struct Operands {
    T x, row_keys, y;
  };
};

enum class NormKind : uint8_t { rms, layer };

// sum = x + residual; y = normalise(sum) * gain + bias. Residual with sum, and bias, are optional.
struct NormOp {
  NormKind kind = NormKind::rms;
  float epsilon = 0;

  static constexpr std::string_view kName = "norm", kAccess = "rorrww";
  template <class T>
  struct Operands {
    T x, residual, gain, bias, sum, y;
  };
};

// `x` is what was normalised. dx includes d_sum. d_sum, d_gain and d_bias are optional.
struct NormBackwardOp {
  NormOp forward;

  static constexpr std::string_view kName = "norm_backward", kAccess = "rrrowuu";
  template <class T>
  struct Operands {
    T x, gain, dy, d_sum, dx, d_gain, d_bias;
  };
};

// An RMS norm of each query and key head; values pass through.
struct HeadNormOp {
  Heads heads;
  float epsilon = 0;

  static constexpr std::string_view kName = "head_norm", kAccess = "orrw";
  template <class T>
  struct Operands {
    T qkv, query_gain, key_gain, y;
  };
};

// The gains' gradients are optional.
struct HeadNormBackwardOp {
  HeadNormOp forward;

  static constexpr std::string_view kName = "head_norm_backward", kAccess = "rrrowuu";
  template <class T>
  struct Operands {
    T qkv, query_gain, key_gain, dy, d_qkv, d_query_gain, d_key_gain;
  };
};

// table[i] = scale * [cos(angles) | sin(angles)] in f32, with angles = positions[i] * frequencies in double.
struct RopeTableOp {
  std::vector<double> frequencies;
  float scale = 1;

  static constexpr std::string_view kName = "rope_table", kAccess = "rw";
  template <class T>
  struct Operands {
    T positions, table;
  };
};

// Rotates the pairs (j, j + width / 2) of each query and key head. With `inverse` it is its own backward.
struct RopeOp {
  Heads heads;
  bool inverse = false;

  static constexpr std::string_view kName = "rope", kAccess = "orw";
  template <class T>
  struct Operands {
    T qkv, table, y;
  };
};

// Causal attention inside each sequence; sequence s is rows [offsets[s], offsets[s + 1]).
// log_sum: f32 [tokens, query heads], the logarithm of each softmax's denominator. row_keys goes with
// dropout, whose column is the key's place in its sequence.
struct AttentionOp {
  Heads heads;
  float scale = 1;
  int64_t window = 0;  // a query sees this many keys, its own included; 0 for all
  Dropout dropout;

  constexpr int64_t first_key(int64_t position) const {
    return window > 0 && position >= window ? position - window + 1 : 0;
  }

  static constexpr std::string_view kName = "attention", kAccess = "rrrww";
  template <class T>
  struct Operands {
    T qkv, offsets, row_keys, y, log_sum;
  };
};

struct AttentionBackwardOp {
  AttentionOp forward;

  static constexpr std::string_view kName = "attention_backward", kAccess = "rrrrrrw";
  template <class T>
  struct Operands {
    T qkv, offsets, row_keys, y, log_sum, dy, d_qkv;
  };
};

constexpr int64_t kPageTokens = 64;

// Writes the new keys and values into the cache, then attends over it. A sequence's positions are
// consecutive, and position p of sequence s is in page pages[page_offsets[s] + p / kPageTokens]. cache:
// [pages, 2 * key_value_width * kPageTokens]. The order inside a page is the backend's own.
struct CachedAttentionOp {
  AttentionOp attention;

  static constexpr std::string_view kName = "cached_attention", kAccess = "rrrrruw";
  template <class T>
  struct Operands {
    T qkv, offsets, positions, page_offsets, pages, cache, y;
  };
};

enum class Activation : uint8_t { silu, gelu_tanh, gelu, relu };

// y = f(x), or if gated y = f(gate) * up with x = [gate | up].
struct ActivationOp {
  Activation function = Activation::silu;
  bool gated = false;

  static constexpr std::string_view kName = "activation", kAccess = "rw";
  template <class T>
  struct Operands {
    T x, y;
  };
};

struct ActivationBackwardOp {
  ActivationOp forward;

  static constexpr std::string_view kName = "activation_backward", kAccess = "orw";
  template <class T>
  struct Operands {
    T x, dy, dx;
  };
};

// Columns [column, column + width) of a linear op's output, adapted by a low-rank product.
struct LoraSlice {
  int64_t column = 0;
  int64_t width = 0;
  int64_t b_column = 0;  // where the slice's part of lora_b starts
  float scale = 1;
};

struct Lora {
  int64_t rank = 0;
  std::vector<LoraSlice> slices;
  Dropout dropout;  // each slice has its own mask
};

// y = x * weight^T + bias, with x and weight [out, in] rounded to `arithmetic` and sums in f32 or better.
// Then for slice s, with r its `rank` rows or columns:
//   low[:, r] = scale * dropout(x) * lora_a[r]^T       lora_a: [slices * rank, in]
//   y[:, slice] += low[:, r] * lora_b[:, its part]     lora_b: [rank, sum of the slices' widths]
// bias, the LoRA operands and row_keys are optional. y may be f32 in every precision.
struct LinearOp {
  DType arithmetic = DType::f32;
  Lora lora;

  static constexpr std::string_view kName = "linear", kAccess = "rrrrrrww";
  template <class T>
  struct Operands {
    T x, weight, bias, lora_a, lora_b, row_keys, y, low;
  };
};

// Each gradient is optional; the two of LoRA come together. `weight` is present only with dx, and `x` only
// with d_weight or LoRA's gradients.
struct LinearBackwardOp {
  LinearOp forward;

  static constexpr std::string_view kName = "linear_backward", kAccess = "rrrrrrrwuuuu";
  template <class T>
  struct Operands {
    T x, weight, lora_a, lora_b, row_keys, low, dy, dx, d_weight, d_bias, d_lora_a, d_lora_b;
  };
};

// losses[i] = -log softmax(x[i] * weight^T)[targets[i]] in f32, a chunk of rows at a time. With dx, it also
// gives the gradients of scale * sum(losses); `scale` is one f32, and d_weight is optional even then.
// backward_weight is the same weight in the form that dx needs.
struct LinearCrossEntropyOp {
  DType arithmetic = DType::f32;

  static constexpr std::string_view kName = "linear_cross_entropy", kAccess = "rrrrrwwu";
  template <class T>
  struct Operands {
    T x, weight, backward_weight, targets, scale, losses, dx, d_weight;
  };
};

// A matrix [rows, cols] in E4M3 or E5M2. Its values are rounded to bf16, scaled as Fp8Scale says, and rounded
// again. `scale` is one f32 that takes the codes back to values. `transposed` is [cols, any]: a column for
// each row, then zeros up to a multiple of 16. Either it or `cast` may be absent.
template <class T>
struct Fp8 {
  T cast, transposed, scale;
};

struct Fp8CastOp {
  static constexpr std::string_view kName = "fp8_cast", kAccess = "rwww";
  template <class T>
  struct Operands {
    T x;
    Fp8<T> y;
  };
};

// Two strings end to end.
template <const std::string_view& kFirst, const std::string_view& kSecond>
struct Joined {
  static constexpr auto kLetters = [] {
    std::array<char, kFirst.size() + kSecond.size()> letters{};
    for (size_t i = 0; i < letters.size(); ++i)
      letters[i] = i < kFirst.size() ? kFirst[i] : kSecond[i - kFirst.size()];
    return letters;
  }();
  static constexpr std::string_view kText{kLetters.data(), kLetters.size()};
};

// An op, and then Fp8CastOp on the last operand that it writes.
template <class Kind>
struct CastingOp {
  Kind producer;
  bool keeps_result = true;  // else only the cast is read, and that operand may be left unwritten

  static constexpr std::string_view kSuffix = "+cast", kCastAccess = "www";
  static constexpr std::string_view kName = Joined<Kind::kName, kSuffix>::kText,
                                    kAccess = Joined<Kind::kAccess, kCastAccess>::kText;
  template <class T>
  struct Operands {
    typename Kind::template Operands<T> producer;
    Fp8<T> y;
  };
};

// A LinearOp whose large product multiplies x's cast by a weight in the form kFp8Weight. linear.x is present
// only for LoRA.
struct Fp8LinearOp {
  LinearOp linear;

  static constexpr std::string_view kName = "fp8_linear", kAccess = "rrrrrrwwrrr";
  template <class T>
  struct Operands {
    LinearOp::Operands<T> linear;
    Fp8<T> x;
  };
};

// dx comes from dy's cast, which is always present, and d_weight from the transposes of dy and x. linear.x
// and linear.dy are present only for LoRA and the bias.
struct Fp8LinearBackwardOp {
  LinearBackwardOp linear;

  static constexpr std::string_view kName = "fp8_linear_backward", kAccess = "rrrrrrrwuuuurrrrrr";
  template <class T>
  struct Operands {
    LinearBackwardOp::Operands<T> linear;
    Fp8<T> x, dy;
  };
};

// One row of SampleOp's `draws`.
struct Draw {
  int32_t row = 0;  // of the logits
  float uniform = 0;
  float temperature = 1;  // 0 takes the first of the largest logits
  int32_t top_k = 0;
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  int32_t seen_begin = 0;  // the rows of `seen` that the penalties apply to
  int32_t seen_end = 0;

  static constexpr int64_t kWords = 11;

  // A token of the prompt has count 0: only the repetition penalty touches it.
  constexpr float penalised(float logit, int32_t count) const {
    logit = logit > 0 ? logit / repetition_penalty : logit * repetition_penalty;
    return count > 0 ? logit - presence_penalty - frequency_penalty * static_cast<float>(count) : logit;
  }
};
static_assert(sizeof(Draw) == 4 * Draw::kWords);

// Draws tokens from f32 logits. In order: penalties, temperature, top-k, top-p (the fewest tokens whose mass
// reaches it), min-p. A token that ties with one that is kept is kept too. The choice is the first token, in
// vocabulary order, at which the running probability passes `uniform`. draws: i32 [n, Draw::kWords]. seen:
// [any, 2], distinct (token, count) pairs for each draw. tokens: [n, 1]. log_probs: f32 [n, 3]: under the raw
// logits, with the temperature alone, and as drawn (0 for both when greedy).
struct SampleOp {
  static constexpr std::string_view kName = "sample", kAccess = "rrrww";
  template <class T>
  struct Operands {
    T logits, draws, seen, tokens, log_probs;
  };
};

// total += the sum of x's elements, or of their squares. Both are f32 and dense.
struct SumOp {
  bool squares = false;

  static constexpr std::string_view kName = "sum", kAccess = "ru";
  template <class T>
  struct Operands {
    T x, total;
  };
};

// One step of AdamW on flat f32 vectors, clipped by the norm sqrt(square_sum). It zeroes the gradients.
// If the norm is not finite, nothing else changes.
struct AdamWOp {
  float learning_rate = 0;
  float beta1 = 0.9f;
  float beta2 = 0.999f;
  float epsilon = 1e-8f;
  float weight_decay = 0;
  float max_norm = 0;        // 0 for no clipping
  int64_t step = 1;          // counted from 1
  int64_t decayed = 0;       // weight decay applies to this many leading elements
  float gradient_scale = 1;  // undoes loss scaling: gradients and norm are multiplied by it first

  static constexpr std::string_view kName = "adamw", kAccess = "ruuuu";
  template <class T>
  struct Operands {
    T square_sum, weights, gradients, mean, variance;
  };
};

// Makes a copy of a plain weight in the type and layout of `copy`.
struct DeriveOp {
  static constexpr std::string_view kName = "derive", kAccess = "rw";
  template <class T>
  struct Operands {
    T weight, copy;
  };
};

// A move of a parameter or its gradient between ranks. The parameter store runs it; no backend has a kernel
// for it. A buffer holds one shard for each rank: the actions that make one write `fresh`.
struct ShardOp {
  enum class Action : uint8_t {
    gather,   // starts to fill a buffer with the parameter
    arrive,   // waits for that
    clear,    // zeroes a buffer for the gradient
    reduce,   // starts to sum a gradient over the ranks
    collect,  // waits for that, and adds this rank's part to its shard
  };

  Action action = Action::gather;
  int32_t parameter = 0;

  static constexpr std::string_view kName = "shard", kAccess = "wu";
  template <class T>
  struct Operands {
    T fresh, buffer;
  };
};

using Op =
    std::variant<EmbeddingOp, EmbeddingBackwardOp, ScatterRowsOp, AddOp, DropoutOp, NormOp, NormBackwardOp,
                 HeadNormOp, HeadNormBackwardOp, RopeTableOp, RopeOp, AttentionOp, AttentionBackwardOp,
                 CachedAttentionOp, ActivationOp, ActivationBackwardOp, LinearOp, LinearBackwardOp,
                 LinearCrossEntropyOp, Fp8CastOp, CastingOp<NormOp>, CastingOp<NormBackwardOp>,
                 CastingOp<RopeOp>, CastingOp<ActivationOp>, CastingOp<ActivationBackwardOp>, Fp8LinearOp,
                 Fp8LinearBackwardOp, SampleOp, SumOp, AdamWOp, DeriveOp, ShardOp, LstmOp, LstmBackwardOp>;

std::string_view name_of(const Op& op);
std::string_view access_of(const Op& op);

}  // namespace lathe
