#pragma once

#include <span>
#include <string>
#include <vector>

#include "core/json_fwd.h"
#include "data/examples/row_shapes.h"

namespace lathe {

// The paths of the values in `row` that are not blank, not among `used`, and hold none that is.
std::vector<std::string> unused_keys_of(const Json& row, std::span<const Json* const> used);

// Names each key that rows hold and nothing reads, once over all files, with the flag that would use it.
class UnusedKeys {
 public:
  void add(const std::vector<std::string>& keys);
  // Warns of the keys that are new since the last call. Pretraining has flags for text only.
  void warn_of(const std::string& file, const RowShape& shape, bool is_pretraining = false);

 private:
  std::vector<std::string> keys_;
  size_t named_ = 0;
};

}  // namespace lathe
