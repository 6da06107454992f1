#include "runtime/batch.h"

#include "core/random.h"
#include "data/examples/packing.h"

namespace lathe {

void Batch::add(const Example& example, uint64_t key) {
  add_rows(example, 0, rows_needed(example), key);
  end_sequence();
}

void Batch::add_rows(const Example& example, int64_t begin, int64_t end, uint64_t key) {
  for (auto position = static_cast<int32_t>(begin); position < end; ++position) {
    if (example.trained[position + 1]) {
      scored_rows.push_back(static_cast<int32_t>(ids.size()));
      targets.push_back(example.ids[position + 1]);
      weights.push_back(example.weights.empty() ? 1 : example.weights[position + 1]);
    }
    ids.push_back(example.ids[position]);
    positions.push_back(position);
    row_keys.push_back(static_cast<uint32_t>(random_bits(key, position)));
  }
}

void Batch::end_sequence(int32_t prompt) {
  offsets.push_back(static_cast<int32_t>(ids.size()));
  prompts.push_back(prompt);
}

}  // namespace lathe
