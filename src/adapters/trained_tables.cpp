#include "adapters/trained_tables.h"

#include <algorithm>

#include "adapters/lora.h"
#include "core/json.h"
#include "graph/passes/adapt.h"
#include "graph/passes/token_rows.h"
#include "models/vocabulary_size.h"

namespace lathe {
namespace {

// [rows, cols], with ones in the diagonal that starts at row `top`.
StoredTensor identity_at(const StoredTensor& like, int64_t rows, int64_t cols, int64_t top) {
  return computed(like, {rows, cols}, like.value_type(), [=](int64_t first, int64_t count, float* to) {
    std::fill_n(to, count * cols, 0.0f);
    for (int64_t row = std::max(first, top); row < std::min(first + count, top + cols); ++row)
      to[(row - first) * cols + row - top] = 1;
  });
}

// As token_rows.h describes it.
StoredTensor widened(const StoredTensor& table, const std::vector<TokenId>& ids, int64_t wide, DType type) {
  const int64_t width = table.shape[1];
  const StoredTensor padded =
      computed(table, {table.row_count(), wide}, type, [=](int64_t first, int64_t count, float* to) {
        std::vector<float> rows(count * width);
        table.read(first * width, count * width, rows.data(), DType::f32);
        std::fill_n(to, count * wide, 0.0f);
        for (int64_t row = 0; row < count; ++row) std::copy_n(&rows[row * width], width, to + row * wide);
      });
  std::vector<float> selectors(ids.size() * wide);
  for (size_t i = 0; i < ids.size(); ++i) selectors[i * wide + width + i] = 1;
  return with_rows(padded, ids, std::move(selectors), type);
}

void train_table(Model& model, int32_t index, const TableChange& change) {
  Parameter& parameter = model.graph().parameters[index];
  if (change.whole) return train_saved_module(model, parameter);
  if (change.rows.empty()) return;
  const StoredTensor table = model.tensors.at(parameter.name());
  const std::string stem = kPeftPrefix + change.module;
  const TokenRowNames names{stem + kTokenRowsEnding, stem + ".widened", stem + ".own_part",
                            stem + ".new_part"};
  // Only the trained rows needed f32.
  parameter.stored = change.frozen ? change.frozen->value_type() : change.base_type;
  const DType type = parameter.stored;
  const int64_t width = parameter.cols,
                extra = train_token_rows(model.graph(), index, std::ssize(change.rows), names);
  const StoredTensor wide = model.tensors[names.table] = widened(table, change.rows, width + extra, type);
  model.tensors[names.rows] = picked_rows(table, change.rows);
  model.tensors[names.own_part] = identity_at(wide, width + extra, width, 0);
  model.tensors[names.new_part] = identity_at(wide, width + extra, extra, width);
}

}  // namespace

AdapterExtras extras_for(const Model& base) {
  const Architecture& a = base.architecture;
  const Parameter &embedding = a.graph.parameters[a.embedding], &head = a.graph.parameters[a.head];
  return {.base_fingerprint = fingerprint(base.tensors),
          .embedding = {module_of(embedding.pieces.front()), embedding.stored},
          .head = {module_of({kHeadWeight}), head.stored},
          .is_tied = a.head == a.embedding};
}

void choose_trained_rows(AdapterExtras& extras, const Model& model, const std::vector<TokenId>& tokens,
                         bool whole) {
  // On a tied base, PEFT cannot load rows of the embedding beside a whole head.
  whole |= extras.head.whole && !tokens.empty();
  for (TableChange* table : {&extras.embedding, &extras.head}) {
    table->whole |= whole;
    for (const TokenId id : tokens) {
      if (std::find(table->rows.begin(), table->rows.end(), id) == table->rows.end())
        table->rows.push_back(id);
    }
    if (table->whole) *table = {table->module, table->base_type, true};
    // PEFT loads it into a table of the new size.
    if (table->frozen) table->frozen = resized(*table->frozen, model.architecture.vocabulary());
  }
}

void train_tables(Model& model, const AdapterExtras& extras) {
  train_table(model, model.architecture.embedding, extras.embedding);
  if (!extras.is_tied) train_table(model, model.architecture.head, extras.head);
}

void add_table_tensors(const AdapterExtras& extras, std::vector<TensorToWrite>& tensors) {
  if (extras.is_tied && extras.embedding.whole) {
    // PEFT wants the tied head too.
    TensorToWrite head = *std::find_if(tensors.begin(), tensors.end(), [&](const TensorToWrite& tensor) {
      return tensor.name == kPeftPrefix + extras.embedding.module + ".weight";
    });
    head.name = kPeftPrefix + std::string(kHeadWeight);
    tensors.push_back(std::move(head));
  }
  for (const TableChange* table : {&extras.embedding, &extras.head}) {
    if (!table->frozen) continue;
    const StoredTensor& frozen = *table->frozen;
    tensors.push_back(
        {kPeftPrefix + table->module + (table->rows.empty() ? "" : ".token_adapter.base_layer") + ".weight",
         frozen.value_type(), frozen.shape,
         [&frozen](void* to) { frozen.read(0, frozen.size(), to, frozen.value_type()); }});
  }
}

void add_table_settings(const AdapterExtras& extras, Json& config) {
  std::vector<std::string> saved = Config(config, kAdapterConfigFile).texts("modules_to_save");
  Json indices = Json::object();
  for (const TableChange* table : {&extras.embedding, &extras.head}) {
    // A tied head follows the embedding.
    if (extras.is_tied && table == &extras.head) continue;
    if (table->whole && !is_named_by(table->module, saved)) saved.push_back(table->module);
    if (!table->rows.empty()) indices[table->module] = table->rows;
  }
  config.erase("trainable_token_indices");
  config.erase("ensure_weight_tying");
  if (!indices.empty()) config["trainable_token_indices"] = indices;
  if (extras.is_tied && extras.embedding.whole) {
    config["ensure_weight_tying"] = true;
    // PEFT looks for these names before it ties, and GPT-2's embedding has neither.
    if (!is_named_by(extras.head.module, saved)) saved.push_back(extras.head.module);
  }
  if (!saved.empty()) config["modules_to_save"] = saved;
}

}  // namespace lathe
