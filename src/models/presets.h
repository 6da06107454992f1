#pragma once

#include <optional>
#include <string>

#include "core/json_fwd.h"
#include "ops/nn/activation.h"
#include "ops/nn/norm.h"

// Configs for models that are trained from nothing.
namespace lathe {

enum class Positions : uint8_t { rope, learned, none };

struct Shape {
  std::string arch = "llama";  // or "gpt" or "lstm"
  int64_t layers = 4;
  int64_t hidden = 256;
  int64_t heads = 0;     // default: heads of 64
  int64_t kv_heads = 0;  // default: as many as heads
  int64_t ffn = 0;       // default: 8/3 of hidden if the activation is gated, else 4 times
  int64_t vocabulary = 0;
  int64_t context_length = 0;  // default: what it is trained at, or 2048
  double rope_theta = 10000;
  bool tied = true;
  double norm_epsilon = 1e-5;
  int64_t head_width = 0;  // default: the heads fill `hidden`
  double rope_share = 1;   // of each head
  double dropout = 0, attention_dropout = 0;
  double init_std = 0.02;          // of the initial weights
  bool scale_output_init = false;  // by 1 / sqrt(2 layers), as a gpt always does

  // The parts that `arch` decides unless they are set.
  std::optional<NormKind> norm;
  std::optional<ActivationOp> activation;
  std::optional<Positions> positions;
  std::optional<bool> biases;
};

ActivationOp activation_of(const Shape& shape);

// As config.json holds it: transformers' llama or gpt2 if one computes the same, and otherwise Lathe's own.
Json config_of(const Shape& shape);

// `name` is a preset such as "llama-135m", a config.json, or a folder with one.
Json config_of(const std::string& name);

}  // namespace lathe
