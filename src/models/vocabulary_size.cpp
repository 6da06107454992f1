#include "models/vocabulary_size.h"

#include "core/json.h"
#include "ops/nn/linear.h"

namespace lathe {

void set_config(Model& model, const std::string& key, const Json& value) {
  Json config = *model.config;
  config[key] = value;
  model.config = std::make_shared<const Json>(std::move(config));
}

void resize_vocabulary(Model& model, int64_t rows) {
  Architecture& a = model.architecture;
  if (rows == a.vocabulary()) return;
  for (const int32_t index : {a.embedding, a.head}) {
    Parameter& table = a.graph.parameters[index];
    table.rows = table.pieces.front().rows = rows;
    for (ValueInfo& value : a.graph.values) {
      if (value.storage == Storage::parameter && value.index == index) value.fixed_rows = rows;
    }
  }
  a.graph[a.graph.output].cols = rows;
  if (a.description) a.description->vocabulary = rows;
  set_config(model, "vocab_size", rows);
}

void untie_head(Model& model) {
  Architecture& a = model.architecture;
  if (a.head != a.embedding) return;
  Parameter head = a.graph.parameters[a.embedding];
  head.role = Parameter::Role::head;
  head.pieces.front().name = kHeadWeight;
  a.head = a.graph.add(std::move(head));
  a.graph[a.graph.nodes[a.graph.producer_of(a.graph.output)].get<LinearOp>().weight].index = a.head;
  if (a.description) a.description->tied = false;
  set_config(model, "tie_word_embeddings", false);
}

}  // namespace lathe
