#pragma once

#include "checkpoints/gguf/network.h"
#include "checkpoints/save.h"
#include "formats/gguf.h"

// A model as llama.cpp and Ollama take it.
namespace lathe {

// A matrix of the file: a piece of a parameter, or a part of one.
struct GgufMatrix {
  std::string name;
  std::vector<int64_t> shape;
  const Parameter& parameter;
  const Piece& piece;
  // Its values, in f32 and in the file's order. It may be called once, while the file writes this matrix.
  std::function<Tensor()> values;
  // Where a row of the piece goes. That may lie before or after this matrix.
  std::function<int64_t(int64_t row)> place_of_row;
};

// Adds the model's tensors to the file of `network`. Those that are small are f32, and `encode` makes the
// others. `model` must last until the file is written.
void add_tensors(const GgufNetwork& network, const Model& model, ParameterReader read,
                 const std::function<GgufTensor(const GgufMatrix&)>& encode);

// Adds the tokenizer, its special tokens, the chat template and, through add_sampling(), the model's
// defaults.
void add_tokenizer(GgufFile& file, const Model& model);
void add_sampling(GgufFile& file, const Model& model);

// The text of an Ollama Modelfile for the file `gguf` in the same folder.
std::string modelfile_for(const Model& model, const Path& gguf);

// The id that the tokenizer puts before a plain text, and the one that it puts after. Refuses more.
struct AddedIds {
  std::optional<TokenId> before, after;
};
AddedIds ids_around_text(const Model& model);

}  // namespace lathe
