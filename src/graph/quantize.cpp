#include "graph/quantize.h"

namespace lathe {

void quantize(Graph& graph, DType type) {
  for (Parameter& parameter : graph.parameters) {
    if (parameter.role == Parameter::Role::matrix && !parameter.trained) parameter.quantized = type;
  }
}

}  // namespace lathe
