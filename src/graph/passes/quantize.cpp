#include "graph/passes/quantize.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/progress.h"
#include "graph/passes/format_mix.h"
#include "quant/blocks.h"

namespace lathe {

void quantize(Graph& graph, Quantization quantization) {
  using enum Parameter::Role;
  const FormatMix mix(graph, quantization);
  if (std::ranges::any_of(graph.parameters, &Parameter::in_blocks))
    note("--quantize leaves the matrices that the checkpoint has already quantized as they are.");
  std::vector<const Parameter*> uneven;
  for (int32_t index = 0; index < std::ssize(graph.parameters); ++index) {
    Parameter& parameter = graph.parameters[index];
    // A router stays as it is: it is small, and an error in it changes which experts run.
    const bool is_table = parameter.role == head || parameter.role == token_embedding;
    if (!is_table && parameter.role != linear && parameter.role != experts) continue;
    if (parameter.trained || parameter.in_blocks()) continue;
    if (parameter.cols % kBlockWidth != 0) {
      uneven.push_back(&parameter);
      continue;
    }
    graph.quantization = name_of(quantization);
    if (is_format_mix(quantization)) {
      for (Piece& piece : parameter.pieces) piece.format = &mix.format_of(index, piece);
    } else {
      // The head's errors go straight into the logits, and an embedding costs no time.
      parameter.quantized = is_table || quantization == Quantization::int8 ? DType::int8 : DType::int4;
    }
  }
  if (uneven.empty()) return;
  note(fmt::format("{} is not quantized, because its width of {} is not a multiple of {}.{}",
                   uneven[0]->name(), uneven[0]->cols, kBlockWidth,
                   uneven.size() > 1 ? fmt::format(" Nor are {} more like it.", uneven.size() - 1) : ""));
}

void dequantize(Graph& graph) {
  graph.quantization.clear();
  for (Parameter& parameter : graph.parameters) dequantize(parameter);
}

void dequantize(Parameter& parameter) {
  parameter.quantized.reset();
  for (Piece& piece : parameter.pieces) {
    piece.format = nullptr;
    piece.reordered = false;
  }
}

}  // namespace lathe
