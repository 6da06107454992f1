#pragma once

#include "checkpoints/save.h"
#include "formats/gguf.h"

// A model as llama.cpp and Ollama take it.
namespace lathe {

// Adds the model's shape and tensors, or refuses by name a setting that llama.cpp would run differently. A
// matrix gets its quantized type, or else `dtype`, or else its stored one. `host` does the rounding; it and
// `model` must last until the file is written.
void add_network(GgufFile& file, const Model& model, std::optional<DType> dtype, ParameterReader read,
                 Backend& host);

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
