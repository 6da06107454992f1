// What a LoRA adapter of PEFT does to the embeddings and the head. In the order in which they apply:
//   MODULE.weight                                 a table that was saved because it was resized
//   MODULE.base_layer.weight                      the same, under a wrapper; `token_adapter` may come between
//   MODULE.weight, in "modules_to_save"           a trained copy, which a tied module does not share
//   MODULE.token_adapter.trainable_tokens_delta   rows that replace those of "trainable_token_indices"
//   MODULE.lora_embedding_A and _B, or lm_head.lora_A.weight and lora_B.weight, and lora_magnitude_vector
#include <algorithm>
#include <set>

#include "adapters/lora.h"
#include "core/error.h"
#include "core/progress.h"
#include "graph/passes/adapt.h"
#include "models/block_weights.h"
#include "models/vocabulary_size.h"

namespace lathe {
namespace {

class TableReader {
 public:
  TableReader(Model& model, AdapterFiles& adapter, const LoraConfig& lora, AdapterUse use)
      : model_(model), a_(model.architecture), adapter_(adapter), lora_(lora), use_(use) {}

  void run(AdapterExtras& extras) {
    for (const Parameter& parameter : a_.graph.parameters) {
      if (parameter.role != Parameter::Role::position_embedding) continue;
      const std::string module = module_of(parameter.pieces.front());
      if (has_lora(module, true)) replace(parameter.name(), with_lora(module, true, tensor_of(parameter)));
    }
    TableChange &in = extras.embedding, &out = extras.head;
    const bool was_tied = extras.is_tied;
    in.whole = lora_.is_saved(in.module);
    const bool shares_copy = was_tied && in.whole && lora_.ties_weights;
    out.whole = lora_.is_saved(out.module) || shares_copy;
    Saved saved_in = take_saved(in, a_.embedding), saved_out = take_saved(out, a_.head);
    if (shares_copy) saved_out.own = saved_in.own;
    if (was_tied && !saved_in.base) saved_in.base = saved_out.base;
    if (was_tied && !saved_out.base) saved_out.base = saved_in.base;

    in.rows = trainable_tokens(adapter_, in.module, true);
    out.rows = trainable_tokens(adapter_, out.module, false);
    const bool shares_rows =
        was_tied && !out.whole && !in.rows.empty() && (out.rows.empty() || out.rows == in.rows);
    const int64_t vocabulary = vocabulary_of({&saved_in, &saved_out}, {&in, &out});
    const std::vector<float> rows_in = take_rows(in, a_.embedding);
    if (shares_rows) {
      out.rows = in.rows;
      adapter_.weights.tensors.erase(kPeftPrefix + out.module + kTokenRowsEnding);
    }
    StoredTensor embedding = table_of(in, saved_in, a_.embedding, vocabulary, rows_in);
    StoredTensor head =
        table_of(out, saved_out, a_.head, vocabulary, shares_rows ? rows_in : take_rows(out, a_.head));
    if (has_lora(in.module, true)) embedding = with_lora(in.module, true, embedding);
    if (has_lora(out.module, false)) head = with_lora(out.module, false, head);

    // Two copies that are equal now would still part in training.
    const bool may_part =
        use_ == AdapterUse::train && !shares_copy && (in.whole || out.whole || in.rows != out.rows);
    extras.is_tied =
        was_tied && !may_part && (is_same_view(embedding, head) || hold_the_same(embedding, head));
    resize_vocabulary(model_, vocabulary);
    if (!extras.is_tied) {
      untie_head(model_);
      replace(a_.graph.parameters[a_.head].name(), head);
    }
    replace(a_.graph.parameters[a_.embedding].name(), embedding);
  }

 private:
  struct Saved {
    std::optional<StoredTensor> base, own;
  };

  const StoredTensor& tensor_of(const Parameter& parameter) const {
    return model_.tensors.at(parameter.name());
  }
  bool has(const std::string& name) const { return adapter_.weights.tensors.contains(kPeftPrefix + name); }

  // A merged model is exported in its base's types.
  void replace(const std::string& name, const StoredTensor& tensor) {
    for (Parameter& parameter : a_.graph.parameters) {
      if (use_ == AdapterUse::merge || parameter.name() != name) continue;
      parameter.stored = tensor.value_type();
      replace_tensor(parameter, model_.tensors, name, tensor);
      // A head that was just untied has the embedding's format, and had no tensor to tell where that came
      // from.
      if (tensor.format || a_.graph.quantization.empty()) take_block_formats(parameter, model_.tensors);
    }
    model_.tensors[name] = tensor;
  }

  // With any number of rows.
  StoredTensor take_table(const std::string& name, int32_t index) {
    const Parameter& parameter = a_.graph.parameters[index];
    const auto found = adapter_.weights.tensors.find(kPeftPrefix + name);
    const int64_t rows = found == adapter_.weights.tensors.end() ? parameter.rows : found->second.row_count();
    return take_tensor(adapter_, name, {std::max<int64_t>(rows, 1), parameter.cols}, model_);
  }

  Saved take_saved(const TableChange& table, int32_t index) {
    Saved saved;
    const std::string& module = table.module;
    // The head of "ensure_weight_tying" only repeats the embedding.
    if (lora_.is_saved(module) || (table.whole && has(module + ".weight")))
      saved.own = take_table(module + ".weight", index);
    adapter_.weights.tensors.erase(kPeftPrefix + module + ".modules_to_save.weight");  // `own` again
    for (const char* wrapper : {"", ".base_layer", ".token_adapter.base_layer", ".original_module"}) {
      if (const std::string name = module + wrapper + ".weight"; has(name))
        saved.base = take_table(name, index);
    }
    return saved;
  }

  // A saved table gives the size that the model had in training. Otherwise only trained rows can tell.
  int64_t vocabulary_of(std::initializer_list<const Saved*> saved,
                        std::initializer_list<const TableChange*> tables) const {
    std::set<int64_t> sizes;
    for (const Saved* one : saved) {
      if (one->own || one->base) sizes.insert((one->own ? one->own : one->base)->row_count());
    }
    for (const TableChange* table : tables) {
      const std::string stem = kPeftPrefix + table->module;
      for (const auto& [ending, axis] : {std::pair{".lora_embedding_A", 1}, {".lora_B.weight", 0}}) {
        const auto found = adapter_.weights.tensors.find(stem + ending);
        if (found != adapter_.weights.tensors.end() && found->second.shape.size() == 2 &&
            found->second.size() > 0)
          sizes.insert(found->second.shape[axis]);
      }
    }
    if (sizes.size() > 1) {
      fail_input("{}: its tensors are for vocabularies of both {} and {} tokens. Save it again.",
                 adapter_.origin.string(), *sizes.begin(), *sizes.rbegin());
    }
    int64_t size = sizes.empty() ? a_.vocabulary() : *sizes.begin();
    for (const TableChange* table : tables) {
      const int64_t limit = sizes.empty() ? 2 * a_.vocabulary() + std::ssize(table->rows) : size;
      for (const int64_t id : table->rows) {
        if (id < 0 || id >= limit)
          adapter_.config().refuse("trainable_token_indices",
                                   fmt::format("{} has only {} tokens.", model_.name, a_.vocabulary()));
        size = std::max(size, id + 1);
      }
    }
    return size;
  }

  std::vector<float> take_rows(const TableChange& table, int32_t index) {
    if (table.rows.empty()) return {};
    return values_of(take_tensor(adapter_, table.module + kTokenRowsEnding,
                                 {std::ssize(table.rows), a_.graph.parameters[index].cols}, model_));
  }

  StoredTensor table_of(TableChange& table, const Saved& saved, int32_t index, int64_t vocabulary,
                        std::vector<float> rows) const {
    const StoredTensor& base = tensor_of(a_.graph.parameters[index]);
    // PEFT saves the table beside LoRA on it, changed or not.
    if (!saved.own && saved.base && !hold_the_same(*saved.base, base)) table.frozen = saved.base;
    const StoredTensor start = saved.own.value_or(table.frozen.value_or(base));
    const std::set<TokenId> given(table.rows.begin(), table.rows.end());
    const int64_t lacking =
        vocabulary - start.row_count() -
        std::distance(given.lower_bound(static_cast<TokenId>(start.row_count())), given.end());
    if (lacking > 0) {
      warn(fmt::format(
          "{}: was trained with {} tokens, but did not save {} new rows of {}. They get the mean row.",
          adapter_.origin.string(), vocabulary, lacking, table.module));
    }
    const StoredTensor whole = resized(start, vocabulary);
    return rows.empty() ? whole : with_rows(whole, table.rows, std::move(rows), DType::f32);
  }

  // "ensure_weight_tying" takes the head out of the targets, but still saves its tensors.
  bool has_lora(const std::string& module, bool is_embedding) const {
    return lora_.is_target(module) || (lora_.ties_weights && !is_embedding && has(module + ".lora_A.weight"));
  }

  StoredTensor with_lora(const std::string& module, bool is_embedding, const StoredTensor& table) {
    if (use_ == AdapterUse::train) refuse_to_train(adapter_, "target_modules", "LoRA on " + module);
    const int64_t rank = lora_.rank_of(module), in = table.shape[is_embedding ? 0 : 1],
                  out = table.shape[is_embedding ? 1 : 0];
    const auto take = [&](const char* name, const std::vector<int64_t>& shape) {
      return take_tensor(adapter_, module + name, shape, model_);
    };
    LoraUpdate update{take(is_embedding ? ".lora_embedding_A" : ".lora_A.weight", {rank, in}),
                      take(is_embedding ? ".lora_embedding_B" : ".lora_B.weight", {out, rank}),
                      lora_.scale_of(module), is_embedding};
    if (lora_.is_dora) update.magnitude = take_magnitude(adapter_, module, out, model_);
    return merged(table, update);
  }

  Model& model_;
  Architecture& a_;
  AdapterFiles& adapter_;
  const LoraConfig& lora_;
  const AdapterUse use_;
};

}  // namespace

void change_tables(Model& model, AdapterFiles& adapter, const LoraConfig& lora, AdapterUse use,
                   AdapterExtras& extras) {
  TableReader(model, adapter, lora, use).run(extras);
}

}  // namespace lathe
