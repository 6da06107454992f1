#pragma once

#include <functional>
#include <span>
#include <vector>

#include "core/token_id.h"
#include "formats/stored_tensor.h"

// Weights as an adapter changes them. Each is a view that computes rows on request, so none is held whole.
namespace lathe {

// Writes rows [first, first + count), densely. Threads may call it at once.
using MakeRows = std::function<void(int64_t first, int64_t count, float* to)>;

// Its rows are rounded to `type`. It has the path of `source`, and releases that tensor's pages.
StoredTensor computed(const StoredTensor& source, std::vector<int64_t> shape, DType type, MakeRows make);

// Whether they read the same memory in the same way. It reads none.
bool is_same_view(const StoredTensor& a, const StoredTensor& b);

std::vector<float> values_of(const StoredTensor& tensor);

// LoRA's two matrices as PEFT saves them.
struct LoraUpdate {
  StoredTensor a, b;  // [rank, in] and [out, rank]
  float scale = 1;
  bool transposed = false;                // the weight is [in, out], as embeddings and GPT-2's layers are
  std::optional<StoredTensor> magnitude;  // DoRA's, [out]
};

// For each output, DoRA's magnitude divided by the norm of the updated weight.
StoredTensor dora_gains(const StoredTensor& weight, const LoraUpdate& update);

// weight + scale * B A, times DoRA's gains, in f32. `weight` may be a stack of experts.
StoredTensor merged(const StoredTensor& weight, const LoraUpdate& update);

// The first `rows` rows of a table. Those that it lacks are its mean row, as in transformers.
StoredTensor resized(const StoredTensor& table, int64_t rows);

// `values` is [ids, width].
StoredTensor with_rows(const StoredTensor& table, std::span<const TokenId> ids, std::vector<float> values,
                       DType type);

// The rows `ids` of a table, in f32.
StoredTensor picked_rows(const StoredTensor& table, std::vector<TokenId> ids);

std::vector<float> mean_row(const StoredTensor& table);

}  // namespace lathe
