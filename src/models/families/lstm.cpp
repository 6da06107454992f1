#include "models/families/lstm.h"

#include <cmath>

#include "core/json.h"
#include "graph/builder.h"
#include "models/registry.h"

namespace lathe {
namespace {

constexpr int64_t kLstmVersion = 1;
// A state has no length limit. This only bounds what a chat or a server plans for by default.
constexpr int64_t kDefaultContext = 2048;

Architecture build_lstm(const Config& config) {
  if (config.count("format_version") != kLstmVersion)
    config.refuse("format_version", "a newer Lathe wrote this model. Update Lathe.");
  if (config.is_set("bidirectional")) config.refuse("bidirectional", "a language model may not see ahead.");
  config.refuse_if_set({"tie_word_embeddings"});
  const LstmStyle style{config.count("hidden_size"), config.index("proj_size", 0), config.flag("bias", true)};
  if (style.projection >= style.hidden) config.refuse("proj_size", "it must be below hidden_size, or 0.");
  const int64_t vocabulary = config.count("vocab_size"), layers = config.layer_count("num_layers");
  const float dropout_rate = config.probability("dropout", 0);

  Architecture a{.context_length = config.count("max_position_embeddings", kDefaultContext)};
  const Scope root{a.graph};
  a.embedding = table(root / "embedding", vocabulary, config.count("input_size", style.hidden), 1);
  Value x = embedding(root / "embedding", a.embedding, Input::ids);
  for (int32_t layer = 0; layer < layers; ++layer) {
    const Scope s{a.graph, "lstm", layer};
    x = lstm(s, layer > 0 ? dropout(s, x, dropout_rate) : x, style);
  }
  const int64_t width = a.graph[x].cols;
  a.head = table(root / "lm_head", vocabulary, width, 0);
  a.graph.parameters[a.head].initial = {Initial::Kind::uniform, 1 / std::sqrt(static_cast<float>(width))};
  logits(root / "lm_head", x, a.head);
  return a;
}

}  // namespace

// The LSTM's keys are the arguments of torch.nn.LSTM.
Json lstm_config(const Shape& s) {
  return {{"model_type", kLstmType},
          {"format_version", kLstmVersion},
          {"vocab_size", s.vocabulary},
          {"input_size", s.hidden},
          {"hidden_size", s.hidden},
          {"num_layers", s.layers},
          {"bias", true},
          {"dropout", s.dropout},
          {"proj_size", 0}};
}

extern const Family kLstm{kLstmType, build_lstm};

}  // namespace lathe
