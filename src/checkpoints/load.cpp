#include "checkpoints/load.h"

#include "checkpoints/gguf/gguf_import.h"
#include "checkpoints/meta/llama_checkpoint.h"
#include "checkpoints/program/program_file.h"

namespace lathe {

Model load_model(const std::string& name, ModelFiles needed) {
  if (names_gguf(name)) return load_gguf_model(name, needed);
  if (is_program_file(name)) return read_program_file(name);
  if (const std::optional<Path> file = find_llama_checkpoint(name))
    return read_llama_checkpoint(*file, needed);
  return load_hf_model(name, needed);
}

}  // namespace lathe
