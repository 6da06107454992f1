#pragma once

#include <map>
#include <vector>

#include "graph/graph.h"
#include "quant/block_format.h"
#include "quant/quantization.h"

// GGUF's file types, such as Q4_K_M. Each is a mix of block formats that gives some matrices more bits.
namespace lathe {

constexpr bool is_format_mix(Quantization quantization) { return quantization > Quantization::int4; }

// The usual rules of a file type, applied to one model.
class FormatMix {
 public:
  FormatMix(const Graph& graph, Quantization mix);

  // The piece's width must be a multiple of 32.
  const BlockFormat& format_of(int32_t parameter, const Piece& piece) const;

 private:
  BlockType preferred_type(int32_t parameter, const Piece& piece) const;
  bool gets_more_bits(int64_t block) const;

  Quantization mix_;
  std::map<int32_t, int64_t> block_of_;  // by parameter
  int64_t blocks_ = 0;
  int32_t head_ = -1;
  bool has_small_values_ = false;  // GQA makes more bits for them cheap
};

// The formats among which calibration may choose for a matrix of that width, by rising size.
std::vector<const BlockFormat*> candidate_formats(Quantization mix, int64_t cols);

}  // namespace lathe
