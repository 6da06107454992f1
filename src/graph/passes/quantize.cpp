#include "graph/passes/quantize.h"

#include <fmt/format.h>

#include "core/error.h"
#include "core/progress.h"
#include "quant/blocks.h"

namespace lathe {
namespace {

std::optional<DType> quantized_type(Parameter::Role role, DType wanted) {
  switch (role) {
    // A router stays as it is: it is small, and an error in it changes which experts run.
    case Parameter::Role::linear:
    case Parameter::Role::experts: return wanted;
    // The head's errors go straight into the logits, and an embedding costs no time.
    case Parameter::Role::head:
    case Parameter::Role::token_embedding: return DType::int8;
    default: return {};
  }
}

}  // namespace

void quantize(Graph& graph, Quantization quantization) {
  if (quantization > Quantization::int4)
    fail_input("--quantize {} has no encoders yet.", name_of(quantization));
  const DType type = quantization == Quantization::int8 ? DType::int8 : DType::int4;
  std::vector<const Parameter*> uneven;
  for (Parameter& parameter : graph.parameters) {
    const std::optional<DType> chosen = quantized_type(parameter.role, type);
    if (parameter.trained || !chosen) continue;
    if (parameter.cols % kBlockWidth == 0) {
      parameter.quantized = chosen;
    } else {
      uneven.push_back(&parameter);
    }
  }
  if (uneven.empty()) return;
  note(fmt::format("{} is not quantized, because its width of {} is not a multiple of {}.{}",
                   uneven[0]->name(), uneven[0]->cols, kBlockWidth,
                   uneven.size() > 1 ? fmt::format(" Nor are {} more like it.", uneven.size() - 1) : ""));
}

}  // namespace lathe
