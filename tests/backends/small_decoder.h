#pragma once

#include <optional>
#include <vector>

#include "runtime/cache/kv_cache.h"
#include "runtime/executor.h"

namespace lathe {

// Between them they hold every run of ops that a backend might fuse.
enum class DecoderStyle : uint8_t {
  rotary,      // RMSNorm, RoPE, GQA, a gated MLP
  learned,     // LayerNorm, biases, position embeddings
  adapted,     // as rotary, with QK-norm, a sliding window and LoRA with dropout
  prompted,    // as rotary, with LLaMA-Adapter v2
  low_rank,    // as rotary, with LoRA of a rank above a warp's size on all but the keys
  token_rows,  // as rotary, and only some rows of the tied embedding are trained
};

// A model of two blocks with seeded weights, compiled and bound to a backend.
class SmallDecoder {
 public:
  static constexpr int64_t kBlocks = 2, kSequences = 12, kLongest = 192;

  // With `quantized`, it is frozen apart from LoRA. DType::blocks stands for the formats of q4_k_m.
  SmallDecoder(Backend& backend, DType compute_dtype, DecoderStyle style, Purpose purpose, int64_t width = 72,
               std::optional<DType> quantized = {});

  // Adds the gradients of sequences of these lengths.
  void train(const std::vector<int32_t>& lengths);
  // Adds so many tokens to each of the first sequences.
  void extend(const std::vector<int32_t>& counts);

  // Fills the arena with NaN, as another program that shares it might.
  void poison_arena();

  // The losses, or the logits of each extended sequence's last token.
  std::vector<float> output() const { return executor_->read_output(); }
  // Of each trained parameter.
  std::vector<std::vector<float>> gradients();

 private:
  Arena arena_;
  std::optional<ParameterStore> store_;
  std::optional<KvCache> cache_;
  std::vector<KvCache::Sequence> sequences_;
  std::optional<Executor> executor_;
  uint64_t rng_counter_ = 0;
};

}  // namespace lathe
