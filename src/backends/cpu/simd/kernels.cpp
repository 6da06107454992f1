#include "backends/cpu/simd/attention.h"
#include "backends/cpu/simd/convolution.h"
#include "backends/cpu/simd/divergence.h"
#include "backends/cpu/simd/elementwise.h"
#include "backends/cpu/simd/experts.h"
#include "backends/cpu/simd/layout.h"
#include "backends/cpu/simd/low_rank.h"
#include "backends/cpu/simd/matmul.h"
#include "backends/cpu/simd/norm.h"
#include "backends/cpu/simd/pack.h"
#include "backends/cpu/simd/saturating.h"
#include "backends/cpu/simd/small_matmul.h"
#include "backends/cpu/simd/softmax.h"

#define LATHE_QUOTE(word) #word
#define LATHE_NAME(macro) LATHE_QUOTE(macro)

namespace lathe::cpu::LATHE_INSTRUCTION_SET {

// Constant-initialised: no code of this file may run before the CPU has been asked what it has.
extern constinit const VectorKernels kKernels = {
    .name = LATHE_NAME(LATHE_INSTRUCTION_SET),
    .lanes = kLanes,
    .panel_width = kPanelWidth,
    .native_bf16 = kNativeBf16,
    .matmul = matmul,
    .dot_rows = dot_rows<>,
    .add_outer_products = add_outer_products,
    .pack = pack,
    .transpose_panels = transpose_panels,
    .widen_panel = widen_panel,
    .transpose = transpose,
    .transpose_to_bf16 = transpose_to_bf16,
    .widen = widen,
    .narrow_to_bf16 = narrow_to_bf16,
    .round_to_f16 = round_to_f16,
    .add = add,
    .scale = scale,
    .dot = dot,
    .sum_products = sum_products,
    .dropout = dropout,
    .rotate = rotate,
    .activate = activate<float>,
    .activate_to_bf16 = activate<uint16_t>,
    .activate_backward = activate_backward,
    .rescale = rescale,
    .rescale_backward = rescale_backward,
    .soft_cap = soft_cap,
    .capped_cross_entropy = capped_cross_entropy,
    .sigmoid_gate = sigmoid_gate,
    .sigmoid_gate_backward = sigmoid_gate_backward,
    .norm = norm<float>,
    .norm_to_bf16 = norm<uint16_t>,
    .norm_backward = norm_backward,
    .small_matmul = small_matmul,
    .softmax_tile = softmax_tile,
    .merge_softmax = merge_softmax,
    .softmax_backward = softmax_backward,
    .pair_rows = pair_rows,
    .widen_codes = widen_codes,
    .largest = largest,
    .exponentiate = exponentiate,
    .cross_entropy = cross_entropy,
    .divergence = divergence,
    .sum_rows = sum_rows,
    .clamped_swiglu = clamped_swiglu,
    .clamped_swiglu_backward = clamped_swiglu_backward,
    .adamw = adamw,
};

}  // namespace lathe::cpu::LATHE_INSTRUCTION_SET
