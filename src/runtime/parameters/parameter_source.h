#pragma once

#include <concepts>
#include <functional>

#include "backends/backend.h"
#include "graph/parameter.h"

namespace lathe {

// Rows of a parameter in their piece's block format, in host memory. They start at a multiple of
// kSegmentRowMultiple within the piece, and end at one or with the piece. Experts may come one at a time.
struct BlockRows {
  int64_t row = 0, rows = 0;
  const void* blocks = nullptr;
  const int32_t* column_order = nullptr;  // of a piece that is reordered
};

// Where a store's parameters come from.
class ParameterSource {
 public:
  using Values = std::function<void(const Parameter& parameter, void* to)>;
  using TakeBlocks = std::function<void(const BlockRows&)>;
  using Blocks = std::function<void(const Parameter& parameter, const TakeBlocks& take)>;

  ParameterSource() = default;
  // Without `blocks`, it cannot serve parameters that are in blocks.
  template <std::invocable<const Parameter&, void*> Function>
  ParameterSource(Function values, Blocks blocks = {})
      : values_(std::move(values)), blocks_(std::move(blocks)) {}

  // Writes all of a parameter, dense and in its source_type(), to host memory.
  void operator()(const Parameter& parameter, void* to) const { values_(parameter, to); }

  // Fills `copy`, of type DType::blocks, a few rows at a time, so that a large matrix is never held twice.
  void write_blocks(const Parameter& parameter, const Tensor& copy, Backend& backend) const;

 private:
  Values values_;
  Blocks blocks_;
};

// Puts rows of one segment into a weight of type DType::blocks, in any layout.
void write_block_rows(const BlockRows& rows, const Tensor& weight, Backend& backend);

}  // namespace lathe
