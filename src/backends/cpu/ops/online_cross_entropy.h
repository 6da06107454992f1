#pragma once

#include "backends/cpu/context.h"
#include "ops/nn/cross_entropy.h"

// The fused linear cross-entropy with an online softmax over the vocabulary, as in flash attention: a slab of
// logits is made, exponentiated and multiplied into dx while it is in cache. The weight's own gradient would
// need the softmax's denominator beforehand, so this is for a frozen head, or for the losses alone.
namespace lathe::cpu {

bool has_online_cross_entropy(const LinearCrossEntropyOp& op, const Args<LinearCrossEntropyOp>& t);
int64_t online_cross_entropy_workspace(const Args<LinearCrossEntropyOp>& t);
void online_cross_entropy(Context& c, const LinearCrossEntropyOp& op, const Args<LinearCrossEntropyOp>& t);

}  // namespace lathe::cpu
