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

struct BlockFormat;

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
  // With DType::blocks. `shape` then counts weights, and the blocks run along its last axis. That is always a
  // layer's inputs, even where a family's floating-point tensors are transposed.
  const BlockFormat* format = nullptr;
  // If set, element j of the blocks along that axis is column column_order[j], as in GPTQ's act-order.
  std::shared_ptr<const std::vector<int32_t>> column_order;

  int64_t size() const;
  int64_t row_count() const { return shape.empty() ? 1 : shape.front(); }
  int64_t row_bytes() const;
  // A floating-point type that holds its values exactly. The stored type must be known.
  DType value_type() const { return dtype == DType::blocks ? DType::f32 : dtype.value(); }

  // In the stored type: a part of the file where that is possible, and otherwise of `buffer`.
  std::string_view rows(int64_t first, int64_t count, std::string& buffer) const;
  // Converts `count` elements, from the `first` in row-major order. Blocks are unpacked. The stored type must
  // be known.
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
