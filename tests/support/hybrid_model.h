#pragma once

#include <array>

#include "generate/scorer.h"
#include "support/hybrid_graph.h"
#include "support/models.h"

namespace lathe {

// A model with the given kinds of layer, on a CPU.
struct Hybrid {
  static constexpr int64_t kLongest = 640;

  explicit Hybrid(const HybridLayers& layers)
      : model{.name = "hybrid",
              .generation_config = std::make_shared<const Json>(Json::object()),
              .architecture = {.graph = hybrid_graph(layers, kTinyVocabulary)}} {}

  // Of each token after the first, from one pass without a cache.
  std::vector<float> log_probs(const std::vector<TokenId>& tokens) {
    return scorer.score(std::array{tokens})[0];
  }

  DeviceContext device{on_cpu(1)};
  Model model;
  Session session = model.make_session(device, 1);
  Scorer scorer{session, model, kLongest + 1};
};

// Every mix that the cache treats differently.
inline Hybrid& hybrid(size_t index) {
  static Hybrid models[] = {Hybrid({}), Hybrid({.window = 0}), Hybrid({.window = 64, .state = false}),
                            Hybrid({.full = false, .window = 1, .state = false}),
                            Hybrid({.full = false, .window = 0})};
  return models[index % std::size(models)];
}

}  // namespace lathe
