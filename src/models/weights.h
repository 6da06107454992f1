#pragma once

#include <map>
#include <span>
#include <string>

#include "core/threads.h"
#include "formats/safetensors.h"
#include "models/architecture.h"
#include "runtime/parameters/parameter_store.h"

// Between parameters and the tensors of checkpoints.
namespace lathe {

// By the names of the graph's pieces.
using NamedTensors = std::map<std::string, StoredTensor>;

std::vector<int64_t> stored_shape(const Parameter& parameter, const Piece& piece);

// What it takes to write a model back into the checkpoint that it came from.
struct CheckpointLayout {
  std::map<std::string, std::string> stored_names;  // by the graph's, where they differ
  NamedTensors other_tensors;                       // that are not the text model's, such as a vision tower
};

// A model's tensors under the graph's names, without those that carry nothing. Fills `layout`.
NamedTensors rename_for(const Architecture& architecture, NamedTensors tensors, CheckpointLayout& layout);

// Checks that the tensors and the parameters match one to one, in name and shape, and notes each parameter's
// stored type and block formats. `origin` and `remedy` go into the error.
void match_tensors(std::span<Parameter> parameters, const NamedTensors& tensors, const std::string& origin,
                   const std::string& remedy);

// Reads a parameter from the `named` tensors if it is there, and otherwise samples its initial values from
// the seed. Of a tensor rank's part, it reads or samples only that.
ParameterSource make_source(NamedTensors named, uint64_t seed, ThreadPool& threads);

// Tells one model's weights from another's by a sample of each tensor. Saving them in bf16 keeps it.
std::string fingerprint(const NamedTensors& tensors);

}  // namespace lathe
