#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "models/weights.h"

// Between the tensors of Meta and lit-llama and those of transformers. The first two rotate the neighbouring
// channels of a head together, where transformers pairs a head's halves.
namespace lathe {

enum class LlamaLayout { meta, lit_llama };

// "a.b.weight" is the module "a.b" and the ending ".weight".
struct SplitName {
  explicit SplitName(const std::string& name);

  std::string module, ending;
};

// transformers' modules for one of `layout`: three for lit-llama's c_attn, and none for an unknown one.
std::vector<std::string> converted_modules(const std::string& module, LlamaLayout layout);

// Shares the rows of `tensor` evenly among `modules`, and moves those of Q and K. A `head_width` of 0 moves
// none.
void add_converted(NamedTensors& to, const std::vector<std::string>& modules, const std::string& ending,
                   const StoredTensor& tensor, int64_t head_width);

// The dictionary in which a name starts with `marker`, without what trainers and wrappers put around it, such
// as "model." or "_orig_mod.". Empty if there is none.
NamedTensors state_dict_with(std::string_view marker, const NamedTensors& tensors);

}  // namespace lathe
