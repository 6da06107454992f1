#pragma once

#include <span>
#include <string>

#include "export/gptq.h"
#include "quant/block_format.h"

// GPTQ on the grids of our block formats. `weight` is f32, and is left with its rounded values.
namespace lathe {

// For int8 and int4. Each value becomes a code times the scale that plain rounding gives its block, and then
// the nearest value of `stored`. Each block keeps a code at the end of the range, so that quantizing the
// result finds this grid again.
void round_on_plain_grid(const Gptq& gptq, const Tensor& weight, DType type, DType stored, Backend& host);

// For GGUF's formats, whose scales are fitted to the columns that matter most. Returns the rows of blocks, in
// which column j has the place `places[j]`.
std::string round_to_blocks(const Gptq& gptq, const Tensor& weight, const BlockFormat& format,
                            std::span<const int64_t> places, ThreadPool& threads);

}  // namespace lathe
