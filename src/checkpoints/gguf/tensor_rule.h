#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "graph/parameter.h"

// How a checkpoint's tensor differs from GGUF's. It is plain data, so it serves writing and reading.
namespace lathe {

// Views the indices from `start` on as [any, first, second, run], and exchanges the two middle axes.
struct Reordering {
  int64_t first = 1, second = 1, run = 1, start = 0;

  bool moves() const { return first > 1 && second > 1; }
  int64_t place_in_file(int64_t index) const;
  // In place, where each index has `width` values.
  void apply(std::span<float> values, int64_t width) const;
};

// Of a vector's values.
struct ValueChange {
  float offset = 0, factor = 1;
  bool negative_exp = false;  // the file holds -exp(value)

  bool changes() const { return offset != 0 || factor != 1 || negative_exp; }
  float to_file(float value) const;
  float from_file(float value) const;
};

// What becomes of a module's tensors. Matrices are [out, in], with any transposition undone.
struct TensorRule {
  std::vector<std::string> names;   // GGUF's, without "blk.N."; each of several takes an equal part
  std::vector<int64_t> shape = {};  // under each name, if it is not the checkpoint's
  Reordering rows = {};             // over all the names. A vector's rows are its elements
  Reordering columns = {};
  ValueChange change = {};
  bool optional_bias = false;   // a file may leave it out, which means zeros
  std::string fused_name = {};  // under which a file may hold the checkpoint's tensor as it is

  // Of the tensor under each name.
  std::vector<int64_t> shape_in_file(const Parameter& parameter, const Piece& piece) const;
  // Puts a piece's values into the file's order. `row_width` is 1 for a vector.
  void to_file(std::span<float> values, int64_t row_width) const;
};

// model.layers.3.mlp.up_proj.weight has the block "blk.3.", the rule of up_proj and the suffix ".weight".
struct TensorPlace {
  std::string block, suffix;
  TensorRule rule;

  std::string name(size_t part) const { return block + rule.names[part] + suffix; }
};

}  // namespace lathe
