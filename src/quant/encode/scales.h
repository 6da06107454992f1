#pragma once

#include <cstdint>
#include <span>

#include "quant/encode/grid.h"

// Each chooses the scales of one block, and writes them where quant/block_codecs.h reads them.
namespace lathe {

using WeightGroups = std::span<const WeightGroup>;

// Q8_0, where a search gains nothing.
void fit_largest(WeightGroups groups, const Levels& levels, uint8_t* block);
// Q4_0, Q5_0 and IQ4_NL
void fit_one_scale(WeightGroups groups, const Levels& levels, uint8_t* block);
// Q4_1 and Q5_1
void fit_scale_and_minimum(WeightGroups groups, const Levels& levels, uint8_t* block);
// Q4_K and Q5_K
void fit_k_scales(WeightGroups groups, const Levels& levels, uint8_t* block);
void fit_q6_k_scales(WeightGroups groups, const Levels& levels, uint8_t* block);
void fit_iq4_xs_scales(WeightGroups groups, const Levels& levels, uint8_t* block);
// MXFP4
void fit_exponent(WeightGroups groups, const Levels& levels, uint8_t* block);

}  // namespace lathe
