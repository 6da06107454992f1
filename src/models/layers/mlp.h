#pragma once

#include <string>

#include "models/description.h"

namespace lathe {

struct MlpNames {
  std::string up = "up_proj", down = "down_proj";
  std::string gate =
      "gate_proj";  // only with a gated activation; empty if `up` holds the gate and then the rest
};

Value mlp(const Scope& s, Value x, const MlpSpec& spec, const MlpNames& names = {});

}  // namespace lathe
