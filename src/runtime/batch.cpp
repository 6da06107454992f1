#include "runtime/batch.h"

#include "core/random.h"
#include "data/examples/packing.h"

namespace lathe {

void Batch::add(const Example& example, uint64_t key) {
  const int64_t rows = rows_needed(example);
  for (int32_t position = 0; position < rows; ++position) {
    if (example.trained[position + 1]) {
      scored_rows.push_back(static_cast<int32_t>(ids.size()));
      targets.push_back(example.ids[position + 1]);
      weights.push_back(example.weights.empty() ? 1 : example.weights[position + 1]);
    }
    ids.push_back(example.ids[position]);
    positions.push_back(position);
    row_keys.push_back(static_cast<uint32_t>(random_bits(key, position)));
  }
  offsets.push_back(static_cast<int32_t>(ids.size()));
}

}  // namespace lathe
