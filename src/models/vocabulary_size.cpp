#include "models/vocabulary_size.h"

#include "core/error.h"
#include "core/json.h"
#include "models/description.h"
#include "models/wrappers.h"
#include "ops/nn/linear.h"

namespace lathe {
namespace {

// Copies of a model share its description.
template <class Change>
void change_description(Architecture& a, Change change) {
  if (!a.description) return;
  DecoderSpec spec = *a.description;
  change(spec);
  a.description = std::make_shared<const DecoderSpec>(std::move(spec));
}

}  // namespace

void set_config(Model& model, const std::string& key, const Json& value) {
  Json config = *model.config;
  const bool wraps = is_wrapper(Config(config, model.name));
  if (wraps) config["text_config"][key] = value;
  if (!wraps || key != "vocab_size" || config.contains(key)) config[key] = value;
  model.config = std::make_shared<const Json>(std::move(config));
}

void resize_vocabulary(Model& model, int64_t rows) {
  Architecture& a = model.architecture;
  if (rows == a.vocabulary()) return;
  for (int32_t index = 0; index < std::ssize(a.graph.parameters); ++index) {
    const Parameter& other = a.graph.parameters[index];
    if (index == a.embedding || other.role != Parameter::Role::token_embedding || other.rows >= rows)
      continue;
    fail_input(
        "{}: the vocabulary cannot grow to {} tokens, because {} has only {} rows. Train tokens that the "
        "vocabulary has, such as its unused ones.",
        model.name, rows, other.name(), other.rows);
  }
  for (const int32_t index : {a.embedding, a.head}) {
    Parameter& table = a.graph.parameters[index];
    table.rows = table.pieces.front().rows = rows;
    for (ValueInfo& value : a.graph.values) {
      if (value.storage == Storage::parameter && value.index == index) value.fixed_rows = rows;
    }
  }
  a.graph[a.graph.output].cols = rows;
  change_description(a, [&](DecoderSpec& spec) { spec.vocabulary = rows; });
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
  change_description(a, [](DecoderSpec& spec) { spec.tied = false; });
  set_config(model, "tie_word_embeddings", false);
}

}  // namespace lathe
