#pragma once

#include "graph/convolution.h"

namespace lathe {

// The kinds of layer that a test wants in the cache.
struct HybridLayers {
  bool full = true;
  int64_t window = 70;  // 0 for no sliding layers
  bool state = true;
};

// Parameter 0 is the embedding and the head. The weights are large enough that a wrong key or state shows.
inline Graph hybrid_graph(const HybridLayers& layers, int64_t vocabulary) {
  constexpr int64_t kWidth = 16;
  constexpr Heads kHeads{2, 1, 8};
  Graph graph;
  const Scope root{graph};
  const int32_t tokens = table(root / "tokens", vocabulary, kWidth, 0.3f);
  Value x = embedding(root, tokens, Input::ids);
  const auto projected = [&](const Scope& s, int64_t width) {
    return linear(s / "in", norm(s / "norm", x, {}), width, {0.3f});
  };
  if (layers.state) {
    const Scope s = (root / "layers")[0];
    const CausalConvOp op{.channels = kWidth, .taps = 4, .gated = true};
    x = add(s, x, causal_conv(s / "conv", projected(s, 3 * kWidth), op, true, 0.3f));
  }
  if (layers.window > 0) {
    const Scope s = (root / "layers")[1], sharing = (root / "layers")[2];
    const Value qkv = projected(s, kHeads.total_width());
    x = add(s, x, attention(s, qkv, {kHeads, 0.3f, layers.window}, 0));
    x = add(
        sharing, x,
        attention(sharing, qkv, {.heads = kHeads, .scale = 0.1f, .window = layers.window, .kv_block = 1}, 0));
  }
  if (layers.full) {
    const Scope s = (root / "layers")[3];
    x = add(s, x, attention(s, projected(s, kHeads.total_width()), {kHeads, 0.3f}, 0));
  }
  logits(root / "head", norm(root / "norm", x, {}), tokens);
  return graph;
}

}  // namespace lathe
