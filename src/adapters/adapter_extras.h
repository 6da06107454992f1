#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "models/model.h"

namespace lathe {

enum class AdapterUse : uint8_t {
  run,    // frozen, beside the base's weights
  train,  // the same, but its parameters are trained further
  merge,  // folded into the weights, which leaves a model without an adapter
};

// What an adapter does to the token embedding, or to the head.
struct TableChange {
  std::string module;
  DType base_type = DType::f32;
  bool whole = false;                  // it is trained whole: PEFT's "modules_to_save"
  std::vector<TokenId> rows;           // or these rows are: "trainable_token_indices"
  std::optional<StoredTensor> frozen;  // the adapter's own table, in place of the base's
};

// What saving an adapter needs besides its trained parameters.
struct AdapterExtras {
  std::string base_fingerprint;        // from before the model's tensors changed
  std::shared_ptr<const Json> config;  // of the adapter that the run went on from, if any
  std::string identity;                // a hash of that adapter
  TableChange embedding, head;
  bool is_tied = false;        // the two are still one matrix
  bool has_tokenizer = false;  // that differs from the base's by more than a prompt style
};

// For a base that is still as it was loaded.
AdapterExtras extras_for(const Model& base);

}  // namespace lathe
