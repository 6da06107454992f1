#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "core/os/files.h"

namespace lathe {

// Computes the rows of a tensor that is not contiguous in one file, such as a sharded one.
struct TensorRecipe {
  int64_t row_bytes = 0;
  std::function<void(int64_t first, int64_t count, char* to)> make_rows;  // threads may call it at once
  std::function<void()> release;
};

// A row is an index of the first axis, so a vector's rows are its elements.
struct StoredTensor {
  std::optional<DType> dtype;  // empty for a type that is legal in the file but unknown to Lathe
  std::string dtype_name;      // as safetensors spells it
  std::vector<int64_t> shape;
  std::string_view bytes;  // inside `file`; not necessarily aligned
  std::shared_ptr<const MappedFile> file;
  Path path;
  // If set, it replaces `bytes` and `file`. Tensors straight from read_safetensors() never have one.
  std::shared_ptr<const TensorRecipe> recipe;

  int64_t size() const;
  int64_t row_count() const { return shape.empty() ? 1 : shape.front(); }
  int64_t row_bytes() const;

  // In the stored type: a part of the file where that is possible, and otherwise of `buffer`.
  std::string_view rows(int64_t first, int64_t count, std::string& buffer) const;
  // Converts `count` elements, from the `first` in row-major order. The stored type must be known.
  void read(int64_t first, int64_t count, void* to, DType to_type) const;
  // Drops the pages that were read from resident memory.
  void release() const;
};

struct TensorFiles {
  std::map<std::string, StoredTensor> tensors;
  std::map<std::string, std::string> metadata;
};

// Bit for bit. Stops reading at the first difference.
bool hold_the_same(const StoredTensor& a, const StoredTensor& b);

}  // namespace lathe
